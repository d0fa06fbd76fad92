"""Where things lie: constants in one read-only block, and scratch buffers in one arena."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from policyport.contract.alignment import CACHE_LINE
from policyport.native.codegen.builder import I32, I64, Builder, Index, Value
from policyport.native.expressions import Array, Buffer
from policyport.native.program import Program
from policyport.native.target import VectorUnit


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class ConstantPool:
    """Weights and tables, each starting on a cache line and stored once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def add(self, array: Array) -> int:
        data = array.tobytes()
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = len(self.data)
            self.data += data
            self.data += bytes(-len(data) % CACHE_LINE)
        return self._offsets[digest]


def row_bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def scratch_stride(buffer: Buffer) -> int:
    """Whole cache lines, and not a multiple of 1 KiB, which would put all rows in a few sets."""
    stride = round_up(row_bytes(buffer), CACHE_LINE)
    return stride + CACHE_LINE * (stride % 1024 == 0)


def plan_arena(program: Program, rows: int) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer's offset, and the total. Buffers share memory if their lives are apart."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, kernel in enumerate(program.kernels):
        for view in (kernel.target, *kernel.reads()):
            if view.buffer not in program.ports:
                lives[view.buffer] = (lives.get(view.buffer, (time,))[0], time)
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer, (born, _) in lives.items():
        start, size = 0, rows * scratch_stride(buffer)
        for low, high in sorted(span for other, span in spans.items() if lives[other][1] >= born):
            if start + size <= low:
                break
            start = max(start, high)
        spans[buffer] = (start, start + size)
    total = max((end for _, end in spans.values()), default=0)
    return {buffer: start for buffer, (start, _) in spans.items()}, total


@dataclass
class Frame:
    """What a kernel needs of the function that it is written into."""

    builder: Builder
    unit: VectorUnit
    rows: Index  # the Python int 1 in the function for a single row
    capacity: int  # the most that `rows` can be
    pool: ConstantPool
    constants: Value
    arena: Value
    arena_bytes: int
    places: dict[Buffer, tuple[Value, int]]  # the first row's address, and the bytes between rows
    streams_weights: bool  # whether they are far too many for the L2 cache
    backwards: Value  # whether this call reads the weights from their far end

    @property
    def is_single(self) -> bool:
        return self.capacity == 1

    def address(self, buffer: Buffer, row: Index, element: Index) -> Value:
        first, stride = self.places[buffer]
        start = self.builder.offset(first, row, stride)
        return self.builder.offset(start, element, buffer.dtype.itemsize)

    def constant(self, array: Array) -> Value:
        return self.builder.offset(self.constants, self.pool.add(array))

    def workspace(self, size: int) -> Value:
        """Arena memory that belongs to the calling kernel alone."""
        start, self.arena_bytes = self.arena_bytes, self.arena_bytes + round_up(size, CACHE_LINE)
        return self.builder.offset(self.arena, start)

    def look_up(self, table: Array, position: Index) -> Index:
        """table[position]; computed instead of read where the table rises evenly."""
        builder, steps = self.builder, np.diff(table)
        if isinstance(position, int):
            return int(table[position])
        if (steps == steps[:1]).all():
            return builder.plus(int(table[0]), builder.times(position, int(steps[:1].sum())))
        entry = builder.offset(self.constant(table.astype(np.int32)), position, 4)
        return builder.sext(builder.load(entry, typ=I32), I64)
