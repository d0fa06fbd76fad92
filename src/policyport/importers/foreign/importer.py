"""Imports a TorchScript or ONNX file: which of its values meet which ports, and in what spaces."""

import math
import re
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.ports import SPEC_KEY, observation_leaves
from policyport.contract.record import Record
from policyport.importers.checkpoint import Checkpoint
from policyport.importers.foreign.opening import open_program
from policyport.importers.foreign.policy import ForeignPolicy
from policyport.importers.foreign.program import Program, Value
from policyport.importers.foreign.roles import find_action, find_memory
from policyport.importers.foreign.wiring import Wiring
from policyport.importers.frames import FrameStack
from policyport.importers.options import ImportOptions
from policyport.importers.readers.limits import listing
from policyport.importers.settings import own_options

_PORT_NAMES = ("obs", "state", "action", "next_state", "scores")


class FileOptions(Record):
    # The outputs of old exporters are named by numbers.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    input_shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]] | None = None
    action_output: str | None = None
    # The output that feeds each recurrent input.
    memory: dict[str, str] | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    return True


def load(checkpoint: Checkpoint, options: ImportOptions) -> ForeignPolicy:
    own = own_options(FileOptions, options)
    stack = FrameStack.from_options(options)
    observation_space, action_space = options.given_spaces()
    leaves = {} if observation_space is None else observation_leaves(observation_space)
    shapes = [
        shape for leaf in leaves.values() for shape in (stack.stacked_shapes(leaf.shape) if stack else [leaf.shape])
    ]
    program = open_program(checkpoint.path, shapes, own.input_shapes, [port.removeprefix("obs.") for port in leaves])
    if SPEC_KEY in program.metadata:
        raise InputError(
            f"{checkpoint.path} was written by policyport, and already has its ports. Run, check or time it as it is, "
            "or export its source again."
        )
    if halves := [value for value in program.inputs if value.dtype == "float16"]:
        raise InputError(
            f"{checkpoint.path} computes in float16 ({listing(halves)}), which each runtime rounds in its own way, so "
            "no copy of it can be checked. Export the policy again in float32."
        )
    program.reduce_to_one_row()

    memory, settings = find_memory(program, own.memory)
    observed = [value for value in program.inputs if value not in [each.input for each in memory]]
    observation_space, observations = _observations(program, observed, observation_space, stack)
    outputs = [value for value in program.outputs if value.name not in [each.output for each in memory]]
    action, chosen = find_action(program, outputs, own.action_output)
    scores = action if action.is_float else program.before_argmax(action.name)
    action_space, scores = _actions(program, action, scores, action_space)
    spare = tuple(value for value in outputs if value != action and value.name not in _PORT_NAMES)
    wiring = Wiring(observation_space, action_space, observations, memory, action, scores, spare, stack)
    # Code may hold a single NaN on purpose. An argmax or a ReLU can hide the others from any run.
    if any(x.dtype.kind == "f" and x.size > 1 and np.isnan(x).any() for x in program.weights(wiring.used_outputs)):
        raise InputError(f"{checkpoint.path} holds NaN weights, so training diverged. Export an earlier save.")
    source = Source(
        name=checkpoint.name,
        library=program.format,
        version=program.producer,
        files=program.files,
        settings=(*program.settings, *settings, chosen, *([stack.setting()] if stack else [])),
        inside=_inside(wiring),
        left_to_caller=("whatever the file's own control loop did around it, such as scaling observations or actions",),
    )
    return ForeignPolicy(program, wiring, source)


def _observations(
    program: Program, inputs: list[Value], given: spaces.Space | None, stack: FrameStack | None
) -> tuple[spaces.Space, dict[str, Value]]:
    """The observation space, and the file's input behind each of its ports."""
    if not inputs:
        raise InputError(f"Every input of {program.name} is memory, which leaves no observation. Check --memory.")
    if stack is not None and len(inputs) > 1:
        raise InputError(f"{program.name} reads {listing(inputs)}, and frames stack into one input. Drop frame_stack.")
    keys = {re.sub(r"^(obs|inputs?|x)\.|:0$", "", value.name): value for value in inputs}
    if len(keys) < len(inputs):
        keys = {value.name: value for value in inputs}
    if given is None:
        boxes: dict[str, spaces.Space] = {key: _box(value, stack) for key, value in keys.items()}
        given = spaces.Dict(spaces=boxes) if len(boxes) > 1 else boxes.popitem()[1]
    leaves = observation_leaves(given)
    ports = dict(zip(leaves, inputs, strict=False)) if len(inputs) == 1 else {f"obs.{k}": x for k, x in keys.items()}
    frames = 1 if stack is None else stack.count
    sizes = {port: frames * math.prod(leaf.shape) for port, leaf in leaves.items()}
    if sizes != {port: value.size for port, value in ports.items()} or (stack and "obs" not in ports):
        raise InputError(
            f"{program.name} reads {listing(inputs)}, which does not fit {spaces.describe_space(given)}"
            f"{f' in {frames} frames' if stack else ''}. Give the space that the file was exported for, or none."
        )
    return given, ports


def _box(value: Value, stack: FrameStack | None) -> spaces.Box:
    shape = value.row_shape if stack is None else stack.frame_shape(value.row_shape)
    if value.dtype == "uint8":
        return spaces.Box(shape=shape, dtype="uint8", low=0, high=255)
    if value.is_float:
        return spaces.Box(shape=shape, dtype="float64" if value.dtype == "float64" else "float32")
    raise InputError(
        f"The file reads whole numbers ({value}) and does not say which are valid. Give observation_space or env."
    )


def _actions(
    program: Program, action: Value, scores: Value | None, given: spaces.Space | None
) -> tuple[spaces.Leaf | None, Value | None]:
    """The action space, and the scores if that space can be read from them."""
    if given is None:
        if action.is_float:
            return spaces.Box(shape=action.row_shape or (1,)), scores
        return (None if scores is None else spaces.Discrete(n=scores.size)), scores
    if isinstance(given, spaces.Box) and action.is_float and action.size == given.size:
        return given, scores
    if isinstance(given, spaces.Discrete) and action.is_float and action.size == given.n:
        return given, scores
    if isinstance(given, spaces.Countable) and not action.is_float and action.size == math.prod(given.shape):
        return given, scores if scores is not None and given == spaces.Discrete(n=scores.size) else None
    raise InputError(
        f"{program.name} returns {action}, which does not fit {spaces.describe_space(given)}. "
        "Give the space that the file was exported for, or choose another output with --action-output."
    )


def _inside(wiring: Wiring) -> tuple[str, ...]:
    steps = {
        "frame stack": wiring.stack,
        "the file's own graph": True,
        "its memory, as state": wiring.memory,
        "clip to the action bounds": wiring.clip,
        "argmax": wiring.argmax,
    }
    return tuple(step for step, present in steps.items() if present)
