"""The few calls in a pickle that we answer ourselves: plain containers, and NumPy arrays of numbers."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from policyport.importers.readers.inert import Global, Inert

# Takes the call's arguments. NotImplemented leaves the call inert.
Rebuilder = Callable[..., Any]

_NUMBER_TYPE = re.compile(r"b1|[iu][1248]|f[248]")
_MAX_AXES = 32


def call_name(kind: Any) -> str:
    """One spelling for a callable across Python's and NumPy's renamings."""
    if not isinstance(kind, Global):
        return ""
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(kind.module, kind.module)
    return f"{module.replace('numpy._core', 'numpy.core')}.{kind.name}"


def element_count(shape: Any) -> int:
    if len(shape) > _MAX_AXES or not all(type(size) is int and 0 <= size < 1 << 40 for size in shape):
        raise ValueError("an array has an impossible shape")
    return math.prod(shape)


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes):
        return NotImplemented
    if element_count(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's shape does not fit its data")
    return np.frombuffer(data, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    return _array(data, dtype, shape, order) if axes is None else _array(data, dtype, shape, "C").transpose(axes)


def _scalar(dtype: Any, data: Any) -> Any:
    array = _array(data, dtype, (), "C")
    return array if array is NotImplemented else array[()]


def _latin1(text: Any = "", encoding: Any = "latin1") -> Any:
    """Protocol 2 has no bytes, and spells them as a call to encode."""
    return text.encode("latin1") if isinstance(text, str) and encoding in ("latin1", "latin-1") else NotImplemented


def _empty_mapping(*args: Any) -> Any:
    return {} if args in ((), ([],)) else NotImplemented


def _default_dict(*_factory: Any) -> Any:
    return {}


def _instance(kind: Any, _base: Any, state: Any) -> Any:
    return Inert(kind, () if state is None else (state,))


def _sequence(values: Any = ()) -> Any:
    return tuple(values) if isinstance(values, list | tuple) else NotImplemented


REBUILDERS: dict[str, Rebuilder] = {
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "builtins.dict": _empty_mapping,
    "collections.OrderedDict": _empty_mapping,
    "collections.defaultdict": _default_dict,
    "copyreg._reconstructor": _instance,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "torch.Size": _sequence,
}


def finished(record: Inert) -> Any:
    """The dtype or array that a record describes once it has its state, or else the record."""
    match call_name(record.kind), record.args, record.state:
        case "numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_) if _NUMBER_TYPE.fullmatch(code):
            return np.dtype(order + code)
        case "numpy.core.multiarray._reconstruct", _, (_, shape, dtype, fortran, data):
            array = _array(data, dtype, shape, "F" if fortran else "C")
            return record if array is NotImplemented else array
    return record
