"""A value of the ONNX graph, as seen from one row of the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import Array, Buffer, Constant, DType, Expr, View

# The batch size that the graph is traced with. It is a prime larger than any real axis, so shape
# arithmetic folds like any other constant and the batch axis is the one that it divides.
BATCH = 16_777_259
MAX_ROW_ELEMENTS = 1 << 24

Shape = tuple[int, ...]


def mixes_rows() -> UnsupportedGraph:
    return UnsupportedGraph("it works across the batch axis, and rows must be independent")


def batch_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if size and size % BATCH == 0]
    if len(axes) > 1:
        raise mixes_rows()
    return axes[0] if axes else None


def row_shape(shape: Shape) -> Shape:
    """The part of `shape` that belongs to one row: [B, 4] gives [1, 4], [3B, 4] gives [3, 4]."""
    batch = batch_axis(shape)
    row = tuple(size // BATCH if axis == batch else size for axis, size in enumerate(shape))
    if np.prod(row, dtype=float) > MAX_ROW_ELEMENTS:
        raise UnsupportedGraph(f"a value has more than {MAX_ROW_ELEMENTS} elements a row, or is a part of the batch")
    return row


@dataclass(frozen=True, eq=False)
class Tensor:
    """`cells` has the row's shape. It holds positions in `buffer`, or without one, constants."""

    shape: Shape
    cells: Array
    buffer: Buffer | None = None

    @staticmethod
    def constant(value: Array) -> Tensor:
        return Tensor(value.shape, value)

    @property
    def dtype(self) -> DType:
        return self.cells.dtype if self.buffer is None else self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer is None and self.cells.shape == self.shape

    @property
    def value(self) -> Array:
        if not self.is_constant:
            raise UnsupportedGraph("an input that must be constant is computed at run time")
        return self.cells

    @property
    def expr(self) -> Expr:
        return Constant(self.cells) if self.buffer is None else View(self.buffer, self.cells)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front, once it is known not to be the batch axis."""
        axis = range(self.rank)[axis]
        if axis == batch_axis(self.shape):
            raise mixes_rows()
        return axis

    def moved(self, move: Callable[[Array], Array]) -> Tensor:
        """Applies a NumPy function that makes a view and leaves the batch axis whole."""
        full = move(np.broadcast_to(np.False_, self.shape))
        return Tensor(full.shape, np.asarray(move(self.cells)), self.buffer)

    def transposed(self, order: Sequence[int]) -> Tensor:
        return self.moved(lambda cells: cells.transpose(order))

    def with_last(self, axes: Sequence[int]) -> Tensor:
        """Moves `axes` to the end."""
        return self.moved(lambda cells: np.moveaxis(cells, axes, range(-len(axes), 0)))

    def with_axis(self, axis: int) -> Tensor:
        return self.moved(lambda cells: np.expand_dims(cells, axis))

    def sliced(self, axis: int, part: slice | int) -> Tensor:
        key = (*[slice(None)] * self.axis(axis), part, ...)
        return self.moved(lambda cells: cells[key])

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        shape = np.broadcast_to(np.False_, self.shape).reshape(shape).shape
        before, after = batch_axis(self.shape), batch_axis(shape)
        if before is not None and np.prod(self.shape[:before]) != np.prod(shape[:after]):
            raise mixes_rows()
        return Tensor(shape, self.cells.reshape(row_shape(shape)), self.buffer)

    def broadcast(self, shape: Shape) -> Tensor:
        return Tensor(shape, np.broadcast_to(self.cells, row_shape(shape)), self.buffer)


def integers(operand: Tensor | Sequence[int]) -> list[int]:
    """A list that older opsets give as an attribute and newer ones as a constant input."""
    values = operand.value.ravel() if isinstance(operand, Tensor) else operand
    return [int(value) for value in values]
