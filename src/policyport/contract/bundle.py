"""Reading a bundle, or one model file taken out of it. Bytes are handed out only after their hash matched."""

import hashlib
import json
import os
from pathlib import Path

from pydantic import ValidationError

from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, FORMAT_VERSION, MANIFEST, Format, Manifest
from policyport.contract.record import first_problem

StrPath = str | os.PathLike[str]

MAX_MANIFEST_BYTES = 64 << 20


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"has no {MANIFEST}, so it is not a bundle" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Name a folder that `policyport export` wrote.")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB. Export the bundle again.")
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            return Manifest.model_validate(fields)
    except (ValueError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else str(error)
        raise InputError(f"{path} is damaged or not ours ({problem}). Export the bundle again.") from error
    raise InputError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade policyport."
    )


class Bundle:
    """An exported folder. Files that a deployment leaves behind are missed only when they are read."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path)
        self.name = self.manifest.source.name
        self.spec = self.manifest.step
        self.formats = self.manifest.formats
        for name in self.manifest.files:
            if Path(name).name != name:
                raise InputError(f"{self.path / MANIFEST} lists {name!r}, outside the bundle. Export it again.")
            if self.has(name):
                self._verify(name, file_sha256(self.path / name))

    def has(self, name: str) -> bool:
        return name in self.manifest.files and (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        if not self.has(name):
            raise InputError(f"{self.path / name} is missing. Copy the whole bundle, or export it again.")
        data = (self.path / name).read_bytes()
        self._verify(name, sha256(data))
        return data

    def _verify(self, name: str, digest: str) -> None:
        if digest != self.manifest.files[name]:
            raise InputError(
                f"{self.path / name} does not match its hash in {MANIFEST}: it was changed or damaged. "
                "Copy or export the bundle again."
            )


class ModelFile:
    """A lone policy.onnx, policy.pt or policy.pt2, under any name. It carries its own ports."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.name = self.path.stem
        self.formats: tuple[Format, ...] = tuple(
            format for format, name in FORMAT_FILES.items() if format != "eager" and self.has(name)
        )
        if not self.formats:
            raise InputError(
                f"{self.path} is not a bundle or a .onnx, .pt or .pt2 file. "
                "Turn a checkpoint into a bundle with `policyport export` first."
            )

    def has(self, name: str) -> bool:
        return Path(name).suffix == self.path.suffix.lower()

    def read(self, name: str) -> bytes:
        if not self.has(name):
            raise InputError(f"{self.path} is a single file, and this needs {name}. Name the whole bundle.")
        return self.path.read_bytes()


Artifact = Bundle | ModelFile


def open_artifact(path: StrPath) -> Artifact:
    path = Path(path)
    if not path.is_file():
        return Bundle(path)
    if path.name == MANIFEST:
        return Bundle(path.parent)
    if path.name in FORMAT_FILES.values() and (path.parent / MANIFEST).is_file():
        Bundle(path.parent)  # Naming the file is no way around its bundle's hashes.
    return ModelFile(path)
