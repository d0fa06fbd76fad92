"""Finds the one checkpoint in the folder of a run."""

import re
from collections.abc import Callable
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.importers.checkpoint import Checkpoint
from policyport.importers.readers.limits import listing, reading

_SUFFIXES = {".zip", ".pt", ".pth", ".ckpt", ".safetensors", ".jit", ".onnx"}
_SEARCH_DEPTH = 3
_MAX_ENTRIES = 5_000


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files, `model_50` before `model_100`."""
    with reading(str(folder), "a folder"):
        found = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def checkpoint_in(folder: Path, recognised: Callable[[Checkpoint], bool]) -> Checkpoint:
    """The shallowest checkpoint. A tie is the user's to settle.

    What training wrote goes before an export of it, and a zip before its unpacked copy.
    """
    found, problems = _search(folder, recognised)
    zips = {checkpoint.path.with_suffix("") for checkpoint in found if checkpoint.kind == "zip"}
    found = [checkpoint for checkpoint in found if checkpoint.path not in zips or checkpoint.kind != "folder"]
    trained = [checkpoint for checkpoint in found if checkpoint.kind not in ("torchscript", "onnx")]
    if problems and not trained:
        raise problems[0]
    found = trained or found
    if not found:
        held = listing(path.name for path in entries(folder)) or "nothing"
        raise InputError(f"Found no checkpoint in {folder}, which holds {held}. Pass the file that training saved.")
    if len(found) > 1:
        names = listing(checkpoint.path.relative_to(folder) for checkpoint in reversed(found))
        raise InputError(f"{folder} holds several checkpoints: {names}. Pass the one that you mean.")
    if problems:
        raise InputError(f"{problems[0]} Or, to use {found[0].path.relative_to(folder)} instead, pass that file.")
    return found[0]


def _search(folder: Path, recognised: Callable[[Checkpoint], bool]) -> tuple[list[Checkpoint], list[InputError]]:
    found: list[Checkpoint] = []
    problems: list[InputError] = []
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        paths = [path for parent in level for path in entries(parent)]
        if len(paths) > _MAX_ENTRIES:
            raise InputError(f"{folder} holds more than {_MAX_ENTRIES:,} files. Pass the checkpoint itself.")
        level = []
        for path in paths:
            try:
                checkpoint = Checkpoint.at(path) if path.is_dir() or path.suffix.lower() in _SUFFIXES else None
                if checkpoint is not None and recognised(checkpoint):
                    found.append(checkpoint)
                elif path.is_dir():
                    level.append(path)
            except InputError as problem:
                problems.append(problem)
        if problems or any(checkpoint.kind not in ("torchscript", "onnx") for checkpoint in found):
            break
    return found, problems
