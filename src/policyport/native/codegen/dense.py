"""Dense layers and convolutions: a tile of sums stays in registers while packed weights stream by.

A row of a tile is a row of the batch, or a position of a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from policyport.contract.alignment import CACHE_LINE
from policyport.native.codegen.builder import I64, Index, Value, splat
from policyport.native.codegen.memory import Frame
from policyport.native.codegen.primitives import evaluate
from policyport.native.codegen.sparse import NonZeros
from policyport.native.codegen.tiling import BUSY_SUMS, Operand, Panels, plan
from policyport.native.expressions import FLOAT32, Array, Constant, DType, Expr, View
from policyport.native.program import Dense

Sums = Sequence[Value]
Items = Sequence[tuple[Index, Index]]  # the batch row and the position of each row of a tile
PREFETCH_BYTES = 4096


def emit_dense(frame: Frame, kernel: Dense) -> None:
    operands, groups = plan(kernel, frame.unit, frame.is_single)
    tiles = _Tiles(frame, len(kernel.target.index), groups[0].rows)
    non_zeros = [tiles.list_non_zeros(operand) if operand.sparse else None for operand in operands]
    for panels in groups:
        _Product(frame, kernel, operands, non_zeros, panels).emit(tiles)


@dataclass(frozen=True)
class _Tiles:
    """Every position of every batch row, taken `rows` at a time."""

    frame: Frame
    positions: int
    rows: int

    def each(self, body: Callable[[Index, Items], None]) -> None:
        builder = self.frame.builder
        items = builder.times(self.frame.rows, self.positions)

        def one_tile(tile: Index) -> None:
            # A tile that hangs over the end repeats the last row, and so stays in bounds.
            start, last = builder.times(tile, self.rows), builder.plus(items, -1)
            chosen = [builder.least(builder.plus(start, n), last) for n in range(self.rows)]
            body(tile, [builder.divide(item, self.positions) for item in chosen])

        builder.loop(builder.divide(builder.plus(items, self.rows - 1), self.rows)[0], one_tile)

    def list_non_zeros(self, operand: Operand) -> NonZeros:
        found = NonZeros(self.frame, operand, math.ceil(self.frame.capacity * self.positions / self.rows))
        self.each(lambda tile, items: found.find(tile, _row_starts(self.frame, operand.source, items)))
        return found


def _row_starts(frame: Frame, view: View, items: Items) -> list[Value]:
    return [frame.address(view.buffer, row, frame.look_up(view.index[:, 0], position)) for row, position in items]


@dataclass(frozen=True)
class _Product:
    """The part of a kernel that one group of panels computes."""

    frame: Frame
    kernel: Dense
    operands: list[Operand]
    non_zeros: list[NonZeros | None]
    panels: Panels

    def emit(self, tiles: _Tiles) -> None:
        builder, count = self.frame.builder, self.panels.count

        def one_panel(panel: Index) -> None:
            if count > 1:
                panel = builder.select(self.frame.backwards, builder.sub(I64(count - 1), panel), panel)
            tiles.each(partial(self._tile, panel))

        builder.loop(count, one_panel)

    @property
    def _row_bytes(self) -> int:
        return 4 * self.panels.vectors * self.panels.lanes

    def _stored(self, packed: Array, panel: Index) -> Value:
        return self.frame.builder.offset(self.frame.constant(packed), panel, packed[0].nbytes)

    def _vectors(self, start: Value, dtype: DType = FLOAT32) -> list[Value]:
        builder, lanes = self.frame.builder, self.panels.lanes
        places = (builder.offset(start, n, lanes * dtype.itemsize) for n in range(self.panels.vectors))
        return [builder.read(place, dtype, lanes) for place in places]

    def _tile(self, panel: Index, tile: Index, items: Items) -> None:
        panels = self.panels
        bias = panels.pack(np.pad(self.kernel.bias[None], [(0, panels.spread - 1), (0, 0)]))
        sums: Sums = self._vectors(self._stored(bias, panel)) * panels.rows
        for operand, found in zip(self.operands, self.non_zeros, strict=True):
            add = partial(self._add_sparse, found, tile) if found else self._add_dense
            weights = self._stored(panels.pack(operand.weights), panel)
            sums = add(operand, weights, _row_starts(self.frame, operand.source, items), sums)
        targets = _row_starts(self.frame, self.kernel.target, items)
        self._finish(panel, targets, [self._gathered(total) for total in sums])

    def _multiply_add(self, weights: Value, tap: Index, sources: Sums, element: Index, sums: Sums) -> Sums:
        builder, lanes, spread = self.frame.builder, self.panels.lanes, self.panels.spread
        row = self._vectors(builder.offset(weights, tap, self._row_bytes))
        updated: list[Value] = []
        for source in sources:
            x = builder.read(builder.offset(source, element, 4), FLOAT32, spread)
            x = builder.lanes(x, [lane % spread for lane in range(lanes)])
            for weight in row:
                updated.append(builder.intrinsic("fmuladd", x, weight, sums[len(updated)]))
        return updated

    def _add_sparse(
        self, found: NonZeros, tile: Index, operand: Operand, weights: Value, sources: Sums, sums: Sums
    ) -> Sums:
        count, taps = found.of(tile)

        def one_tap(n: Index, *so_far: Value) -> Sums:
            tap = found.tap(taps, n)
            return self._multiply_add(weights, tap, sources, self.frame.look_up(operand.elements, tap), so_far)

        return self.frame.builder.loop(count, one_tap, *sums)

    def _add_dense(self, operand: Operand, weights: Value, sources: Sums, sums: Sums) -> Sums:
        """A small tile takes several taps at a time, each into its own copy of the sums."""
        builder, size, length = self.frame.builder, len(sums), operand.length // self.panels.spread
        copies = max(min(math.ceil(BUSY_SUMS / size), length // 4), 1)

        def one_run(run: Index, *so_far: Value) -> Sums:
            run_weights = builder.offset(weights, run, length * self._row_bytes)
            shift = self.frame.look_up(operand.runs, run)
            starts = [builder.offset(source, shift, 4) for source in sources]

            def taps(count: int, group: Index, *parts: Value) -> Sums:
                updated: list[Value] = []
                for n in range(count):
                    tap = builder.plus(builder.times(group, copies), n)
                    self._prefetch(run_weights, tap)
                    copy = parts[n * size : (n + 1) * size]
                    element = builder.times(tap, operand.stride * self.panels.spread)
                    updated += self._multiply_add(run_weights, tap, starts, element, copy)
                return [*updated, *parts[len(updated) :]]

            groups, rest = divmod(length, copies)
            return taps(rest, groups, *builder.loop(groups, partial(taps, copies), *so_far))

        zeros = [splat(0, FLOAT32, self.panels.lanes)] * (size * (copies - 1))
        parts = list(builder.loop(len(operand.runs), one_run, *sums, *zeros))
        while len(parts) > size:
            merged = map(builder.fadd, parts[:size], parts[size : 2 * size])
            parts = [*parts[2 * size :], *merged]
        return parts

    def _prefetch(self, weights: Value, tap: Index) -> None:
        """Worth its load slots only where a row waits for weights that the nearer caches cannot hold."""
        if self.frame.streams_weights and self.panels.rows == 1:
            builder = self.frame.builder
            for line in range(0, self._row_bytes, CACHE_LINE):
                builder.prefetch(builder.offset(builder.offset(weights, tap, self._row_bytes), PREFETCH_BYTES + line))

    def _gathered(self, total: Value) -> Value:
        """Adds up the lanes that each column was spread over."""
        builder, lanes, spread = self.frame.builder, self.panels.lanes, self.panels.spread
        if spread == 1:
            return total
        for bit in range(spread.bit_length() - 1):
            total = builder.fadd(total, builder.lanes(total, [lane ^ (1 << bit) for lane in range(lanes)]))
        return builder.lanes(total, [lane * spread % lanes for lane in range(lanes)])

    def _finish(self, panel: Index, targets: Sums, sums: Sums) -> None:
        builder, panels = self.frame.builder, self.panels
        column = builder.plus(panels.first, builder.times(panel, panels.columns))
        tables: dict[Expr, list[Value]] = {}

        def load(product: Value, vector: int, leaf: Expr) -> Value:
            if not isinstance(leaf, Constant):
                return product
            if leaf not in tables:
                tables[leaf] = self._vectors(self._stored(panels.cut(leaf.value[None]), panel), leaf.dtype)
            return tables[leaf][vector]

        for n, product in enumerate(sums):
            row, vector = divmod(n, panels.vectors)
            value = evaluate(builder, self.kernel.epilogue, panels.lanes, partial(load, product, vector))
            place = builder.offset(targets[row], builder.plus(column, vector * panels.lanes), 4)
            builder.write(value, place, FLOAT32, min(panels.lanes, panels.columns - vector * panels.lanes))
