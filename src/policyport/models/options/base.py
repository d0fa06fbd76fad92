"""What all options share: their value types, and how spaces decide some of them."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticUseDefault

from policyport.contract import spaces
from policyport.contract.record import Record

# Options by dotted name, such as "backbone.hidden_layers".
Flat = dict[str, Any]
# How a network wants its observation: as the environment shapes it, as one vector, or as an image with these axes.
Layout = Literal["array", "flat", "hwc", "chw"]
IMAGE_LAYOUTS = ("hwc", "chw")
ActionKind = Literal["discrete", "multi_discrete", "multi_binary", "box", "hybrid"]


def _as_list(value: Any) -> Any:
    """One number means one layer, and a command line writes several as 64,64."""
    if value is None:
        raise PydanticUseDefault
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return [value] if isinstance(value, Integral) else value


def spelled(*names: str, **aliases: str | None) -> BeforeValidator:
    """Take a name in any letter case, or the torch class of that name."""
    known = {name.lower().replace("_", ""): name for name in names} | {"none": None, "null": None} | aliases

    def respell(value: Any) -> Any:
        name = value.__name__ if isinstance(value, type) else value
        return known.get(re.sub("[-_]", "", name.lower()), value) if isinstance(name, str) else value

    return BeforeValidator(respell)


AsList = BeforeValidator(_as_list)
Size = Annotated[int, Field(gt=0, le=1 << 24)]
Width = Annotated[int, Field(gt=0, le=1 << 16)]
# Recurrent weights grow with the square of this.
CellSize = Annotated[int, Field(gt=0, le=8192)]
Sizes = Annotated[tuple[Width, ...], Field(max_length=256), AsList]
SomeSizes = Annotated[tuple[Width, ...], Field(min_length=1, max_length=256), AsList]
Paddings = Annotated[tuple[Annotated[int, Field(ge=0, le=256)], ...], AsList]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Activation = Annotated[
    Literal["tanh", "relu", "elu", "leaky_relu", "sigmoid"] | None,
    spelled("tanh", "relu", "elu", "leaky_relu", "sigmoid", identity=None, linear=None),
]


class ActionSpace(Record):
    """An action space, as far as a network needs to know it."""

    type: ActionKind
    # The number of choices, of bits, or of a Box's elements.
    n: Size | None = None
    nvec: tuple[Size, ...] = ()
    # A hybrid action's number of parameters for each choice.
    sizes: tuple[Annotated[int, Field(ge=0)], ...] = ()
    low: spaces.Bound = -1.0
    high: spaces.Bound = 1.0

    @model_validator(mode="after")
    def _has_its_size(self) -> Self:
        needed = {"multi_discrete": "nvec", "hybrid": "sizes"}.get(self.type, "n")
        if not getattr(self, needed):
            raise ValueError(f"a {self.type} action space needs {needed}")
        return self

    @classmethod
    def of(cls, space: spaces.Space) -> "ActionSpace | None":
        """None for a space that no network can act in."""
        match space:
            case spaces.Box():
                return cls(type="box", n=space.size, low=space.low, high=space.high)
            case spaces.Discrete():
                return cls(type="discrete", n=space.n)
            case spaces.MultiDiscrete():
                return cls(type="multi_discrete", nvec=space.nvec)
            case spaces.MultiBinary():
                return cls(type="multi_binary", n=math.prod(space.shape))
            case spaces.Tuple():
                return cls(type="hybrid", sizes=tuple(box.size for box in spaces.hybrid_parts(space)[1]))
        return None

    @property
    def width(self) -> int:
        """The number of scores: one for each choice, bit or element."""
        return self.n or sum(self.nvec) or len(self.sizes)

    def box(self) -> spaces.Box:
        return spaces.Box(shape=(self.width,), low=self.low, high=self.high)


class Observation(NamedTuple):
    """An observation space, as a network could read it."""

    # A Box's own shape, or the width of the encoded features.
    shape: tuple[int, ...]
    # Height, width and channels, if it can be read as an image.
    image: tuple[int, int, int] | None = None
    # The shorter side of what is an image beyond doubt, else 0.
    side: int = 0


@dataclass(frozen=True)
class FromSpaces:
    """Marks an option that `build_policy` works out. `value` takes the input shape and the action space."""

    value: Callable[[tuple[int, ...], Any], Any] | None = None


InputShape = Annotated[tuple[Size, ...], Field(min_length=1), AsList, FromSpaces(lambda shape, action: shape)]
ActionSize = Annotated[Size, FromSpaces(lambda shape, action: action.width)]
ACTIONS = FromSpaces(lambda shape, action: action)
Actions = Annotated[ActionSpace, ACTIONS]
# Upstream repeats a size that other options already give. It is optional, and must agree with them.
Repeated = Annotated[Size | None, FromSpaces()]


class Options(Record):
    """Defaults are those of the upstream class. `build_policy` adds `presets`, which suit training."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, Mapping) else ():
            if name not in cls.model_fields:
                allowed = cls.free_names()
                hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(name, allowed, 1))
                raise ValueError(f"there is no option {name!r}{hint}. The options are: {', '.join(allowed)}")
            # A flag typed without its value arrives as True, which would pass for the number 1.
            if isinstance(value, bool) and cls.model_fields[name].annotation not in (bool, bool | None):
                raise ValueError(f"{name} cannot be {value}; it needs a value")
        return given

    @classmethod
    def free_names(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in cls._marks()]

    @classmethod
    def _marks(cls) -> dict[str, FromSpaces]:
        fields = cls.model_fields.items()
        return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, FromSpaces)}

    @classmethod
    def presets(cls, observation: Observation, given: Flat) -> Flat:
        return {}

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "array"

    @classmethod
    def from_spaces(cls, shape: tuple[int, ...], action: ActionSpace | None, options: Flat) -> Flat:
        return {name: mark.value(shape, action) for name, mark in cls._marks().items() if mark.value}


class Rescaling(Options):
    """For families whose mean action may come out of a tanh."""

    # Whether the deployed step maps a tanh's [-1, 1] onto the bounds. It clips to them either way.
    rescale_actions: bool = True


def same_lengths(**lists: tuple[int, ...]) -> None:
    if len({len(values) for values in lists.values()}) > 1:
        counts = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise ValueError(f"each convolution needs one value in every list, but {counts}")


def must_agree(name: str, given: int | None, expected: int) -> None:
    if given not in (None, expected):
        raise ValueError(f"{name} is {given}, but the spaces make it {expected}")
