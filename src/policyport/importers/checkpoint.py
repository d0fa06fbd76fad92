"""A file or folder that a user pointed at, and what kind of container its bytes show it to be."""

import hashlib
import pickle
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from policyport.contract.errors import InputError
from policyport.importers.readers import limits
from policyport.importers.readers.archive import ZIP_MAGIC, Archive, map_file
from policyport.importers.readers.pickles import read_pickle
from policyport.importers.readers.weights import is_legacy_torch, is_safetensors, read_weights

# "weights" is from torch.save or safetensors; "zip" is any archive that torch did not write.
Kind = Literal["folder", "zip", "weights", "torchscript", "pickle", "onnx"]

# File and folder names that say nothing about which policy this is.
_GENERIC_NAME = re.compile(
    r"(best[_-]?|final[_-]?|last[_-]?|rl_)?"
    r"(model|policy|policies|policy_state|default_policy|agent|actor|checkpoints?|weights|exported|nn|final|best|)"
    r"([_-]?\d+)?(_steps)?",
    re.IGNORECASE,
)
_OTHER_KINDS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`, or download the file",
    b"/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get` on it",
    b"<!doctype html": "a web page, not the file itself. Download the raw file",
    b"<html": "a web page, not the file itself. Download the raw file",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: Kind

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        """The kind comes from the contents, so a suffix may be wrong, upper-case or absent."""
        with limits.reading(str(path), "a checkpoint"):
            if path.is_dir():
                return cls(path, "folder")
            if not path.is_file():
                raise InputError(f"There is no file or folder at {path}. Check the path.")
            return cls(path, _kind_of_file(path))

    @cached_property
    def contents(self) -> Any:
        """What a file of weights or a pickle holds, read once for all the importers that look."""
        return read_weights(self.path) if self.kind == "weights" else read_pickle(self.path)

    @property
    def name(self) -> str:
        """The file's name, or its folder's where that says more: `cartpole/model.zip` is "cartpole"."""
        path = self.path.absolute()
        names = [path.resolve().name if self.kind == "folder" else path.stem]
        names += [parent.resolve().name for parent in path.parents[:3]]
        return next((name for name in names if not _GENERIC_NAME.fullmatch(name)), names[0] or "policy")


def file_hashes(*paths: Path) -> dict[str, str]:
    """For `Source.files`."""
    hashes = {}
    for path in paths:
        with limits.reading(str(path), "a file"), path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def file_head(path: Path) -> bytes:
    """The first bytes of a file that is not a stand-in for the real one."""
    with limits.reading(str(path), "a file"), path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"{path} is empty. Copy or download it again.")
    for start, explanation in _OTHER_KINDS.items():
        if head.lstrip().lower().startswith(start):
            raise InputError(f"{path} is {explanation}.")
    return head


def _kind_of_file(path: Path) -> Kind:
    head = file_head(path)
    if head.startswith(ZIP_MAGIC):
        archive = Archive(map_file(path), str(path))
        if "constants.pkl" in archive:
            archive.check_unpacked_size()
            return "torchscript"
        return "weights" if "data.pkl" in archive else "zip"
    if is_legacy_torch(head) or is_safetensors(head):
        return "weights"
    if head.startswith(pickle.PROTO):
        return "pickle"
    if head.startswith(b"\x08"):  # A ModelProto opens with its first field, ir_version.
        return "onnx"
    raise InputError(
        f"{path} is not a checkpoint: it starts with {head[:16]!r}. Pass a Stable-Baselines3 zip, "
        "weights from torch.save, a TorchScript or ONNX file, or the folder of a run."
    )
