"""Convolution, as dense kernels over patches.

Where it pays, two neighbouring rows of the result share their products: three instead of four, or four instead
of six. This is Winograd's minimal filtering, F(2, 2) and F(2, 3), along one axis. These smallest cases only add,
subtract and halve, so they round about as much as the plain sum does.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import FLOAT32, Array
from policyport.native.lowering.layout import concat, padded, split, take
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace, allocate
from policyport.native.lowering.windows import Window

ROWS = 2  # the axis, in [batch, channel, row, ...]
# In a smaller layer the additions cost more than they save. With more filters, skipping zeros saves more.
FILTERS, MIN_TAPS, MIN_PAIRS = range(32, 64), 128, 3


class Scheme(NamedTuple):
    """A band is `stride` rows. Product i convolves the bands mixed by bands[i] with the taps mixed by taps[i]."""

    bands: list[list[int]]
    taps: list[list[float]]
    rows: list[list[int]]  # the products in an even row and in an odd one; both add product 1, which has the bias


# By the number of bands that a filter covers.
SCHEMES = {
    2: Scheme(bands=[[1, -1, 0], [0, 1, 0], [0, 1, -1]], taps=[[1, 0], [1, 1], [0, 1]], rows=[[1, 1, 0], [0, 1, -1]]),
    3: Scheme(
        bands=[[1, 0, -1, 0], [0, 1, 1, 0], [0, 1, -1, 0], [0, 1, 0, -1]],
        taps=[[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        rows=[[1, 1, -1, 0], [0, 1, 1, -1]],
    ),
}


def conv(
    trace: Trace, x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any
) -> Tensor:
    if x.dtype != FLOAT32:
        raise UnsupportedGraph("only float32 is supported")
    window = Window(**{"kernel_shape": weights.shape[2:], **attributes})
    x = padded(trace, x, [(0, 0), (0, 0), *window.reach(x.shape[2:])], 0)
    offsets = np.zeros(weights.shape[0], FLOAT32) if bias is None else bias.value
    groups = split(trace, x, axis=1, num_outputs=group), np.split(weights.value, group), np.split(offsets, group)
    parts = [_convolve(trace, window, *operands) for operands in zip(*groups, strict=True)]
    channels_last = parts[0] if group == 1 else concat(trace, *parts, axis=-1)
    return channels_last.moved(lambda cells: np.moveaxis(cells, -1, 1))


def _convolve(trace: Trace, window: Window, x: Tensor, filters: Array, bias: Array) -> Tensor:
    """[batch, row, ..., filter], from an input that is already padded."""
    _, stride, dilation = window.axes()[0]
    bands, rest = divmod(filters.shape[ROWS], stride)
    rows = (x.shape[ROWS] - filters.shape[ROWS]) // stride + 1
    pays = len(filters) in FILTERS and filters[0].size >= MIN_TAPS and rows // 2 >= MIN_PAIRS
    if not (pays and bands in SCHEMES and not rest and dilation == 1 and np.isfinite(filters).all()):
        return _plain(trace, window, x, filters, bias)
    products = _shared_products(trace, window, x, filters, bias, rows // 2)
    batch, _, *others = products[0].shape
    result = allocate((batch, rows, *others), FLOAT32)
    for parity, signs in enumerate(SCHEMES[bands].rows):
        trace.copy(_signed_sum(trace, signs, products), result.sliced(1, slice(parity, rows - rows % 2, 2)))
    if rows % 2:
        last = _plain(trace, window, x.sliced(ROWS, slice((rows - 1) * stride, None)), filters, bias)
        trace.copy(last, result.sliced(1, slice(-1, None)))
    return result


def _plain(trace: Trace, window: Window, x: Tensor, filters: Array, bias: Array | None) -> Tensor:
    window = replace(window, kernel_shape=filters.shape[2:])
    patches = x.moved(window.slide).with_last([1, *window.tap_axes])
    patches = patches.reshaped([*patches.shape[: x.rank - 1], -1])
    return trace.dense(patches, filters.reshape(len(filters), -1).T, bias)


def _shared_products(trace: Trace, window: Window, x: Tensor, filters: Array, bias: Array, pairs: int) -> list[Tensor]:
    stride = window.axes()[0][1]
    parts = np.stack(np.split(filters, filters.shape[ROWS] // stride, ROWS)).astype(np.float64)
    scheme = SCHEMES[len(parts)]
    first_band = (2 * stride * np.arange(pairs)[:, None] + np.arange(stride)).ravel()
    bands = [take(x, first_band + n * stride, ROWS) for n in range(len(parts) + 1)]
    taps = np.tensordot(scheme.taps, parts, 1).astype(FLOAT32)
    return [
        _plain(trace, window, _signed_sum(trace, signs, bands), taps[n], bias if n == 1 else None)
        for n, signs in enumerate(scheme.bands)
    ]


def _signed_sum(trace: Trace, signs: Sequence[int], terms: Sequence[Tensor]) -> Tensor:
    """The first sign that is not zero is a plus."""
    (_, total), *others = [(sign, term) for sign, term in zip(signs, terms, strict=True) if sign]
    for sign, term in others:
        total = trace.map(operator.add if sign > 0 else operator.sub, total, term)
    return total
