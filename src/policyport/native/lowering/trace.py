"""Records kernels while the operators are lowered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from policyport.native.expressions import (
    INT64,
    Array,
    Buffer,
    Constant,
    DType,
    Expr,
    View,
    rearrange,
)
from policyport.native.lowering.tensor import Shape, Tensor, row_shape
from policyport.native.program import STREAMING_BYTES, Dense, Kernel, Map, Reduce, Term, is_separable


def allocate(shape: Shape, dtype: DType, like: Sequence[Tensor] = ()) -> Tensor:
    """A new tensor, in the memory order of the first of `like` that has all its elements."""
    row = row_shape(shape)
    size = math.prod(row)
    order = np.arange(size)
    for model in like:
        if model.buffer is not None and model.cells.size == size:
            order[np.argsort(model.cells, axis=None, kind="stable")] = np.arange(size)
            break
    return Tensor(shape, order.reshape(row), Buffer(dtype, size))


def _view(tensor: Tensor, *shape: int) -> View:
    assert tensor.buffer is not None
    return View(tensor.buffer, tensor.cells.reshape(shape))


class Trace:
    """The kernels so far, and what an operator may need to know beyond its own arguments."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.output_count = 1
        self.kernels: list[Kernel] = []

    def map(self, formula: Callable[..., Expr], *operands: Tensor) -> Tensor:
        """Applies `formula` element by element, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        value = formula(*(_flat(operand, shape) for operand in operands))
        result = allocate(shape, value.dtype, like=operands)
        self._store(result, value)
        return result

    def copy(self, source: Tensor, target: Tensor) -> None:
        if source.dtype != target.dtype:
            raise TypeError(f"{source.dtype} was given where {target.dtype} is expected")
        self._store(target, _flat(source, target.shape))

    def contiguous(self, source: Tensor) -> Tensor:
        result = allocate(source.shape, source.dtype)
        self.copy(source, result)
        return result

    def reduce(self, op: str, source: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
        axes = sorted({source.axis(axis) for axis in axes})
        count = math.prod(source.shape[axis] for axis in axes)
        if not count:
            raise ValueError("there are no elements to reduce")
        grouped = source.with_last(axes)
        kept = grouped.shape[: source.rank - len(axes)]
        corner: tuple[Any, ...] = (..., *[0] * len(axes))
        first = grouped.moved(lambda cells: cells[corner])
        result = allocate(kept, INT64 if op.startswith("arg") else source.dtype, like=[first])
        order = np.argsort(result.cells, axis=None)
        value = rearrange(grouped.expr, lambda cells: cells.reshape(-1, count)[order])
        assert result.buffer is not None
        if order.size:
            self.kernels.append(Reduce(result.buffer.whole(), value, op, count))
        return result.moved(lambda cells: np.expand_dims(cells, axes)) if keep else result

    def dense(self, source: Tensor, weights: Array, bias: Array | None = None) -> Tensor:
        """source[..., k] @ weights[k, column] + bias[column]."""
        depth, columns = weights.shape
        if source.shape[source.axis(-1)] != depth:
            raise ValueError(f"{source.shape[-1]} features meet weights that take {depth}")
        cells = source.cells.reshape(-1, depth)
        # Whole channels of a feature map are often zero. Flattened by channel, their weights are skipped in long runs.
        scattered = len(cells) == 1 and weights.nbytes > STREAMING_BYTES and (np.diff(cells) != 1).any()
        if source.buffer is None or scattered or not is_separable(cells):
            source = self.contiguous(source)
        result = allocate((*source.shape[:-1], columns), source.dtype)
        term = Term(_view(source, -1, depth), weights)
        start = np.zeros(columns, source.dtype) if bias is None else bias
        self.kernels.append(Dense(_view(result, -1, columns), (term,), start))
        return result

    def _store(self, target: Tensor, value: Expr) -> None:
        view = _view(target, target.cells.size)
        if view.index.size:
            order = np.argsort(view.index)
            ordered = View(view.buffer, view.index[order])
            self.kernels.append(Map(ordered, rearrange(value, lambda cells: cells[order])))


def _flat(operand: Tensor, shape: Shape) -> Expr:
    if operand.buffer is None and operand.cells.size == 1:
        return Constant(operand.cells.reshape(()))
    cells = operand.broadcast(shape).cells.ravel()
    return Constant(cells) if operand.buffer is None else View(operand.buffer, cells)
