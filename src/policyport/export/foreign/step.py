"""The step around a file's own graph, written once for both formats. Values are flat rows, [B, size]."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from policyport.contract.ports import Array
from policyport.importers.foreign.program import Shape
from policyport.importers.foreign.wiring import Wiring
from policyport.importers.frames import FrameStack


class Operations[T](Protocol):
    """Each leaves no trace in the file when it has nothing to do."""

    def convert(self, x: T, dtype: str, shape: Shape) -> T:
        """Cast, and give each row this shape."""

    def columns(self, x: T, start: int, stop: int) -> T: ...

    def join(self, parts: Sequence[T]) -> T: ...

    def add(self, x: T, constant: Array) -> T: ...

    def clip(self, x: T, low: Array, high: Array) -> T: ...

    def argmax(self, x: T) -> T: ...

    def select(self, flag: T, if_set: T, otherwise: T) -> T:
        """`flag` is [B, 1], zero or one."""


def build_step[T](
    ops: Operations[T], wiring: Wiring, ports: dict[str, T], file: Callable[[dict[str, T]], dict[str, T]]
) -> dict[str, T]:
    """The output ports and `scores`. `file` maps the file's inputs to its outputs, by their own names."""
    spec = wiring.spec()
    slots = [ops.columns(ports["state"], slot.start, slot.start + slot.size) for slot in spec.state]
    fed, frames = {}, list[T]()
    for port, _ in spec.observations():
        value, rows = wiring.observations[port.name], ports[port.name]
        if wiring.stack is not None:
            # The state is float32, so the newest frame is rounded like the others.
            frame = ops.convert(rows, "float32", (port.size,))
            rows, frames = _stacked(ops, wiring.stack, port.size, frame, *slots[len(wiring.memory) :])
        fed[value.name] = ops.convert(rows, value.dtype, (value.size,))
    for memory, slot in zip(wiring.memory, slots, strict=False):
        restored = ops.add(slot, memory.initial.astype(np.float32).ravel())
        fed[memory.input.name] = ops.convert(restored, memory.input.dtype, (memory.input.size,))

    made = file(fed)
    results = {value.name: made[value.name] for value in wiring.extras}
    results["action"] = _ready(ops, wiring, made[wiring.action.name])
    if wiring.scores is not None:
        results["scores"] = made[wiring.scores.name]
    if slots:
        kept = [
            ops.add(ops.convert(made[x.output], "float32", (x.input.size,)), -x.initial.astype(np.float32).ravel())
            for x in wiring.memory
        ]
        results["next_state"] = ops.join([*kept, *frames])
    declared = [*spec.outputs, *filter(None, [spec.scores])]
    return {port.name: ops.convert(results[port.name], port.dtype, port.shape) for port in declared}


def _stacked[T](
    ops: Operations[T], stack: FrameStack, width: int, frame: T, past: T, started: T | None = None
) -> tuple[T, list[T]]:
    """The stack in the file's order, and what the state keeps of it."""
    if started is not None:
        past = ops.select(started, past, ops.join([frame] * (stack.count - 1)))
    stacked = ops.join([past, frame])
    kept = [ops.columns(stacked, width, stack.count * width)]
    if started is not None:
        kept.append(ops.clip(started, np.ones(1, np.float32), np.ones(1, np.float32)))
    if stack.newest_first:
        older = [ops.columns(past, index * width, (index + 1) * width) for index in reversed(range(stack.count - 1))]
        stacked = ops.join([frame, *older])
    return stacked, kept


def _ready[T](ops: Operations[T], wiring: Wiring, output: T) -> T:
    if wiring.argmax is not None:
        return ops.add(ops.argmax(output), np.array(wiring.argmax.start, np.int64))
    if wiring.clip is not None:
        return ops.clip(ops.convert(output, "float32", (wiring.action.size,)), *wiring.clip)
    return output
