"""The signature of one control step. It is the same in every format, and embedded in every model file."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.record import Record

Array = NDArray[Any]
Arrays = dict[str, Array]
DType = Literal["float32", "float64", "uint8", "int64", "bool"]

# The ONNX metadata key, and the name of the extra file in TorchScript and PT2 archives, that holds a StepSpec.
SPEC_KEY = "policyport.json"


class Port(Record):
    """`shape` leaves out the batch axis, which is first and of any size."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def zeros(self, batch: int) -> Array:
        return np.zeros((batch, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(['B', *map(str, self.shape)])}]"


class StateSlot(Record):
    """A run of `state` columns, and what it remembers."""

    name: str
    start: int
    size: int


class StepSpec(Record):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # The tensor before the argmax, squash or clip: after any sampling noise, before any mask.
    scores: Port | None = None
    observation_space: spaces.Space
    action_space: spaces.Space | None = None
    state: tuple[StateSlot, ...] = ()
    # A discrete action is the argmax of each of these consecutive blocks of `scores` (and of `mask`).
    choices: tuple[int, ...] = ()
    # The most that a continuous action moves when `scores` moves by one.
    action_gain: float = 0.0

    def input(self, name: str) -> Port | None:
        return next((port for port in self.inputs if port.name == name), None)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    def observations(self) -> list[tuple[Port, spaces.Leaf]]:
        """Each observation port with its space."""
        leaves = observation_leaves(self.observation_space)
        return [(port, leaves[port.name]) for port in self.inputs if port.name in leaves]


def observation_leaves(space: spaces.Space) -> dict[str, spaces.Leaf]:
    """The space behind each observation port, in port order."""
    parts = {"obs": space}
    if isinstance(space, spaces.Dict):
        parts = {f"obs.{key}": space.spaces[key] for key in sorted(space.spaces)}
    leaves = {name: part for name, part in parts.items() if isinstance(part, spaces.Leaf)}
    if not leaves or len(leaves) != len(parts):
        raise InputError(
            f"Observations of {spaces.describe_space(space)} are not supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary or a flat Dict of those; gymnasium's FlattenObservation wrapper converts the rest."
        )
    return leaves


def observation_ports(space: spaces.Space, float64_ports: tuple[str, ...] = ()) -> tuple[Port, ...]:
    def dtype(name: str, leaf: spaces.Leaf) -> DType:
        if not isinstance(leaf, spaces.Box):
            return "int64"
        if name in float64_ports:
            return "float64"
        return "uint8" if leaf.dtype == "uint8" else "float32"

    leaves = observation_leaves(space)
    return tuple(Port(name=name, dtype=dtype(name, leaf), shape=leaf.shape) for name, leaf in leaves.items())


def example_inputs(ports: tuple[Port, ...], batch: int) -> Arrays:
    """Inputs of the right types and shapes, for tracing and warming up."""
    return {port.name: ~port.zeros(batch) if port.dtype == "bool" else port.zeros(batch) for port in ports}
