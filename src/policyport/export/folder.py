"""Puts a bundle in place whole or not at all, and never over anyone's other files."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from policyport.contract.bundle import read_manifest
from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST

# File managers leave these in any folder that they show.
_CLUTTER = {".DS_Store", "Thumbs.db"}


def require_replaceable(folder: Path) -> None:
    """The folder is absent, empty, or holds a bundle and nothing else."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder for the bundle.")
    present = {entry.name for entry in folder.iterdir()} - _CLUTTER
    try:
        ours = {MANIFEST, *read_manifest(folder).files}
    except InputError:
        ours = set()
    if others := sorted(name for name in present if name not in ours or (folder / name).is_dir()):
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if len(others) > 3 else "")
        raise InputError(
            f"{folder} holds files that are not part of a readable bundle ({listed}), and exporting would "
            "replace the folder. Move them, or name a new or empty folder."
        )
    if folder.resolve() == Path.cwd().resolve() or os.path.ismount(folder.resolve()):
        raise InputError(
            f"{folder} is the working directory or a mount point, which cannot be replaced in one step. "
            f"Name a folder inside it, such as {folder / 'bundle'}."
        )


@contextmanager
def staged(folder: Path, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Write the files beside `folder`. They take its place only if the block finishes."""
    folder = folder.resolve()
    # The nearest folder that exists, so that a failure leaves no new parents behind.
    beside = next(parent for parent in folder.parents if parent.exists())
    staging = beside / f".policyport-partial-{secrets.token_hex(4)}"
    staging.mkdir()
    try:
        for name, data in files.items():
            with (staging / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        yield staging
        require_replaceable(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        if folder.exists():
            shutil.copymode(folder, staging)
            _swap(staging, folder)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, folder: Path) -> None:
    """Exchange two folders, in one step where the system can."""
    if _exchange(os.fsencode(staging), os.fsencode(folder)):
        return
    # Killed between these renames, the earlier bundle is whole under the name `previous`.
    previous = folder.with_name(f"{folder.name}.previous-{secrets.token_hex(4)}")
    folder.rename(previous)
    try:
        staging.rename(folder)
    except BaseException:
        previous.rename(folder)
        raise
    previous.rename(staging)


def _exchange(first: bytes, second: bytes) -> bool:
    """Linux's renameat2 with RENAME_EXCHANGE, which Python does not wrap and some file systems lack."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_working_directory, exchange = -100, 2
    return renameat2 is not None and renameat2(at_working_directory, first, at_working_directory, second, exchange) == 0
