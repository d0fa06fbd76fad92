"""Finds the action and its scores in one call of a user's module, by their shapes and values."""

import math
from typing import Any

import torch
from torch import Tensor

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.live.network import Call, Reading

# The values that a discrete choice may have been made from, the earliest in the computation first.
_CHOICE_SOURCES = ("logits", "softmax", "drawn", "argmax")


def read_call(call: Call, rows: int, space: spaces.Leaf, label: str, action_first: bool) -> Reading:
    """`action_first` is for methods that by convention return the action and then other values."""
    candidates = call.outputs[:1] if action_first else call.outputs
    readings = [_reading(call, index, rows, space) for index in range(len(candidates))]
    found = [reading for reading in readings if reading is not None]
    if len(found) == 1:
        return found[0]
    returned = ", ".join(map(_describe, call.outputs))
    problem = "More than one" if found else "None"
    raise InputError(
        f"For a batch of {rows}, {label} returns {returned}. {problem} of these could be the action, or its scores, "
        f"in {spaces.describe_space(space)}. Check action_space, or wrap the module so that it returns only that."
    )


def _describe(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"{str(output.dtype).removeprefix('torch.')}{list(output.shape)}"
    return f"a {type(output).__name__}"


def _reading(call: Call, index: int, rows: int, space: spaces.Leaf) -> Reading | None:
    output = call.outputs[index]
    if not isinstance(output, Tensor) or output.shape[:1] != (rows,):
        return None
    output = output.reshape(rows, -1)
    if isinstance(space, spaces.Box):
        means = call.seen["mean"]
        is_mean = len(means) == 1 and means[0].numel() == output.numel() and means[0].view_as(output).equal(output)
        return (
            Reading(index, "output", is_mean) if output.is_floating_point() and output.size(1) == space.size else None
        )
    if isinstance(space, spaces.MultiBinary):
        return _bits(call, index, output) if output.size(1) == math.prod(space.shape) else None
    choices, start = spaces.categories(space)
    if output.is_floating_point():
        return Reading(index) if output.size(1) == sum(choices) else None
    if output.size(1) != len(choices):
        return None
    picked = output - torch.tensor(start)
    if ((picked < 0) | (picked >= torch.tensor(choices))).any():
        return None
    source = next((name for name in _CHOICE_SOURCES if _decides(call, name, picked, choices)), None)
    return Reading(index, source or "index", samples=source is not None and bool(call.seen["drawn"]))


def _decides(call: Call, source: str, picked: Tensor, choices: tuple[int, ...]) -> bool:
    """Whether these values give the same choices, and the same probabilities if the module drew its choices."""
    blocks, drawn = call.seen[source], call.seen["drawn"]
    shapes = [(len(picked), count) for count in choices]
    if [block.shape for block in blocks] != shapes or (drawn and [block.shape for block in drawn] != shapes):
        return False
    pairs = zip(blocks, drawn, strict=False)
    same_odds = all(torch.allclose(ours.softmax(1), theirs.softmax(1), atol=1e-5) for ours, theirs in pairs)
    return same_odds and torch.stack([block.argmax(1) for block in blocks], 1).equal(picked)


def _bits(call: Call, index: int, output: Tensor) -> Reading:
    """Bits that were drawn, bits that the module set itself, or else one logit for each."""
    drawn = call.seen["bits"]
    if len(drawn) == 1 and drawn[0].shape == output.shape and (drawn[0] > 0).equal(output > 0):
        return Reading(index, "bits")
    return Reading(index, "index" if ((output == 0) | (output == 1)).all() else "output")
