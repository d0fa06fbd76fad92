"""A model file as a function of one row, whatever its format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from policyport.contract.manifest import Setting
from policyport.contract.ports import Array, Arrays

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    """One of the file's own inputs or outputs, in the shape that it has for a single observation."""

    name: str
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, name: str, array: Array) -> "Value":
        return cls(name, array.dtype.name, array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def row_shape(self) -> Shape:
        """The shape without a batch axis of one, or a recurrent layer's time and batch axes."""
        if len(self.shape) == 3 and self.shape[:2] == (1, 1):
            return self.shape[2:]
        return self.shape[1:] if self.shape[:1] == (1,) else self.shape

    def example(self, random: np.random.Generator) -> Array:
        """Integers stay zero: they may be indices."""
        values = random.standard_normal(self.shape) if self.is_float else np.zeros(self.shape)
        return np.asarray(values, self.dtype)

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Memory:
    """An input that takes the previous step's `output`, and `initial` when an episode starts."""

    input: Value
    output: str
    initial: Array = field(compare=False)


class Program(ABC):
    """The original file, run by its own runtime. Memory that it hides appears as inputs and outputs."""

    format: Literal["torchscript", "onnx"]
    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    # What reading the file found out, for the manifest.
    settings: tuple[Setting, ...] = ()
    hidden: tuple[Memory, ...] = ()
    producer: str | None = None
    # SHA-256 by file name.
    files: dict[str, str]
    # What the file's author stored beside the graph.
    metadata: dict[str, bytes]

    @abstractmethod
    def run(self, inputs: Arrays, wanted: Collection[str] | None = None) -> Arrays:
        """At least the `wanted` outputs, or all of them, for one observation. Raises InputError if the file fails."""

    @abstractmethod
    def weights(self, outputs: Sequence[str]) -> Iterator[Array]:
        """At least the constants that these outputs are computed from."""

    def example(self, random: np.random.Generator) -> Arrays:
        """Inputs for one step, early in an episode."""
        inputs = {value.name: value.example(random) for value in self.inputs}
        return inputs | {memory.input.name: memory.initial for memory in self.hidden}

    def reduce_to_one_row(self) -> None:  # noqa: B027
        """If the file was exported for a fixed number of environments, make `inputs` those of one."""

    def before_argmax(self, output: str) -> Value | None:
        """The scores that an integer output is the argmax of, if the file shows them. `run` can return them."""
        return None
