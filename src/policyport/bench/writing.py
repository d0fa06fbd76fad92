"""Writing results and reports so that nothing else is lost."""

import os
from pathlib import Path

from policyport.bench.results import Results
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, MANIFEST, VECTORS, WEIGHTS

_BUNDLE_FILES = {MANIFEST, VECTORS, WEIGHTS, *FORMAT_FILES.values()}


def require_writable(path: Path) -> None:
    """Asked before long work, so that its outcome has somewhere to go."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if path.name in _BUNDLE_FILES and path.with_name(MANIFEST).is_file():
        raise InputError(f"{path} is part of a bundle. Name another file to write.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"{path} cannot be written: {folder} is a file. Name another place.")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"{path} cannot be written: permission denied. Name another place.")


def write_whole(path: Path, data: bytes) -> None:
    """An interrupted write leaves the earlier file as it was."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # A device such as /dev/null must not be replaced.
        path.write_bytes(data)
        return
    draft = path.with_name(f".{path.name}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_results(results: Results, path: Path) -> None:
    """One row to a line, so that a change to stored results reads well as a diff."""
    head = results.model_dump_json(indent=1, exclude={"rows"}).removesuffix("\n}")
    rows = ",\n".join(f"  {row.model_dump_json()}" for row in results.rows)
    write_whole(path, f'{head},\n "rows": [\n{rows}\n ]\n}}\n'.encode())
