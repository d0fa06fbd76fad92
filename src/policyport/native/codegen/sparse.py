"""Lists the taps that are not zero in every row of a tile, without a branch that could be mispredicted."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from policyport.native.codegen.builder import I8, I64, Index, Value, as_value, zero
from policyport.native.codegen.memory import Frame
from policyport.native.codegen.tiling import Operand
from policyport.native.expressions import INT32

GROUP, TAP = 8, np.dtype(np.uint16)
# For each pattern of eight bits, the positions of the set ones come first.
SET_BITS_FIRST = np.argsort(
    np.unpackbits(~np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), kind="stable"
).astype(np.uint8)
_COUNT_BYTES = 8


class NonZeros:
    """One list for each of `tiles` tiles: its length, and then the taps."""

    def __init__(self, frame: Frame, operand: Operand, tiles: int) -> None:
        self._frame, self._operand = frame, operand
        # Each group writes eight taps, of which the next overwrites those that were not set.
        self._list_bytes = _COUNT_BYTES + TAP.itemsize * (len(operand.weights) + GROUP)
        self._lists = frame.workspace(tiles * self._list_bytes)

    def of(self, tile: Index) -> tuple[Value, Value]:
        """How many taps a tile has, and where they are."""
        builder = self._frame.builder
        start = builder.offset(self._lists, tile, self._list_bytes)
        return builder.load(start, typ=I64, align=1), builder.offset(start, _COUNT_BYTES)

    def tap(self, taps: Value, n: Index) -> Value:
        builder = self._frame.builder
        return builder.zext(builder.read(builder.offset(taps, n, TAP.itemsize), TAP), I64)

    def find(self, tile: Index, sources: Sequence[Value]) -> None:
        """Any set bit counts, so NaN still reaches the result."""
        frame, builder, length = self._frame, self._frame.builder, self._operand.length
        start, width = builder.offset(self._lists, tile, self._list_bytes), max(frame.unit.lanes, GROUP)
        taps = builder.offset(start, _COUNT_BYTES)

        def one_vector(run: Index, shift: Index, size: int, vector: Index, count: Value) -> Sequence[Value]:
            at = builder.times(vector, width)
            rows = (builder.read(builder.offset(row, builder.plus(shift, at), 4), INT32, size) for row in sources)
            x = builder.resized(reduce(builder.or_, rows), width)
            bits = builder.bitcast(builder.icmp_unsigned("!=", x, zero(x.type)), ir.IntType(width))
            for lane in range(0, size, GROUP):
                pattern = builder.trunc(builder.lshr(bits, bits.type(lane)), I8)
                count = self._append(
                    taps, count, pattern, builder.plus(builder.times(run, length), builder.plus(at, lane))
                )
            return [count]

        def one_run(run: Index, count: Value) -> Sequence[Value]:
            scan, (whole, rest) = (
                partial(one_vector, run, frame.look_up(self._operand.runs, run)),
                divmod(length, width),
            )
            [count] = builder.loop(whole, partial(scan, width), count)
            return scan(rest, whole, count) if rest else [count]

        [count] = builder.loop(len(self._operand.runs), one_run, I64(0))
        builder.store(count, start, align=1)

    def _append(self, taps: Value, count: Value, pattern: Value, first: Index) -> Value:
        """Lists `first` + the position of each set bit, and returns the new count."""
        builder = self._frame.builder
        pattern = builder.zext(pattern, I64)
        row = builder.offset(self._frame.constant(SET_BITS_FIRST), pattern, GROUP)
        base = builder.broadcast(builder.trunc(as_value(first), ir.IntType(8 * TAP.itemsize)), GROUP)
        found = builder.zext(builder.read(row, SET_BITS_FIRST.dtype, GROUP), base.type)
        builder.write(builder.add(found, base), builder.offset(taps, count, TAP.itemsize), TAP, GROUP)
        return builder.add(count, builder.intrinsic("ctpop", pattern))
