"""Cuts a kernel's elements into equal runs along which every operand has a fixed stride."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from policyport.native.codegen.builder import Index, Value, register_width
from policyport.native.codegen.memory import Frame
from policyport.native.codegen.primitives import evaluate
from policyport.native.expressions import Array, Constant, Expr, View, parts, views


def run_length(indices: Iterable[Array], extent: int) -> int:
    """The longest length that divides `extent` and cuts each index into evenly spaced runs."""
    length = extent
    for index in indices:
        steps = np.diff(index.ravel())
        length = int(np.gcd.reduce(np.flatnonzero(steps != steps[:1]) + 1, initial=length))
    return length


def stride_of(index: Array, length: int) -> int:
    return int(index.flat[1] - index.flat[0]) if length > 1 else 1


class Runs:
    """Reads `value` and writes `target` in runs; a run never crosses a multiple of `extent`."""

    def __init__(self, frame: Frame, value: Expr, extent: int, target: View | None = None) -> None:
        self._frame, self._value, self._target = frame, value, target
        self._views = views(value) + ([target] if target else [])
        self.length = run_length((view.index for view in self._views), extent)

    def filled(self, lanes: int) -> int:
        """How many lanes one load fills. Strided elements are fetched one by one."""
        strided = any(stride_of(view.index, self.length) not in (0, 1) for view in self._views)
        return 1 if strided else min(self.length, lanes)

    def start(self, row: Index, run: Index) -> Cursor:
        frame = self._frame
        places: dict[Expr, tuple[Value, int]] = {}
        for view in self._views:
            first = frame.look_up(view.index.ravel()[:: self.length], run)
            places[view] = frame.address(view.buffer, row, first), stride_of(view.index, self.length)
        for part in parts(self._value):
            if isinstance(part, Constant) and part.value.ndim:
                places[part] = self._constant_run(part.value.reshape(-1, self.length), run), 1
        return Cursor(frame, self._value, self._target, places)

    def _constant_run(self, table: Array, run: Index) -> Value:
        if (table == table[0]).all():
            return self._frame.constant(table[0])
        return self._frame.builder.offset(self._frame.constant(table), run, table[0].nbytes)


class Cursor:
    """One run: where each operand starts, and its stride."""

    def __init__(self, frame: Frame, value: Expr, target: View | None, places: dict[Expr, tuple[Value, int]]) -> None:
        self._builder, self._value, self._target, self._places = frame.builder, value, target, places

    def read(self, position: Index, count: int) -> Value:
        def load(leaf: Expr) -> Value:
            pointer, stride = self._at(leaf, position)
            return self._builder.read(pointer, leaf.dtype, count, stride)

        return evaluate(self._builder, self._value, register_width(count), load)

    def write(self, value: Value, position: Index, count: int) -> None:
        assert self._target
        pointer, stride = self._at(self._target, position)
        self._builder.write(value, pointer, self._target.dtype, count, stride)

    def _at(self, leaf: Expr, position: Index) -> tuple[Value, int]:
        start, stride = self._places[leaf]
        return self._builder.offset(start, position, stride * leaf.dtype.itemsize), stride
