"""Runs a pure TorchScript function for one row on a batch: in one call if it allows that, or else row by row."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policyport.importers.foreign.program import Shape, Value
from policyport.importers.foreign.script_file import nodes_of
from policyport.importers.foreign.script_program import ScriptProgram

# These take one number from a tensor, and with it a decision for the whole batch that a trial may never meet.
_READS_A_NUMBER = {"aten::Bool", "aten::Float", "aten::allclose", "aten::equal", "aten::is_nonzero", "aten::item"}
_TRIED_BATCHES = (2, 3, 7)
_MAX_LAYOUTS = 64


class RowByRow(nn.Module):
    """Flat rows in, flat rows out."""

    def __init__(self, function: Any, inputs: Sequence[Value]) -> None:
        super().__init__()
        self.function = function
        # The batch axis in front keeps every list non-empty, so that TorchScript can tell its type.
        self.shapes = [[-1, *value.shape] for value in inputs]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        shaped = [x.reshape(self.shapes[index]) for index, x in enumerate(inputs)]
        rows = [self.function([x[row] for x in shaped]) for row in range(inputs[0].size(0))]
        return [torch.stack([made[index].reshape(-1) for made in rows]) for index in range(len(rows[0]))]


class AllAtOnce(nn.Module):
    """Flat rows in, flat rows out. Each of the function's values has the batch on an axis of its own."""

    def __init__(self, function: Any, inputs: Sequence[tuple[Shape, int]], outputs: Sequence[tuple[Shape, int]]):
        super().__init__()
        self.function, self.inputs, self.outputs = function, inputs, outputs

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        made = self.function([_unflattened(x, *layout) for x, layout in zip(inputs, self.inputs, strict=True)])
        return [_flattened(x, *layout) for x, layout in zip(made, self.outputs, strict=True)]


def _unflattened(x: Tensor, shape: Shape, axis: int) -> Tensor:
    if len(shape) == 2 and axis == 0:
        return x
    before, after = shape[:axis], shape[axis + 1 :]
    return (
        x.reshape(*before, -1, *after)
        if math.prod(before) == 1
        else x.reshape(-1, *before, *after).movedim(0, axis).contiguous()
    )


def _flattened(x: Tensor, shape: Shape, axis: int) -> Tensor:
    if len(shape) == 2 and shape[0] == 1 and axis == 0:
        return x
    return (x if math.prod(shape[:axis]) == 1 else x.movedim(axis, 0)).reshape(-1, math.prod(shape))


def batched(function: Any, program: ScriptProgram, outputs: Sequence[Value]) -> nn.Module:
    one_by_one = RowByRow(function, program.inputs)
    if not any(node.kind() in _READS_A_NUMBER for node in nodes_of(function.graph)):
        layouts = itertools.product(*([(x.shape, axis) for axis in _batch_axes(x.shape)] for x in program.inputs))
        for layout in itertools.islice(layouts, _MAX_LAYOUTS):
            if (together := _tried(function, layout, program.inputs, outputs, one_by_one)) is not None:
                return together
    return torch.jit.script(one_by_one)


def _batch_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape[:-1]) if size == 1]


def _tried(
    function: Any,
    layout: Sequence[tuple[Shape, int]],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    one_by_one: RowByRow,
) -> AllAtOnce | None:
    """The function with the batch on these axes, if that gives each row the answer that it gets alone."""
    random = np.random.default_rng(0)
    try:
        for batch in _TRIED_BATCHES:
            scales = np.geomspace(0.1, 100, batch)
            rows = [torch.tensor(np.array([x.example(random).ravel() * s for s in scales], x.dtype)) for x in inputs]
            made = function([_unflattened(x, *each) for x, each in zip(rows, layout, strict=True)])
            grown = [(y.shape, _grown_axis(y.shape, tuple(x.shape))) for x, y in zip(made, outputs, strict=True)]
            together = AllAtOnce(function, layout, grown)
            for x, y in zip(together(rows), one_by_one(rows), strict=True):
                scale = y.double().abs().amax(1, keepdim=True).clamp(min=1)
                if x.shape != y.shape or not ((x.double() - y.double()).abs() <= 1e-4 * scale).all():
                    return None
    except (RuntimeError, IndexError, torch.jit.Error):
        return None
    return together


def _grown_axis(alone: Shape, together: Shape) -> int:
    """The first axis, if the function squeezes a batch of one away."""
    if len(alone) != len(together):
        return 0
    return next((axis for axis, size in enumerate(alone) if size != together[axis]), 0)
