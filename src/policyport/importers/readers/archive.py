"""A zip file read within limits. Members are only ever read into memory, never extracted."""

import io
import itertools
import mmap
import struct
import zipfile
from pathlib import Path, PurePosixPath

from policyport.contract.errors import InputError
from policyport.importers.readers import limits

# A file mapped copy-on-write, or bytes. Both are writable, which torch asks of a tensor's memory.
Buffer = mmap.mmap | bytearray

ZIP_MAGIC = b"PK\x03\x04"
# Signature, 22 bytes that the directory repeats, then the lengths of the name and the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def map_file(path: Path) -> mmap.mmap:
    """The file's bytes, which cost nothing until they are touched."""
    with limits.reading(str(path), "a file"), path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


class BufferStream(io.RawIOBase):
    """A file over a buffer, without the copy that BytesIO would make."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._position = memoryview(buffer), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, len(self._buffer))[whence] + offset
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._buffer[self._position : None if size < 0 else self._position + size])
        self._position += len(data)
        return data


class Archive:
    """Member names leave out a folder that holds them all, so a zip made from an unpacked one reads the same."""

    def __init__(self, buffer: Buffer, label: str) -> None:
        self.label, self._buffer, self._unpacked, self._packed = label, buffer, 0, 0
        with limits.reading(label, "a zip file"):
            self._check_directory_size()
            self._zip = zipfile.ZipFile(BufferStream(buffer))
            # Cut short, a zip of zips ends in the directory of one of its members, which zipfile would accept.
            if min((info.header_offset for info in self._zip.infolist()), default=0) != 0:
                raise ValueError("its directory is missing")
        members = [info for info in self._zip.infolist() if not _is_clutter(info)]
        for info in members:
            if info.filename.startswith("/") or ".." in _parts(info):
                raise InputError(
                    f"{label} holds {limits.brief(info.filename)}, which points outside the archive. "
                    "No training library writes that; get the checkpoint again from a source that you trust."
                )
        shared = _shared_folders(members)
        self._members = {"/".join(_parts(info)[shared:]): info for info in members}

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def read(self, name: str) -> bytes:
        with limits.reading(f"{name} in {self.label}", "a zip member"):
            info = self._members[name]
            self._charge(info)
            with self._zip.open(info) as member:
                return member.read(info.file_size + 1)  # Without a size, zipfile inflates first and trims later.

    def view(self, name: str) -> memoryview:
        """A member's bytes in place if it is not compressed, so that an unused one is never loaded."""
        info = self._members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            return memoryview(bytearray(self.read(name)))
        magic, *lengths = _LOCAL_HEADER.unpack_from(self._buffer, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != ZIP_MAGIC or start + info.file_size > len(self._buffer):
            raise ValueError(f"{name} is cut short")
        return memoryview(self._buffer)[start : start + info.file_size]

    def check_unpacked_size(self) -> None:
        """Apply the limits to every member, before the archive goes to a reader that has none."""
        for info in self._zip.infolist():
            self._charge(info)

    def _check_directory_size(self) -> None:
        """zipfile makes an object of every entry, so the directory's size is checked before it is parsed."""
        end = zipfile._EndRecData(BufferStream(self._buffer))  # type: ignore[attr-defined]
        if end and (end[4] > limits.MAX_MEMBERS or end[5] > 200 * limits.MAX_MEMBERS):
            raise limits.over_limit(self.label, f"has more than {limits.MAX_MEMBERS:,} members")

    def _charge(self, info: zipfile.ZipInfo) -> None:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{self.label} is encrypted, or compressed by a method other than deflate. "
                "Unpack it and pass the folder."
            )
        self._unpacked += info.file_size
        self._packed = min(self._packed + info.compress_size, len(self._buffer))
        if self._unpacked > limits.MAX_UNPACKED:
            raise limits.over_limit(self.label, f"unpacks to more than {limits.MAX_UNPACKED // limits.MIB} MiB")
        if self._unpacked > max(limits.RATIO_ALLOWANCE, limits.MAX_RATIO * self._packed):
            raise limits.over_limit(self.label, f"unpacks to more than {limits.MAX_RATIO} times its size")


def _parts(info: zipfile.ZipInfo) -> tuple[str, ...]:
    return PurePosixPath(info.filename.replace("\\", "/")).parts


def _is_clutter(info: zipfile.ZipInfo) -> bool:
    """Folder entries, and what macOS adds to a zip."""
    parts = _parts(info)
    return not parts or info.filename.endswith(("/", "\\")) or "__MACOSX" in parts or parts[-1] == ".DS_Store"


def _shared_folders(members: list[zipfile.ZipInfo]) -> int:
    levels = zip(*(_parts(info)[:-1] for info in members), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
