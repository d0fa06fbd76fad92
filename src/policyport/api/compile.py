"""Compiling a bundle for a program without Python."""

from dataclasses import replace
from pathlib import Path

from policyport.contract.bundle import StrPath, open_artifact, sha256
from policyport.contract.errors import CheckFailed
from policyport.contract.manifest import FORMAT_FILES, VECTORS
from policyport.contract.record import Record
from policyport.contract.vectors import load_vectors, replay
from policyport.native.compiler import compile_object
from policyport.native.header import c_header, require_identifier
from policyport.native.target import cross_target, host_target
from policyport.runtime.native import NativeRunner
from policyport.runtime.runner import Placement


class Compiled(Record):
    object_file: Path
    header: Path
    function: str
    triple: str
    cpu: str
    object_bytes: int
    workspace_bytes: int
    # Whether the target's kernels, built for this machine, were compared with the bundle's recorded steps.
    checked: bool


def compile_bundle(
    path: StrPath, folder: StrPath, *, triple: str | None = None, cpu: str | None = None, name: str = "policy"
) -> Compiled:
    """Write `name`.o and `name`.h into `folder`. Raises CheckFailed if the kernels miss the recorded steps."""
    require_identifier(name)
    target, artifact = cross_target(triple, cpu), open_artifact(path)
    model = artifact.read(FORMAT_FILES["onnx"])
    # LLVM builds vectors of any width for any processor, so the target's tiles can be tried here.
    runner = NativeRunner(model, Placement(), target=replace(host_target(), unit=target.unit))
    spec, checked = runner.spec, artifact.has(VECTORS)
    if checked and (mismatch := replay(load_vectors(artifact.read(VECTORS), spec), spec, runner.run_with_scores)):
        raise CheckFailed(
            f"In compiled code, {mismatch.output} {mismatch.problem}. Nothing was written; "
            f"run `policyport check {artifact.path}` to see whether the ONNX file is right."
        )
    code, workspace_bytes = compile_object(model, spec, target, f"{name}_step")
    folder = Path(folder).expanduser()
    compiled = Compiled(
        object_file=folder / f"{name}.o",
        header=folder / f"{name}.h",
        function=f"{name}_step",
        triple=target.triple,
        cpu=target.cpu,
        object_bytes=len(code),
        workspace_bytes=workspace_bytes,
        checked=checked,
    )
    folder.mkdir(parents=True, exist_ok=True)
    # A header that outlived its object file would give the new code too small a workspace.
    compiled.header.unlink(missing_ok=True)
    compiled.object_file.write_bytes(code)
    compiled.header.write_text(c_header(name, artifact.name, sha256(model), spec, target, workspace_bytes), "ascii")
    return compiled
