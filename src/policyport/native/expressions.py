"""Element-wise expressions over the memory of one batch row.

A `View` holds the position of each of its elements, so NumPy does every slice, transpose and
broadcast at compile time, and every address that a kernel will touch is known before it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
BOOL, FLOAT32 = np.dtype(bool), np.dtype(np.float32)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)

PREDICATES = frozenset({"==", "!=", "<", "<=", ">", ">="})


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` elements for each row: one of the step's ports, or scratch memory."""

    dtype: DType
    size: int

    def whole(self) -> View:
        return View(self, np.arange(self.size))


class Expr:
    """A formula for each element. Python's operators build larger ones."""

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("<", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(">", self, other)


Operand = Expr | float


@dataclass(frozen=True, eq=False)
class View(Expr):
    """The elements of `buffer` at the positions in `index`."""

    buffer: Buffer
    index: Array

    def __post_init__(self) -> None:
        if self.index.size and not 0 <= self.index.min() <= self.index.max() < self.buffer.size:
            raise IndexError(f"a view reaches outside its buffer of {self.buffer.size} elements")

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    """A value for each element, or a scalar for them all. Every row sees the same."""

    value: Array

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class Product(Expr):
    """In the epilogue of a dense kernel, the matrix product while it is still in registers."""

    @property
    def dtype(self) -> DType:
        return FLOAT32


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """One of the primitives in `codegen.primitives`."""

    op: str
    args: tuple[Expr, ...]
    result: DType

    @property
    def dtype(self) -> DType:
        return self.result


def apply(op: str, *operands: Operand) -> Expr:
    args = _same_type(operands)
    return Apply(op, args, BOOL if op in PREDICATES else args[0].dtype)


def where(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    args = _same_type((chosen, other))
    return Apply("where", (condition, *args), args[0].dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def _same_type(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    """Gives Python numbers the type of the expressions beside them."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"operands of types {sorted(map(str, dtypes))} cannot be combined")
    dtype = dtypes.pop()
    return tuple(x if isinstance(x, Expr) else Constant(np.array(x, dtype)) for x in operands)


def parts(expr: Expr) -> list[Expr]:
    """`expr` and all that it is built from, each once."""
    found, seen = [expr], {expr}
    for node in found:
        if isinstance(node, Apply):
            fresh = [arg for arg in dict.fromkeys(node.args) if arg not in seen]
            seen.update(fresh)
            found += fresh
    return found


def views(expr: Expr) -> list[View]:
    return [part for part in parts(expr) if isinstance(part, View)]


def substitute(expr: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """Replaces each leaf. Parts that were shared stay shared."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Apply):
                done[node] = Apply(node.op, tuple(map(visit, node.args)), node.result)
            else:
                done[node] = replace(node)
        return done[node]

    return visit(expr)


def rearrange(expr: Expr, move: Callable[[Array], Array]) -> Expr:
    """The expression whose elements are those of `expr`, selected or reordered by `move`."""

    def moved(leaf: Expr) -> Expr:
        if isinstance(leaf, View):
            return View(leaf.buffer, move(leaf.index))
        if isinstance(leaf, Constant) and leaf.value.ndim:
            return Constant(move(leaf.value))
        return leaf

    return substitute(expr, moved)
