"""Reads what `torch.save` and safetensors wrote, without `torch.load`.

Tensors are views of the mapped file, so optimiser state costs nothing unless it is used. Copy what you keep.
"""

import io
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from policyport.contract.errors import InputError
from policyport.importers.readers import limits
from policyport.importers.readers.archive import ZIP_MAGIC, Archive, Buffer, BufferStream, map_file
from policyport.importers.readers.inert import Global
from policyport.importers.readers.pickles import unpickle
from policyport.importers.readers.rebuilders import REBUILDERS, Rebuilder, element_count

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# Tensors that are shared or expanded have more elements than their storages, but real ones not by much.
_FREE_ELEMENTS, _MAX_VIEWS_OF_AN_ELEMENT = 1 << 22, 16


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


def read_weights(source: Path | bytes, label: str = "The weights file") -> Any:
    """What was saved, with every tensor on the CPU and every object of an unknown class left `Inert`."""
    if isinstance(source, Path):
        label = str(source)
    buffer = map_file(source) if isinstance(source, Path) else bytearray(source)
    head = bytes(buffer[:64])
    with limits.reading(label, "a file of weights"):
        if head.startswith(ZIP_MAGIC):
            return _read_zip(Archive(buffer, label))
        if is_legacy_torch(head):
            return _read_legacy(buffer, label)
        if is_safetensors(head):
            return safetensors.torch.load_file(source) if isinstance(source, Path) else safetensors.torch.load(source)
    raise InputError(f"{label} holds something other than weights from torch.save or safetensors. Save them again.")


def read_traced_example(data: bytes, label: str) -> Any:
    """What torch.jit.trace kept of each method's inputs: tensors with a type and a shape, and no numbers."""
    rebuilders: dict[str, Rebuilder] = {
        "torch._utils._rebuild_tensor_v2": lambda dtype, _, shape, *__: torch.empty(shape, dtype=dtype, device="meta"),
        "torch.jit._pickle.restore_type_tag": lambda value, _tag: value,
        "torch.jit._pickle.build_tensorlist": lambda tensors: tensors,
    }
    return unpickle(io.BytesIO(data), label, REBUILDERS | rebuilders, lambda reference: _storage(reference).dtype)


def is_legacy_torch(head: bytes) -> bool:
    """The format before torch 1.6 opens with a pickled constant."""
    return head.startswith(pickle.PROTO) and _LEGACY_MAGIC.to_bytes(10, "little") in head[:32]


def is_safetensors(head: bytes) -> bool:
    """The length of a JSON header, then the header."""
    return head[4:9] == b"\0\0\0\0{"


def _read_zip(archive: Archive) -> Any:
    if "data.pkl" not in archive:
        raise InputError(
            f"{archive.label} is a zip of {limits.listing(archive.names)}, not weights from torch.save. "
            "Pass the checkpoint that training wrote."
        )
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise InputError(f"{archive.label} was saved on a big-endian machine. Load and save it again with torch.")
    return _with_tensors(io.BytesIO(archive.read("data.pkl")), archive.label, lambda key: archive.view(f"data/{key}"))


def _read_legacy(buffer: Buffer, label: str) -> Any:
    """Three small pickles, the object, the storage keys, then each storage behind its element count."""
    stream: Any = BufferStream(buffer)
    for _ in range(3):
        unpickle(stream, label)
    start, dtypes = stream.tell(), dict[str, torch.dtype]()
    unpickle(stream, label, persistent=lambda reference: dtypes.update([_storage(reference)]))
    keys, views = unpickle(stream, label), {}
    offset = stream.tell()
    for key in map(_storage_key, keys):
        size = struct.unpack_from("<Q", buffer, offset)[0] * dtypes[key].itemsize
        offset += 8 + size
        if offset > len(buffer):
            raise ValueError("a tensor is cut short")
        views[key] = memoryview(buffer)[offset - size : offset]
    stream.seek(start)
    return _with_tensors(stream, label, views.__getitem__)


def _storage_key(key: Any) -> str:
    if not isinstance(key, str):
        raise ValueError("a tensor's storage has no name")
    return key


def _storage(reference: Any) -> _Storage:
    match reference:
        case ("storage", Global(name=kind), key, *_):
            # A type that no policy has, such as a complex one, stays as bytes.
            return _Storage(_storage_key(key), _STORAGE_TYPES.get(kind, torch.uint8))
        case ("module", *_):
            raise ValueError("it holds a whole module, where a state_dict should be")
    raise ValueError("it refers to data that is not a tensor's")


def _with_tensors(stream: Any, label: str, view: Callable[[str], memoryview]) -> Any:
    tensors = _Tensors(label, view)
    return unpickle(stream, label, REBUILDERS | tensors.rebuilders(), tensors.storage)


class _Tensors:
    """Views of a file's storages. Copying them all must not take much more memory than the file holds."""

    def __init__(self, label: str, view: Callable[[str], memoryview]) -> None:
        self._label, self._view, self._flats = label, view, dict[_Storage, Tensor]()
        self._allowance = _FREE_ELEMENTS

    def storage(self, reference: Any) -> Tensor:
        storage = _storage(reference)
        if storage not in self._flats:
            self._flats[storage] = _flat_tensor(self._view(storage.key), storage.dtype)
            self._allowance += _MAX_VIEWS_OF_AN_ELEMENT * self._flats[storage].numel()
        return self._flats[storage]

    def tensor(self, storage: Any, offset: Any, shape: Any, stride: Any, *_: Any) -> Tensor:
        element_count([offset, *stride][:32])
        self._allowance -= element_count(shape)
        if self._allowance < 0:
            raise limits.over_limit(self._label, "expands to many times its size")
        return Tensor.as_strided(storage, shape, stride, offset)

    def rebuilders(self) -> dict[str, Rebuilder]:
        return {
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            # A tensor with attributes, such as an nn.Buffer.
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _kind, args, _state: (
                self.tensor(*args) if rebuild == Global("torch._utils", "_rebuild_tensor_v2") else NotImplemented
            ),
        }


def _flat_tensor(data: memoryview, dtype: torch.dtype) -> Tensor:
    if not data.nbytes:
        return torch.empty(0, dtype=dtype)
    raw = torch.frombuffer(data, dtype=torch.uint8)
    return (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype)
