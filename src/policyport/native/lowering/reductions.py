"""Reductions, and the operators built on them: softmax and the normalisers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import Expr, apply
from policyport.native.lowering.elementwise import Formula
from policyport.native.lowering.layout import Integers, flatten
from policyport.native.lowering.tensor import Tensor, integers
from policyport.native.lowering.trace import Trace

Reducer = Callable[[Trace, Tensor, Sequence[int]], Tensor]


def reduction(reducer: Reducer) -> Callable[..., Tensor]:
    """A Reduce* operator, from a function that keeps the reduced axes."""

    def lower(
        trace: Trace,
        x: Tensor,
        axes: Integers | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = [] if axes is None else integers(axes)
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        result = reducer(trace, x, chosen)
        return result if keepdims else result.moved(lambda cells: cells.squeeze(tuple(chosen)))

    return lower


def folding(op: str, before: Formula | None = None, after: Formula | None = None) -> Reducer:
    def reducer(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
        result = trace.reduce(op, trace.map(before, x) if before else x, axes)
        return trace.map(after, result) if after else result

    return reducer


def square(x: Expr) -> Expr:
    return x * x


def mean(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return trace.map(lambda total: total / count, trace.reduce("add", x, axes))


def log_sum_exp(trace: Trace, x: Tensor, axes: Sequence[int]) -> Tensor:
    # A finite peak keeps inf - inf from turning an infinite answer into NaN.
    limit = float(np.finfo(x.dtype).max)
    peak = trace.map(lambda top: apply("min", apply("max", top, -limit), limit), trace.reduce("max", x, axes))
    total = trace.reduce("add", trace.map(lambda a, b: apply("exp", a - b), x, peak), axes)
    return trace.map(lambda a, b: apply("log", a) + b, total, peak)


def arg_extreme(op: str) -> Callable[..., Tensor]:
    def lower(trace: Trace, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if not select_last_index:
            return trace.reduce(op, x, [axis], keep=bool(keepdims))
        from_end = trace.reduce(op, x.sliced(axis, slice(None, None, -1)), [axis], bool(keepdims))
        return trace.map(lambda index: x.shape[axis] - 1 - index, from_end)

    return lower


def softmax(trace: Trace, x: Tensor, *, axis: int | None = None, log: bool = False) -> Tensor:
    shape = x.shape
    if trace.opset < 13:
        x, axis = flatten(trace, x, axis=1 if axis is None else axis), 1
    axes = [-1 if axis is None else axis]
    shifted = trace.map(lambda a, peak: a - peak, x, trace.reduce("max", x, axes))
    weights = trace.map(lambda a: apply("exp", a), shifted)
    total = trace.reduce("add", weights, axes)
    if log:
        log_total = trace.map(lambda a: apply("log", a), total)
        return trace.map(lambda a, b: a - b, shifted, log_total).reshaped(shape)
    return trace.map(lambda a, b: a / b, weights, total).reshaped(shape)


def _standardised(trace: Trace, x: Tensor, first_axis: int, epsilon: float) -> Tensor:
    axes = range(x.axis(first_axis), x.rank)
    centred = trace.map(lambda a, centre: a - centre, x, mean(trace, x, axes))
    variance = mean(trace, trace.map(square, centred), axes)
    scale = trace.map(lambda v: 1 / apply("sqrt", v + epsilon), variance)
    return trace.map(lambda a, b: a * b, centred, scale)


def _affine(trace: Trace, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x = trace.map(lambda a, b: a * b, x, scale)
    return x if bias is None else trace.map(lambda a, b: a + b, x, bias)


def _per_channel(x: Tensor, *values: Tensor) -> list[Tensor]:
    return [value.reshaped([-1, *[1] * (x.rank - 2)]) for value in values]


def layer_normalization(
    trace: Trace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    del stash_type  # The least precision of the statistics; they get the input's.
    return _affine(trace, _standardised(trace, x, axis, epsilon), scale, bias)


def instance_normalization(trace: Trace, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _affine(trace, _standardised(trace, x, 2, epsilon), *_per_channel(x, scale, bias))


def batch_normalization(
    trace: Trace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    del momentum  # Only training reads it.
    if training_mode:
        raise UnsupportedGraph("it is in training mode")
    factor = (scale.value / np.sqrt(variance.value.astype(np.float64) + epsilon)).astype(x.dtype)
    operands = _per_channel(x, mean, Tensor.constant(factor), bias)
    return trace.map(lambda a, centre, gain, shift: (a - centre) * gain + shift, x, *operands)
