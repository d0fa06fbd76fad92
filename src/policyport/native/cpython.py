"""The parts of CPython's and NumPy's C interfaces that the generated `act` uses.

The layouts are those of the public headers: object.h, listobject.h and ndarraytypes.h.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

HEADER = object.__basicsize__  # a number's value, and an array's data pointer, come right after it
TYPE = HEADER - 8
SIZE, LIST_ITEMS, TUPLE_ITEMS = HEADER, HEADER + 8, tuple.__basicsize__
DATA, RANK, SHAPE, DESCRIPTOR, FLAGS = (HEADER + offset for offset in (0, 8, 16, 40, 48))
C_CONTIGUOUS = 1
# In a descriptor: the type of its scalars, and its byte order, which is ">" only if it is foreign.
SCALAR_TYPE, BYTE_ORDER = HEADER, HEADER + 10

PARAMETERS = ("obs", "reward", "mask")
DTYPES = ("bool", "uint8", "int64", "float32", "float64")
_FUNCTIONS = (
    "PyDict_GetItem",
    "PyDict_Size",
    "PyLong_AsLongLongAndOverflow",
    "PyObject_CallNoArgs",
    "PyObject_Vectorcall",
    "Py_DecRef",
    "Py_IncRef",
)
_NEW_FROM_DESCR = 94  # its place in NumPy's table of C functions
_FASTCALL_WITH_KEYWORDS = 0x0080 | 0x0002


class Slot(IntEnum):
    """The list that `act` has as its `self`. Its observation keys follow, one for each port."""

    FALLBACK = 0  # the agent's own `act`
    RAISE_NON_FINITE = 1
    DRAW_NOISE = 2
    COPY_ACTION = 3
    HOLDS_MEMORY = 4  # a boolean array of one element
    CALL = 5  # the int64 array of `Call`; None while there is nothing to run directly
    ACTION = 6  # the action's buffer, shaped as the caller gets it
    KEEP_ALIVE = 7  # whatever owns the addresses in CALL
    KEYS = 8


class Call(IntEnum):
    """The words that describe a step. The address of each port follows."""

    ROWS = 0
    BATCHED = 1  # whether observations come with a batch axis
    CONSTANTS = 2
    ARENA = 3
    PORTS = 4


def symbols() -> dict[str, int]:
    """The address of everything outside that generated code refers to."""
    objects: dict[str, object] = {"None": None, "ndarray": np.ndarray, "dict": dict, "int": int, "float": float}
    objects |= {name: np.dtype(name).type for name in DTYPES}
    objects |= {name: sys.intern(name) for name in PARAMETERS}
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    numpy_table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(
        sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None
    )
    return {
        **{f"py.{name}": id(value) for name, value in objects.items()},
        **{name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS},
        "PyArray_NewFromDescr": numpy_table[_NEW_FROM_DESCR],
    }


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache  # A definition must outlive its functions, and the collector frees a cycle in any order.
def _definition(address: int, doc: str) -> _MethodDef:
    signature = "act($self, obs, reward=None, mask=None)\n--\n\n"
    return _MethodDef(b"act", address, _FASTCALL_WITH_KEYWORDS, (signature + doc).encode())


def builtin(address: int, slots: list[Any], doc: str) -> Callable[..., Any]:
    """The machine code at `address` as a built-in function."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(ctypes.addressof(_definition(address, doc)), slots, None)
