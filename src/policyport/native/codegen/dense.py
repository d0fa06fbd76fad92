"""Dense layers and convolutions: a tile of sums stays in registers while packed weights stream by.

The columns are cut into panels. A panel's weights are stored in the order they are read, and
its tile is `rows` x `vectors` registers, where a row is a batch row or a position of a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from policyport.native.codegen.builder import I64, Index, Value, splat
from policyport.native.codegen.memory import Frame
from policyport.native.codegen.primitives import evaluate
from policyport.native.codegen.runs import run_length, stride_of
from policyport.native.codegen.sparse import NonZeros, list_non_zeros
from policyport.native.expressions import FLOAT32, Array, Constant, Expr, View
from policyport.native.program import Dense, Term

# Two multiply-add units with a latency of four cycles need this many independent sums.
BUSY_SUMS = 8
# With fewer weights, finding the zeros costs more than it saves.
MIN_SPARSE_WEIGHTS = 8192

Sums = Sequence[Value]


@dataclass(frozen=True)
class _Operand:
    """A term with its taps in memory order, as `runs` of `length` taps that are `stride` apart."""

    source: View
    weights: Array
    runs: Array
    length: int
    stride: int
    non_zeros: NonZeros | None


def emit_dense(frame: Frame, kernel: Dense) -> None:
    positions, columns = kernel.target.index.shape
    unit = frame.unit
    alone = frame.is_single and positions == 1
    vectors = math.ceil(columns / unit.lanes)
    # Panels of nearly equal width, so that the last is not left with too few sums.
    widest = unit.row_vectors if alone else unit.tile_vectors
    width = math.ceil(vectors / math.ceil(vectors / widest)) * unit.lanes
    rows = 1 if alone else _tile_rows(frame, positions)
    operands = [_prepare(frame, term, alone) for term in kernel.terms]
    whole, rest = divmod(columns, width)
    for first, count, size in ((0, whole, width), (whole * width, 1, rest)):
        if count and size:
            _Panels(frame, kernel, operands, rows, first, count, size).emit()


def _tile_rows(frame: Frame, positions: int) -> int:
    most = frame.unit.tile_rows
    return math.ceil(positions / math.ceil(positions / most)) if frame.is_single else most


def _prepare(frame: Frame, term: Term, alone: bool) -> _Operand:
    order = np.argsort(term.source.index[0], kind="stable")
    source = View(term.source.buffer, term.source.index[:, order])
    taps = source.index[0] - source.index[0, 0]
    length = run_length([taps], taps.size)
    stride = stride_of(taps, length)
    non_zeros = None
    wide = term.weights.size >= MIN_SPARSE_WEIGHTS and term.weights.shape[1] > 2 * frame.unit.lanes
    if alone and term.sparse and wide and (length, stride) == (taps.size, 1):
        first = frame.address(source.buffer, 0, int(source.index[0, 0]))
        non_zeros = list_non_zeros(frame, first, length)
    return _Operand(source, term.weights[order], taps[::length], length, stride, non_zeros)


@dataclass(frozen=True)
class _Panels:
    """`count` panels of `columns` columns each, starting at column `first`."""

    frame: Frame
    kernel: Dense
    operands: list[_Operand]
    rows: int
    first: int
    count: int
    columns: int

    @property
    def lanes(self) -> int:
        return self.frame.unit.lanes

    @property
    def vectors(self) -> int:
        return math.ceil(self.columns / self.lanes)

    def emit(self) -> None:
        frame, builder = self.frame, self.frame.builder
        positions = len(self.kernel.target.index)
        items = builder.times(frame.rows, positions)
        tiles, _ = builder.divide(builder.plus(items, self.rows - 1), self.rows)

        def one_tile(panel: Index, tile: Index) -> None:
            # A tile that hangs over the end repeats the last row, and so stays in bounds.
            start, last = builder.times(tile, self.rows), builder.plus(items, -1)
            chosen = [builder.least(builder.plus(start, n), last) for n in range(self.rows)]
            self._tile(panel, [builder.divide(item, positions) for item in chosen])

        def one_panel(panel: Index) -> None:
            if frame.backwards and self.count > 1:
                mirrored = builder.sub(I64(self.count - 1), panel)
                panel = builder.select(frame.backwards, mirrored, panel)
            builder.loop(tiles, partial(one_tile, panel))

        builder.loop(self.count, one_panel)

    def _packed(self, matrix: Array, panel: Index) -> Value:
        """The address of this panel's part of matrix[k, column], its rows padded to whole vectors."""
        mine = matrix[:, self.first : self.first + self.count * self.columns]
        packed = np.zeros((self.count, len(matrix), self.vectors * self.lanes), matrix.dtype)
        packed[..., : self.columns] = mine.reshape(len(matrix), self.count, -1).swapaxes(0, 1)
        return self.frame.builder.offset(self.frame.constant(packed), panel, packed[0].nbytes)

    def _vectors(self, start: Value, dtype: np.dtype = FLOAT32) -> list[Value]:
        builder, size = self.frame.builder, self.lanes * dtype.itemsize
        places = (builder.offset(start, n, size) for n in range(self.vectors))
        return [builder.read(place, dtype, self.lanes) for place in places]

    def _row_starts(self, view: View, items: list[tuple[Index, Index]]) -> list[Value]:
        frame = self.frame
        return [frame.address(view.buffer, row, frame.look_up(view.index[:, 0], position)) for row, position in items]

    def _tile(self, panel: Index, items: list[tuple[Index, Index]]) -> None:
        sums: Sums = self._vectors(self._packed(self.kernel.bias[None], panel)) * self.rows
        for operand in self.operands:
            weights, sources = self._packed(operand.weights, panel), self._row_starts(operand.source, items)
            add = self._add_sparse if operand.non_zeros else self._add_dense
            sums = add(operand, weights, sources, sums)
        self._finish(panel, self._row_starts(self.kernel.target, items), sums)

    def _multiply_add(self, weights: Value, sources: Sums, tap: Index, stride: int, sums: Sums) -> Sums:
        builder = self.frame.builder
        row = self._vectors(builder.offset(weights, tap, 4 * self.vectors * self.lanes))
        updated = []
        for source in sources:
            x = builder.read(builder.offset(source, tap, 4 * stride), FLOAT32, self.lanes, stride=0)
            for weight in row:
                updated.append(builder.intrinsic("fmuladd", x, weight, sums[len(updated)]))
        return updated

    def _add_sparse(self, operand: _Operand, weights: Value, sources: Sums, sums: Sums) -> Sums:
        found = operand.non_zeros
        assert found

        def one_tap(n: Index, *so_far: Value) -> Sums:
            return self._multiply_add(weights, sources, found.position(n), 1, so_far)

        return self.frame.builder.loop(found.count, one_tap, *sums)

    def _add_dense(self, operand: _Operand, weights: Value, sources: Sums, sums: Sums) -> Sums:
        """A small tile takes several taps at a time, each into its own copy of the sums."""
        builder, size = self.frame.builder, len(sums)
        copies = max(min(math.ceil(BUSY_SUMS / size), operand.length // 4), 1)

        def one_run(run: Index, *so_far: Value) -> Sums:
            run_weights = builder.offset(weights, run, 4 * operand.length * self.vectors * self.lanes)
            shift = self.frame.look_up(operand.runs, run)
            starts = [builder.offset(source, shift, 4) for source in sources]

            def taps(count: int, group: Index, *parts: Value) -> Sums:
                updated: list[Value] = []
                for n in range(count):
                    tap = builder.plus(builder.times(group, copies), n)
                    copy = parts[n * size : (n + 1) * size]
                    updated += self._multiply_add(run_weights, starts, tap, operand.stride, copy)
                return [*updated, *parts[len(updated) :]]

            groups, rest = divmod(operand.length, copies)
            return taps(rest, groups, *builder.loop(groups, partial(taps, copies), *so_far))

        zeros = [splat(0, FLOAT32, self.lanes)] * (size * (copies - 1))
        parts = list(builder.loop(len(operand.runs), one_run, *sums, *zeros))
        while len(parts) > size:
            merged = map(builder.fadd, parts[:size], parts[size : 2 * size])
            parts = [*parts[2 * size :], *merged]
        return parts

    def _finish(self, panel: Index, targets: Sums, sums: Sums) -> None:
        builder = self.frame.builder
        column = builder.plus(self.first, builder.times(panel, self.columns))
        tables: dict[Expr, list[Value]] = {}

        def load(product: Value, vector: int, leaf: Expr) -> Value:
            if not isinstance(leaf, Constant):
                return product
            if leaf not in tables:
                tables[leaf] = self._vectors(self._packed(leaf.value[None], panel), leaf.dtype)
            return tables[leaf][vector]

        for n, product in enumerate(sums):
            row, vector = divmod(n, self.vectors)
            value = evaluate(builder, self.kernel.epilogue, self.lanes, partial(load, product, vector))
            place = builder.offset(targets[row], builder.plus(column, vector * self.lanes), 4)
            builder.write(value, place, FLOAT32, min(self.lanes, self.columns - vector * self.lanes))
