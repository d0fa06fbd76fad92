"""Operators that move elements. Most only change a view, and cost nothing at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import Array
from policyport.native.lowering.tensor import Tensor, integers
from policyport.native.lowering.trace import Trace, allocate

Integers = Tensor | Sequence[int]


def identity(_: Trace, x: Tensor) -> Tensor:
    return x


def shape(_: Trace, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Tensor.constant(np.array(x.shape[start:end], np.int64))


def constant_of_shape(_: Trace, shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return Tensor.constant(fill).broadcast(tuple(integers(shape)))


def expand(_: Trace, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(np.broadcast_shapes(x.shape, tuple(integers(shape))))


def reshape(_: Trace, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(integers(shape))
    return x.reshaped([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def flatten(_: Trace, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshaped([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def squeeze(_: Trace, x: Tensor, axes: Integers | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    chosen = tuple(ones if axes is None else integers(axes))
    return x.moved(lambda cells: cells.squeeze(chosen))


def unsqueeze(_: Trace, x: Tensor, axes: Integers) -> Tensor:
    return x.moved(lambda cells: np.expand_dims(cells, integers(axes)))


def transpose(_: Trace, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transposed(range(x.rank)[::-1] if perm is None else perm)


def slice_(
    _: Trace,
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    first, last = integers(starts), integers(ends)
    chosen = range(len(first)) if axes is None else integers(axes)
    strides = [1] * len(first) if steps is None else integers(steps)
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        size = x.shape[axis]
        # ONNX clamps a start before the front to the first element, even when it steps backwards.
        part = slice(max(start, -size), end, step)
        if part.indices(size) != (0, size, 1):
            x = x.sliced(axis, part)
    return x


def split(
    trace: Trace, x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    count = num_outputs or trace.output_count
    sizes = [math.ceil(x.shape[axis] / count)] * count if split is None else integers(split)
    ends = np.cumsum(sizes).tolist()
    return [x.sliced(axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def concat(trace: Trace, *parts: Tensor, axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    sizes = [part.shape[axis] for part in parts]
    whole = allocate((*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :]), parts[0].dtype)
    for part, place in zip(parts, split(trace, whole, sizes, axis=axis), strict=True):
        if part.shape != place.shape:
            raise ValueError("the parts differ along another axis")
        trace.copy(part, place)
    return whole


def take(x: Tensor, positions: Array, axis: int) -> Tensor:
    """NumPy's take, for positions that are known now."""
    axis = x.axis(axis)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return Tensor(shape, np.asarray(x.cells.take(positions, axis)), x.buffer)


def tile(_: Trace, x: Tensor, repeats: Tensor) -> Tensor:
    for axis, count in enumerate(integers(repeats)):
        if x.shape[axis] == 1:
            x = x.broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :]))
        elif count != 1:
            x = take(x, np.tile(np.arange(x.shape[x.axis(axis)]), count), axis)
    return x


def pad(
    trace: Trace,
    x: Tensor,
    pads: Integers,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    widths = integers(pads)
    chosen = range(x.rank) if axes is None else integers(axes)
    margins = [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        if before or after:
            x = x.sliced(axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
            margins[axis] = (max(before, 0), max(after, 0))
    if mode == "constant":
        return padded(trace, x, margins, value if constant_value is None else constant_value.value)
    if mode not in ("edge", "reflect", "wrap"):
        raise UnsupportedGraph(f"mode {mode} is not supported")
    for axis, margin in enumerate(margins):
        if any(margin):
            x = take(x, np.pad(np.arange(x.shape[axis]), margin, mode), axis)  # type: ignore[call-overload]
    return x


def padded(trace: Trace, x: Tensor, margins: Sequence[tuple[int, int]], fill: float | Array) -> Tensor:
    """`x` with a border of `fill`, in the memory order that `x` has."""
    if not np.any(margins):
        return x
    strides = [np.abs(np.diff(x.cells, axis=axis)).max(initial=0) for axis in range(x.rank)]
    slowest_first = np.argsort(strides, kind="stable")[::-1].tolist()
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    whole = allocate(tuple(shape[axis] for axis in slowest_first), x.dtype)
    inside = whole = whole.transposed(np.argsort(slowest_first).tolist())
    filler = Tensor.constant(np.asarray(fill, x.dtype).reshape(()))
    for axis, (before, after) in enumerate(margins):
        if before or after:
            end = before + x.shape[axis]
            trace.copy(filler, inside.sliced(axis, slice(before)))
            trace.copy(filler, inside.sliced(axis, slice(end, None)))
            inside = inside.sliced(axis, slice(before, end))
    trace.copy(x, inside)
    return whole
