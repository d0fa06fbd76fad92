"""Observation and action spaces as plain data, so that running a bundle needs no gymnasium."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError, model_validator

from policyport.contract.errors import InputError
from policyport.contract.record import Record, first_problem

# One value for all elements, or one each in row-major order. JSON has no infinity: null is unbounded.
Bound = float | tuple[float | None, ...] | None


class Box(Record):
    type: Literal["box"] = "box"
    shape: tuple[PositiveInt, ...]
    dtype: str = "float32"
    low: Bound = None
    high: Bound = None

    @model_validator(mode="after")
    def _bounds_fit(self) -> Self:
        if any(isinstance(bound, tuple) and len(bound) != self.size for bound in (self.low, self.high)):
            raise ValueError("a bound needs one value, or one for each element")
        return self

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> "Box":
        return cls(shape=shape, dtype=np.dtype(dtype).name, low=_pack(low, shape), high=_pack(high, shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Low and high in the space's shape, infinite where it is unbounded."""
        return _unpack(self.low, self.shape, -np.inf), _unpack(self.high, self.shape, np.inf)


class Discrete(Record):
    type: Literal["discrete"] = "discrete"
    n: PositiveInt
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()


class MultiDiscrete(Record):
    """`nvec` and `start` are flat, in row-major order."""

    type: Literal["multi_discrete"] = "multi_discrete"
    nvec: tuple[PositiveInt, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @model_validator(mode="after")
    def _one_of_each_per_element(self) -> Self:
        if not len(self.nvec) == len(self.start) == math.prod(self.shape):
            raise ValueError("nvec and start need one value for each element")
        return self


class MultiBinary(Record):
    type: Literal["multi_binary"] = "multi_binary"
    shape: tuple[int, ...]


class Dict(Record):
    """Keys keep the source's order, which decides how a network joins them. Ports are sorted."""

    type: Literal["dict"] = "dict"
    spaces: dict[str, "Space"]


class Tuple(Record):
    type: Literal["tuple"] = "tuple"
    spaces: tuple["Space", ...]


Countable = Discrete | MultiDiscrete | MultiBinary
Leaf = Box | Countable
Space = Annotated[Box | Discrete | MultiDiscrete | MultiBinary | Dict | Tuple, Field(discriminator="type")]


def _pack(bound: ArrayLike, shape: tuple[int, ...]) -> Bound:
    flat = np.broadcast_to(np.asarray(bound, np.float64), shape).ravel()
    uniform = bool((flat == flat[:1]).all())
    values = tuple(x if math.isfinite(x) else None for x in (flat[:1] if uniform else flat).tolist())
    return values[0] if len(values) == 1 else values


def _unpack(bound: Bound, shape: tuple[int, ...], unbounded: float) -> NDArray[np.float64]:
    if isinstance(bound, tuple):
        return np.array([unbounded if x is None else x for x in bound]).reshape(shape)
    return np.full(shape, unbounded if bound is None else bound)


def categories(space: Countable) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of choices and the first value of each element."""
    if isinstance(space, Discrete):
        return (space.n,), (space.start,)
    if isinstance(space, MultiDiscrete):
        return space.nvec, space.start
    bits = math.prod(space.shape)
    return (2,) * bits, (0,) * bits


def hybrid_parts(space: Tuple) -> tuple[Discrete, list[Box]]:
    """The choice and the parameter boxes of Tuple(Discrete, Box, ...) or Tuple(Discrete, Tuple(Box, ...))."""
    parts = space.spaces[1:]
    if len(parts) == 1 and isinstance(parts[0], Tuple):
        parts = parts[0].spaces
    boxes = [part for part in parts if isinstance(part, Box)]
    if not boxes or len(boxes) != len(parts) or not isinstance(space.spaces[0], Discrete):
        raise InputError(
            f"{describe_space(space)} is not a hybrid action space. "
            "Use Tuple(Discrete, Box, ...) or Tuple(Discrete, Tuple(Box, ...))."
        )
    return space.spaces[0], boxes


def describe_space(space: Space) -> str:
    match space:
        case Box():
            return f"Box({list(space.shape)}, {space.dtype})"
        case Discrete():
            return f"Discrete({space.n}{f', start={space.start}' if space.start else ''})"
        case MultiDiscrete():
            return f"MultiDiscrete({list(space.nvec)})"
        case MultiBinary():
            return f"MultiBinary({list(space.shape)})"
        case Dict():
            return f"Dict({', '.join(f'{key}: {describe_space(part)}' for key, part in space.spaces.items())})"
        case Tuple():
            return f"Tuple({', '.join(map(describe_space, space.spaces))})"


def as_space(space: Any) -> Space:
    """Convert a gymnasium space, or one of the older gym's, or a space as the manifest writes it."""
    if isinstance(space, Leaf | Dict | Tuple):
        return space
    if type(space) is dict:
        try:
            return TypeAdapter(Space).validate_python(space)
        except ValidationError as error:
            raise InputError(
                f"Cannot read this space ({first_problem(error)}). "
                "Write it as {type: box, shape: [12], low: -1, high: 1} or {type: discrete, n: 4}."
            ) from error
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        if 0 in space.shape:
            raise InputError(f"A Box of shape {tuple(space.shape)} is empty. Give it an element, even an unused one.")
        return Box.between(space.low, space.high, tuple(space.shape), space.dtype)
    if "Discrete" in kinds:
        return Discrete(n=int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        nvec = np.asarray(space.nvec)
        start = np.broadcast_to(getattr(space, "start", 0), nvec.shape)
        return MultiDiscrete(nvec=tuple(nvec.ravel().tolist()), start=tuple(start.ravel().tolist()), shape=nvec.shape)
    if "MultiBinary" in kinds:
        return MultiBinary(shape=tuple(space.shape))
    if "Dict" in kinds:
        return Dict(spaces={str(key): as_space(part) for key, part in space.spaces.items()})
    if "Tuple" in kinds:
        return Tuple(spaces=tuple(as_space(part) for part in space.spaces))
    raise InputError(
        f"A {type(space).__name__} is not a supported space. "
        "Pass a gymnasium Box, Discrete, MultiDiscrete, MultiBinary or Dict."
    )
