"""Sliding windows, and pooling over them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from policyport.native.expressions import Array
from policyport.native.lowering.layout import padded
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace


@dataclass(frozen=True)
class Window:
    """The attributes that convolution and pooling share."""

    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def axes(self) -> list[tuple[int, int, int]]:
        """The span, stride and dilation along each spatial axis."""
        ones = [1] * len(self.kernel_shape)
        rows = zip(self.kernel_shape, self.strides or ones, self.dilations or ones, strict=True)
        return [((taps - 1) * dilation + 1, stride, dilation) for taps, stride, dilation in rows]

    def margins(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The padding before and after each spatial axis."""
        if not self.auto_pad.startswith("SAME"):
            pads = self.pads or [0] * (2 * len(sizes))
            return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
        totals = [
            max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            for size, (span, stride, _) in zip(sizes, self.axes(), strict=True)
        ]
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if self.auto_pad == "SAME_UPPER" else [half[::-1] for half in halves]

    def reach(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The margins, and in ceil mode the room for a last window that hangs over them."""
        reach = []
        for size, (before, after), (span, stride, _) in zip(sizes, self.margins(sizes), self.axes(), strict=True):
            last = math.ceil((before + size + after - span) / stride) * stride
            overhangs = self.ceil_mode and last < before + size
            reach.append((before, last + span - before - size if overhangs else after))
        return reach

    def slide(self, cells: Array) -> Array:
        """[B, C, *sizes], already padded, to [B, C, *positions, *kernel_shape]."""
        spans, strides, dilations = zip(*self.axes(), strict=True)
        windows = sliding_window_view(cells, spans, tuple(range(2, cells.ndim)))
        return np.asarray(windows[:, :, *(slice(None, None, n) for n in strides + dilations)])

    def over(self, trace: Trace, x: Tensor, fill: float) -> Tensor:
        margins = [(0, 0), (0, 0), *self.reach(x.shape[2:])]
        return padded(trace, x, margins, fill).moved(self.slide)

    @property
    def tap_axes(self) -> range:
        return range(-len(self.kernel_shape), 0)


def max_pool(trace: Trace, x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor:
    del storage_order  # It orders the second output, which is refused if anything reads it.
    window = Window(**attributes)
    lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return trace.reduce("max", window.over(trace, x, lowest), window.tap_axes, keep=False)


def average_pool(trace: Trace, x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window = Window(**attributes)
    sizes = x.shape[2:]
    margins, reach = np.array(window.margins(sizes)), np.array(window.reach(sizes))
    counted = np.pad(np.ones(sizes, x.dtype), margins, constant_values=count_include_pad)
    counted = np.pad(counted, reach - margins)
    counts = window.slide(counted[None, None]).sum(tuple(window.tap_axes))
    total = trace.reduce("add", window.over(trace, x, 0), window.tap_axes, keep=False)
    return trace.map(lambda a, b: a / b, total, Tensor.constant(counts))
