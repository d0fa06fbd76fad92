"""Writes a bundle: the model files, recorded vectors and a manifest, kept only if the check passes."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime

import policyport
from policyport.contract.actions import ActionRule
from policyport.contract.bundle import Bundle, sha256
from policyport.contract.errors import CheckFailed
from policyport.contract.manifest import FORMAT_FILES, MANIFEST, VECTORS, Manifest, OnnxInfo, Source
from policyport.contract.progress import Progress
from policyport.export.folder import staged
from policyport.parity.check import CheckReport, check_files
from policyport.parity.record import record_vectors
from policyport.parity.reference import Reference


class Exported(NamedTuple):
    bundle: Bundle
    report: CheckReport


class Contents(NamedTuple):
    """What a bundle is made from."""

    files: Mapping[str, bytes]
    reference: Reference
    source: Source
    action_rule: ActionRule | None
    target: str | None


def write_bundle(contents: Contents, folder: Path, progress: Progress) -> Exported:
    progress("Recording vectors")
    files = {**contents.files, VECTORS: record_vectors(contents.reference)}
    manifest = _manifest(contents, files)
    files[MANIFEST] = manifest.model_dump_json(indent=1).encode() + b"\n"
    with staged(folder, files) as staging:
        report = check_files(
            Bundle(staging), reference=contents.reference, backends=manifest.formats, progress=progress
        )
        if not report.passed:
            raise CheckFailed(f"The exported files failed their check, so nothing was kept.\n{report.summary()}")
    return Exported(Bundle(folder), report)


def _manifest(contents: Contents, files: Mapping[str, bytes]) -> Manifest:
    saved = onnx.load_from_string(files[FORMAT_FILES["onnx"]])
    opset = next(entry.version for entry in saved.opset_import if entry.domain in ("", "ai.onnx"))
    return Manifest(
        formats=tuple(format for format, name in FORMAT_FILES.items() if name in files),
        step=contents.reference.spec,
        action_rule=contents.action_rule,
        source=contents.source,
        onnx=OnnxInfo(opset=opset, ir_version=saved.ir_version, target=contents.target),
        versions=_versions(),
        files={name: sha256(data) for name, data in sorted(files.items())},
    )


def _versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "onnx", "onnxscript", "numpy")}
    return {"policyport": policyport.__version__, **libraries, "onnxruntime": onnxruntime.__version__}
