"""Options of the policies from XuanCe."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from policyport.models.options.base import (
    Actions,
    ActionSpace,
    Activation,
    CellSize,
    Flat,
    InputShape,
    Layout,
    NonNegative,
    Observation,
    Options,
    Positive,
    Probability,
    Rescaling,
    Size,
    Sizes,
    SomeSizes,
    same_lengths,
    spelled,
)

_NORM_NAMES = spelled("LayerNorm", "BatchNorm", "GroupNorm", batchnorm1d="BatchNorm", batchnorm2d="BatchNorm")
Initializer = Annotated[Literal["orthogonal"] | None, spelled("orthogonal")]
# The smallest image side that the usual convolutions fit into.
_CNN_SIDE = 8


class Layers(Options):
    activation: Activation = None
    normalize: Annotated[Literal["LayerNorm", "BatchNorm"] | None, _NORM_NAMES] = None


class Identical(Options):
    type: Literal["identical"] = "identical"
    input_shape: InputShape


class Mlp(Layers):
    type: Literal["mlp"] = "mlp"
    input_shape: InputShape
    hidden_sizes: Sizes = (128,)


class Cnn(Options):
    type: Literal["cnn"] = "cnn"
    input_shape: InputShape
    kernels: SomeSizes = (8, 4, 3)
    strides: SomeSizes = (4, 2, 1)
    filters: SomeSizes = (32, 64, 64)
    activation: Activation = None
    normalize: Annotated[Literal["LayerNorm", "BatchNorm", "GroupNorm"] | None, _NORM_NAMES] = None

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        same_lengths(kernels=self.kernels, strides=self.strides, filters=self.filters)
        if any(kernel < stride for kernel, stride in zip(self.kernels, self.strides, strict=True)):
            raise ValueError("no stride may exceed its kernel")
        if self.normalize == "GroupNorm" and any(count % max(count // 2, 1) or count < 2 for count in self.filters):
            raise ValueError("GroupNorm puts two channels in a group; use even numbers of filters")
        return self


Representation = Identical | Mlp | Cnn


class Xuance(Options):
    representation: Annotated[Representation, Field(discriminator="type")]
    action_space: Actions
    initialize: Initializer = None

    # The representation of a vector, and of an image, unless one is asked for.
    usual: ClassVar[tuple[str, str]] = ("mlp", "cnn")

    @classmethod
    def presets(cls, observation: Observation, given: Flat) -> Flat:
        kind = given.get("representation.type", cls.usual[observation.side >= _CNN_SIDE])
        head = {"initialize": "orthogonal", "activation": "relu", "activation_action": "tanh"}
        presets = {name: value for name, value in head.items() if name in cls.model_fields}
        return presets | {"representation.type": kind} | ({} if kind == "identical" else _RELU)

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "hwc" if options["representation.type"] == "cnn" else "array"

    @classmethod
    def from_spaces(cls, shape: tuple[int, ...], action: ActionSpace | None, options: Flat) -> Flat:
        return {"representation.input_shape": shape, "action_space": action}


_RELU = {"representation.activation": "relu"}


class EpsilonGreedy(Xuance):
    # How often a step exported for sampling takes a random action.
    epsilon: Probability = 0.05


class Dqn(Layers, EpsilonGreedy):
    hidden_size: Sizes = (128,)


class DuelingDqn(Dqn):
    @model_validator(mode="after")
    def _can_halve(self) -> Self:
        if 1 in self.hidden_size:
            raise ValueError("each stream gets half of hidden_size; use 2 or more")
        return self


class NoisyDqn(Dqn):
    noise_scale: NonNegative = 0.0


class C51(Dqn):
    atom_num: Annotated[Size, Field(ge=2)] = 51
    v_min: float = 0.0
    v_max: float = 200.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min ({self.v_min}) must be below v_max ({self.v_max})")
        return self


class QrDqn(Dqn):
    quantile_num: Size = 20


class Drqn(EpsilonGreedy):
    rnn: Annotated[Literal["LSTM", "GRU"], spelled("LSTM", "GRU")] = "LSTM"
    recurrent_layer_N: Annotated[Size, Field(le=16)] = 1
    recurrent_hidden_size: CellSize = 128
    dropout: Probability = 0.0


class Ddpg(Rescaling, Layers, Xuance):
    actor_hidden_size: Sizes = (256,)
    critic_hidden_size: Sizes = (256,)
    activation_action: Activation = None
    # The standard deviation of the noise that a step exported for sampling adds, before any rescaling.
    exploration_scale: Positive = 0.1

    usual = ("identical", "cnn")


class Hybrid(Layers, EpsilonGreedy):
    conactor_hidden_size: Sizes = (128,)
    qnetwork_hidden_size: Sizes = (128,)
    activation_action: Activation = None

    # These networks read the raw observation: of their representation, only the input shape counts.
    usual = ("identical", "identical")
