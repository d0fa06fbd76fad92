"""Element-wise kernels and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from policyport.native.codegen.builder import (
    I64,
    Index,
    Value,
    as_value,
    register_width,
    splat,
    width_of,
)
from policyport.native.codegen.memory import Frame
from policyport.native.codegen.primitives import operate
from policyport.native.codegen.runs import Runs
from policyport.native.expressions import BOOL, DType, rearrange
from policyport.native.program import Map, Reduce


def by_vectors(frame: Frame, length: int, body: Callable[[Index, int], None]) -> None:
    """Calls body(position, count) for whole vectors, and then for what is left."""
    builder, lanes = frame.builder, frame.unit.lanes
    builder.loop(length // lanes, lambda vector: body(builder.times(vector, lanes), lanes))
    if length % lanes:
        body(length - length % lanes, length % lanes)


def emit_map(frame: Frame, kernel: Map, row: Index) -> None:
    size = kernel.target.index.size
    runs = Runs(frame, kernel.value, size, kernel.target)

    def one_run(run: Index) -> None:
        cursor = runs.start(row, run)
        by_vectors(frame, runs.length, lambda at, n: cursor.write(cursor.read(at, n), at, n))

    frame.builder.loop(size // runs.length, one_run)


def emit_reduce(frame: Frame, kernel: Reduce, row: Index) -> None:
    """Vectors run along the reduced axis, or across the results where more lanes fill that way."""
    results, lanes = kernel.target.index.size, frame.unit.lanes
    along = Runs(frame, kernel.value, kernel.count)
    across = Runs(frame, rearrange(kernel.value, np.transpose), results)
    if kernel.op.startswith("arg"):
        fold = _find_extreme
    elif across.filled(lanes) > along.filled(lanes):
        _reduce_across(frame, kernel, row, across)
        return
    else:
        fold = _reduce_along

    def one_result(result: Index) -> None:
        place = frame.address(kernel.target.buffer, row, frame.look_up(kernel.target.index, result))
        frame.builder.write(fold(frame, kernel, row, along, result), place, kernel.target.dtype)

    frame.builder.loop(results, one_result)


def _neutral(op: str, dtype: DType) -> float:
    if op in ("add", "mul"):
        return int(op == "mul")
    if dtype == BOOL:
        return op.endswith("min")
    if dtype.kind == "f":
        return np.inf if op.endswith("min") else -np.inf
    return np.iinfo(dtype).max if op.endswith("min") else np.iinfo(dtype).min


def _reduce_along(frame: Frame, kernel: Reduce, row: Index, runs: Runs, result: Index) -> Value:
    builder, dtype = frame.builder, kernel.value.dtype
    combine = partial(operate, builder, kernel.op, dtype)
    width = min(frame.unit.lanes, register_width(runs.length))
    neutral = splat(_neutral(kernel.op, dtype), dtype, width)
    run_count, (whole, rest) = kernel.count // runs.length, divmod(runs.length, width)

    def one_run(run: Index, total: Value) -> Sequence[Value]:
        cursor = runs.start(row, builder.plus(builder.times(result, run_count), run))
        [total] = builder.loop(
            whole, lambda n, so_far: [combine(so_far, cursor.read(builder.times(n, width), width))], total
        )
        if rest:
            tail = builder.resized(cursor.read(whole * width, rest), width)
            total = combine(total, builder.blend(tail, neutral, rest))
        return [total]

    [total] = builder.loop(run_count, one_run, neutral)
    while (width := width_of(total)) > 1:
        halves = range(width // 2), range(width // 2, width)
        total = combine(*(builder.lanes(total, half) for half in halves))
    return total


def _reduce_across(frame: Frame, kernel: Reduce, row: Index, runs: Runs) -> None:
    builder, dtype = frame.builder, kernel.value.dtype
    run_count = kernel.target.index.size // runs.length

    def one_vector(run: Index, position: Index, count: int) -> None:
        def one_step(step: Index, total: Value) -> Sequence[Value]:
            cursor = runs.start(row, builder.plus(builder.times(step, run_count), run))
            return [operate(builder, kernel.op, dtype, total, cursor.read(position, count))]

        neutral = splat(_neutral(kernel.op, dtype), dtype, register_width(count))
        [total] = builder.loop(kernel.count, one_step, neutral)
        first = frame.look_up(kernel.target.index[:: runs.length], run)
        place = frame.address(kernel.target.buffer, row, builder.plus(first, position))
        builder.write(total, place, dtype, count)

    builder.loop(run_count, lambda run: by_vectors(frame, runs.length, partial(one_vector, run)))


def _find_extreme(frame: Frame, kernel: Reduce, row: Index, runs: Runs, result: Index) -> Value:
    """The position of the first extreme; as in torch, the first NaN beats every number."""
    builder, dtype = frame.builder, kernel.value.dtype
    run_count = kernel.count // runs.length

    def one_run(run: Index, *leader: Value) -> Sequence[Value]:
        cursor = runs.start(row, builder.plus(builder.times(result, run_count), run))

        def one_element(position: Index, best: Value, place: Value) -> Sequence[Value]:
            value = cursor.read(position, 1)
            stays = builder.or_(
                operate(builder, "<=" if kernel.op == "argmax" else ">=", dtype, value, best),
                operate(builder, "!=", dtype, best, best),
            )
            here = as_value(builder.plus(builder.times(run, runs.length), position))
            return [builder.select(stays, best, value), builder.select(stays, place, here)]

        return builder.loop(runs.length, one_element, *leader)

    return builder.loop(run_count, one_run, splat(_neutral(kernel.op, dtype), dtype), I64(0))[1]
