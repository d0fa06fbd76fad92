"""Operators whose indices are computed at run time.

Each compares the index with every position and keeps the match, so that no address ever depends
on the step's input. An index that is out of range selects nothing.
"""

from __future__ import annotations

import numpy as np

from policyport.native.expressions import BOOL, INT64, Expr, apply, cast, where
from policyport.native.lowering.layout import take
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace


def _matches(trace: Trace, indices: Tensor, count: int) -> Tensor:
    """[..., count], true at each index. Negative indices count from the end."""

    def from_front(index: Expr) -> Expr:
        index = cast(index, INT64)
        return where(index < 0, index + count, index)

    wrapped = trace.map(from_front, indices).with_axis(-1)
    positions = Tensor.constant(np.arange(count, dtype=INT64))
    return trace.map(lambda index, position: apply("==", index, position), wrapped, positions)


def _choose(trace: Trace, choices: Tensor, matches: Tensor) -> Tensor:
    """The choice that matches along the last axis. With no match, floats are NaN and others 0."""
    kept = trace.map(lambda match, choice: where(match, choice, 0), matches, choices)
    chosen = trace.reduce("max" if choices.dtype == BOOL else "add", kept, [-1], keep=False)
    if choices.dtype.kind != "f":
        return chosen
    found = trace.reduce("max", matches, [-1], keep=False)
    return trace.map(lambda hit, value: where(hit, value, np.nan), found, chosen)


def gather(trace: Trace, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.is_constant:
        return take(x, indices.value, axis)
    axis = x.axis(axis)
    count, trailing = x.shape[axis], x.rank - axis - 1
    matches = _matches(trace, indices, count).reshaped([*indices.shape, *[1] * trailing, count])
    choices = x.with_last([axis])
    spread = [*choices.shape[:axis], *[1] * indices.rank, *choices.shape[axis:]]
    return _choose(trace, choices.reshaped(spread), matches)


def gather_elements(trace: Trace, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    for other, size in enumerate(indices.shape):
        if other != axis and size != x.shape[other]:
            x = x.sliced(other, slice(size))
    matches = _matches(trace, indices, x.shape[axis])
    return _choose(trace, x.with_last([axis]).with_axis(axis), matches)


def one_hot(trace: Trace, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    matches = _matches(trace, indices, int(depth.value.item()))
    off, on = values.sliced(0, 0), values.sliced(0, 1)
    return trace.map(where, matches, on, off).moved(lambda cells: np.moveaxis(cells, -1, axis))
