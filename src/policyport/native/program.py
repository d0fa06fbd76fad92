"""The three kinds of kernel that every graph becomes, each stated for one row of the batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from policyport.native.expressions import Array, Buffer, Expr, Product, View, substitute, views

# Weights of more bytes than this are far too many for an L2 cache.
STREAMING_BYTES = 2 << 20

ViewMap = Callable[[View], Expr]


def _replace_views(expr: Expr, change: ViewMap) -> Expr:
    return substitute(expr, lambda leaf: change(leaf) if isinstance(leaf, View) else leaf)


@dataclass(frozen=True, eq=False)
class Map:
    """target[i] = value[i]."""

    target: View
    value: Expr

    def reads(self) -> list[View]:
        return views(self.value)

    def reading(self, change: ViewMap) -> Map:
        return replace(self, value=_replace_views(self.value, change))


@dataclass(frozen=True, eq=False)
class Reduce:
    """target[i] = op over j < count of value[i, j]; op is add, mul, max, min, argmax or argmin."""

    target: View
    value: Expr
    op: str
    count: int

    def reads(self) -> list[View]:
        return views(self.value)

    def reading(self, change: ViewMap) -> Reduce:
        return replace(self, value=_replace_views(self.value, change))


@dataclass(frozen=True, eq=False)
class Term:
    """source[position, k] @ weights[k, column]. A convolution has many positions, a layer one."""

    source: View
    weights: Array
    sparse: bool = False


@dataclass(frozen=True, eq=False)
class Dense:
    """target[position, column] = epilogue(bias[column] + the sum of the terms), in float32."""

    target: View
    terms: tuple[Term, ...]
    bias: Array
    epilogue: Expr = field(default_factory=Product)

    def reads(self) -> list[View]:
        return [term.source for term in self.terms]

    def reading(self, change: Callable[[View], View]) -> Dense:
        terms = tuple(replace(term, source=change(term.source)) for term in self.terms)
        return replace(self, terms=terms)


Kernel = Map | Reduce | Dense


@dataclass(frozen=True)
class Program:
    """Kernels in running order. Each element of a buffer is written once, before it is read."""

    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    kernels: tuple[Kernel, ...]

    @property
    def ports(self) -> list[Buffer]:
        return [*self.inputs.values(), *self.outputs.values()]

    @property
    def weight_bytes(self) -> int:
        return sum(term.weights.nbytes for kernel in self.kernels if isinstance(kernel, Dense) for term in kernel.terms)

    @property
    def multiply_adds(self) -> int:
        """The arithmetic of one row, counting one for each element outside the dense kernels."""
        return sum(
            kernel.target.index.size
            * (sum(len(term.weights) for term in kernel.terms) if isinstance(kernel, Dense) else 1)
            for kernel in self.kernels
        )


def is_separable(index: Array) -> bool:
    """Whether index[p, k] = start[p] + tap[k], which a dense kernel needs of its sources."""
    return bool(np.array_equal(index - index[:, :1], np.broadcast_to(index[0] - index[0, 0], index.shape)))
