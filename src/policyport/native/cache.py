"""Compiled code on disk. An entry is run, so it is trusted only in a folder that is the user's alone.

An entry is a checksum and then its parts, each behind its length. The checksum covers the key too, so a
damaged, cut or renamed file is a miss. Where the folder cannot be used, every load compiles.
"""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from policyport.native.target import Target

FOLDER_VARIABLE = "POLICYPORT_CACHE"
MAX_BYTES = 1 << 30
SUFFIX = ".native"
_DIGEST_BYTES, _LENGTH_BYTES = 32, 8


def folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "policyport")
    return Path(os.path.expanduser(chosen))  # noqa: PTH111  Path's own method raises for a user without a home.


@cache
def _compiler_version() -> str:
    """The compiler's own source stands for its version, so that an edited checkout never runs old code."""
    digest = hashlib.sha256()
    package = Path(__file__).parent
    for path in sorted([*package.rglob("*.py"), *package.with_name("contract").glob("*.py")]):
        digest.update(path.read_bytes())
    interfaces = llvmlite.__version__, np.__version__, sys.version, sysconfig.get_config_var("SOABI")
    return f"{digest.hexdigest()} {interfaces}"


def make_key(model: bytes, target: Target, *more: str) -> str:
    described = repr((hashlib.sha256(model).hexdigest(), target, _compiler_version(), more))
    return hashlib.sha256(described.encode()).hexdigest()


def read(key: str) -> list[memoryview] | None:
    path = folder() / (key + SUFFIX)
    try:
        with path.open("rb") as file:
            if not (_is_private(path.parent.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            checksum, rest = file.read(_DIGEST_BYTES), memoryview(file.read())
    except OSError:
        return None
    if checksum != _checksum(key, [rest]):
        return None
    with suppress(OSError):
        path.touch()  # Entries are dropped in the order of their last use.
    parts = []
    while rest:
        end = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES], "little")
        parts.append(rest[_LENGTH_BYTES:end])
        rest = rest[end:]
    return parts


def write(key: str, parts: Sequence[bytes | memoryview]) -> None:
    # Not joined, as that would hold the weights in memory twice more.
    body = [piece for part in parts for piece in (len(part).to_bytes(_LENGTH_BYTES, "little"), part)]
    home = folder()
    with suppress(OSError):
        home.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(home.stat()):
            return
        with tempfile.NamedTemporaryFile(dir=home, suffix=SUFFIX, delete=False) as file:
            file.writelines([_checksum(key, body), *body])
        Path(file.name).replace(home / (key + SUFFIX))
        _trim(home)


def _checksum(key: str, body: Sequence[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(key.encode())
    for piece in body:
        digest.update(piece)
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _trim(home: Path) -> None:
    entries = {path: path.stat() for path in home.glob("*" + SUFFIX)}
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        total += entries[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
