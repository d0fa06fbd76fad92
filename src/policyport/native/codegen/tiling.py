"""Decides how a dense kernel is cut into register tiles, and stores its weights in the order they are read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from policyport.native.codegen.builder import register_width
from policyport.native.codegen.runs import run_length, stride_of
from policyport.native.expressions import Array, View
from policyport.native.program import Dense, Term
from policyport.native.target import VectorUnit

# Two multiply-add units with a latency of four cycles need this many independent sums.
BUSY_SUMS = 8
# Each row of a tile needs a general register for its address.
MAX_TILE_ROWS = 10
# In a smaller layer, finding the zeros costs more than it saves.
MIN_SPARSE_WEIGHTS, MIN_SPARSE_VECTORS, MIN_SPARSE_RUN = 8192, 3, 16
MAX_SPARSE_TAPS = 1 << 16  # They are listed in 16 bits.
# With fewer taps, adding up the lanes of a narrow layer costs more than filling them saves.
MIN_NARROW_TAPS = 32


@dataclass(frozen=True)
class Operand:
    """A term with its taps in memory order: runs of `length` taps, `stride` apart."""

    source: View
    weights: Array
    elements: Array  # where each tap lies, from the first
    length: int
    stride: int
    sparse: bool

    @property
    def runs(self) -> Array:
        return self.elements[:: self.length]


@dataclass(frozen=True)
class Panels:
    """`count` panels of `columns` columns each, from column `first`. A tile is `rows` x `vectors` sums.

    A panel too narrow to fill a vector gives each column `spread` lanes, one for each of as many taps.
    """

    first: int
    count: int
    columns: int
    rows: int
    lanes: int
    spread: int = 1

    @property
    def vectors(self) -> int:
        return math.ceil(self.columns / self.lanes)

    def cut(self, matrix: Array) -> Array:
        """matrix[k, column] as [panel, k, lane], with zeros in the lanes that have no column."""
        mine = matrix[:, self.first : self.first + self.count * self.columns]
        packed = np.zeros((self.count, len(matrix), self.vectors * self.lanes), matrix.dtype)
        packed[..., : self.columns] = mine.reshape(len(matrix), self.count, -1).swapaxes(0, 1)
        return packed

    def pack(self, weights: Array) -> Array:
        """As `cut`, with each `spread` taps in one row."""
        used = self.cut(weights)[..., : self.vectors * self.lanes // self.spread]
        return used.reshape(self.count, -1, self.spread, used.shape[-1]).swapaxes(2, 3)


def plan(kernel: Dense, unit: VectorUnit, single: bool) -> tuple[list[Operand], list[Panels]]:
    """`single` says that the kernel gets one row of the batch at a time."""
    positions, columns = kernel.target.index.shape
    alone = single and positions == 1
    vectors = math.ceil(columns / unit.lanes)
    # Neighbouring positions of an image share many zeros. The rows of a batch share too few.
    may_skip = vectors >= MIN_SPARSE_VECTORS and (single or positions > 1)
    operands = [_operand(term, may_skip) for term in kernel.terms]
    # Panels of nearly equal width, so that the last is not left with too few sums.
    vectors = math.ceil(vectors / math.ceil(vectors / (unit.row_vectors if alone else unit.tile_vectors)))
    rows = 1 if alone else _tile_rows(unit, vectors, positions, single)
    whole, rest = divmod(columns, vectors * unit.lanes)
    groups = (0, whole, vectors * unit.lanes), (columns - rest, 1, rest)
    return operands, [
        Panels(first, count, size, rows, unit.lanes, _spread(operands, size, unit.lanes))
        for first, count, size in groups
        if count and size
    ]


def _operand(term: Term, may_skip: bool) -> Operand:
    order = np.argsort(term.source.index[0], kind="stable")
    source = View(term.source.buffer, term.source.index[:, order])
    elements = source.index[0] - source.index[0, 0]
    length = run_length([elements], elements.size)
    stride = stride_of(elements, length)
    listable = stride == 1 and length >= MIN_SPARSE_RUN and elements.size <= MAX_SPARSE_TAPS
    sparse = term.sparse and listable and may_skip and term.weights.size >= MIN_SPARSE_WEIGHTS
    return Operand(source, term.weights[order], elements, length, stride, sparse)


def _tile_rows(unit: VectorUnit, vectors: int, positions: int, single: bool) -> int:
    """For a convolution, the rows that fit the registers and waste least: at the end, or by leaving units idle."""
    if positions == 1:
        return unit.tile_rows
    fitting = range(min(unit.sums // vectors, MAX_TILE_ROWS), 0, -1)
    if not single:
        return fitting[0]
    return min(fitting, key=lambda rows: math.ceil(positions / rows) * (max(rows * vectors, BUSY_SUMS + 2) + 1))


def _spread(operands: list[Operand], columns: int, lanes: int) -> int:
    if any(x.sparse or x.stride != 1 for x in operands) or sum(len(x.weights) for x in operands) < MIN_NARROW_TAPS:
        return 1
    return math.gcd(max(lanes // register_width(columns), 1), *(x.length for x in operands))
