"""A model file as a function of one row, whatever its format."""

import math
from abc import ABC, abstractmethod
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

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Every output for one observation."""

    def before_argmax(self, output: str) -> Value | None:
        """The scores that an integer output is the argmax of, if the file shows them. `run` returns them too."""
        return None
