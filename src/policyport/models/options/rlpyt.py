"""Options of the models from rlpyt and its forks."""

import math
from typing import Annotated, Literal, Self

from pydantic import model_validator

from policyport.models.options.base import (
    ACTIONS,
    ActionSize,
    ActionSpace,
    Activation,
    AsList,
    CellSize,
    Flat,
    InputShape,
    Layout,
    NonNegative,
    Observation,
    Options,
    Paddings,
    Positive,
    Rescaling,
    Size,
    Sizes,
    SomeSizes,
    must_agree,
    same_lengths,
)

# The smallest image side that RND's usual convolutions fit into.
_RND_SIDE = 44


class Normalizing(Options):
    observation_shape: InputShape
    normalize_observation: bool = False
    norm_obs_clip: Positive | None = 10.0
    norm_obs_var_clip: NonNegative | None = 1e-6


class GaussianMlp(Normalizing, Rescaling):
    action_size: ActionSize
    hidden_sizes: Sizes = (64, 64)
    hidden_nonlinearity: Activation = "tanh"
    mu_nonlinearity: Activation = "tanh"
    init_log_std: float = 0.0
    baselines_init: bool = False


class GaussianSelective(Normalizing):
    action_size: ActionSize
    policy_hidden_sizes: Sizes = (400, 300)
    value_hidden_sizes: Sizes = (400, 300)
    policy_hidden_nonlinearity: Activation = "tanh"
    value_hidden_nonlinearity: Activation = "tanh"
    init_log_std: float = 0.0
    min_std: NonNegative = 0.0
    policy_inputs_indices: Annotated[tuple[int, ...] | None, AsList] = None

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if self.min_std > 0 and self.init_log_std <= math.log(self.min_std):
            raise ValueError("exp(init_log_std) must exceed min_std; raise the first or lower the second")
        width, indices = math.prod(self.observation_shape), self.policy_inputs_indices
        if indices is not None and not (indices and all(-width <= index < width for index in indices)):
            raise ValueError(f"policy_inputs_indices must name some of the {width} inputs, counting from 0")
        return self


class Lstm(Normalizing):
    hidden_sizes: Sizes = (256, 256)
    lstm_size: CellSize = 256
    nonlinearity: Activation = "relu"


class GaussianLstm(Lstm):
    action_size: ActionSize


class Choosing(Options):
    """Upstream has one choice, and takes its size. Several choices, or bits, need the space."""

    action_space: Annotated[ActionSpace | None, ACTIONS] = None

    def choices(self, size: int) -> ActionSpace:
        return self.action_space or ActionSpace(type="discrete", n=size)


class CategoricalLstm(Lstm, Choosing):
    output_size: ActionSize

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        must_agree("output_size", self.output_size, self.choices(self.output_size).width)
        return self


class ConstrainedGaussian(Rescaling):
    observation_shape: InputShape
    action_size: ActionSize
    hidden_sizes: Sizes = (256, 256)
    lstm_size: CellSize | None = None
    lstm_skip: bool = True
    constraint: bool = True
    hidden_nonlinearity: Activation = "tanh"
    mu_nonlinearity: Activation = "tanh"
    init_log_std: float = 0.0
    normalize_observation: bool = True
    var_clip: NonNegative | None = 1e-6

    @model_validator(mode="after")
    def _skip_fits(self) -> Self:
        width = self.hidden_sizes[-1] if self.hidden_sizes else math.prod(self.observation_shape)
        if self.lstm_skip and self.lstm_size not in (None, width):
            raise ValueError(
                f"lstm_skip adds the LSTM's output to {width} features; make lstm_size {width}, or skip off"
            )
        return self


class Convolving(Options):
    channels: SomeSizes = (32, 64, 64)
    kernel_sizes: SomeSizes = (8, 4, 3)
    strides: SomeSizes = (4, 2, 1)
    paddings: Paddings = ()
    use_maxpool: bool = False

    @model_validator(mode="after")
    def _one_each(self) -> Self:
        padded = {"paddings": self.paddings} if self.paddings else {}
        same_lengths(channels=self.channels, kernel_sizes=self.kernel_sizes, strides=self.strides, **padded)
        return self


class CategoricalConv(Convolving, Choosing):
    image_shape: InputShape
    action_size: ActionSize
    hidden_sizes: Sizes = (512,)
    stop_conv_grad: bool = False
    normalize_conv_out: bool = False
    kiaming_init: bool = True  # Upstream's spelling.

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        must_agree("action_size", self.action_size, self.choices(self.action_size).width)
        return self

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "chw"


class OptionCritic(GaussianMlp):
    normalize_observation: bool = True
    baselines_init: bool = True
    option_size: Size = 4
    use_interest: bool = False


class OptionCriticTowers(OptionCritic):
    use_diversity: bool = False
    use_attention: bool = False

    @model_validator(mode="after")
    def _no_attention(self) -> Self:
        if self.use_attention:
            raise ValueError("upstream accepts use_attention but never implements it; leave it off")
        return self


class RndBonus(Convolving):
    input_shape: InputShape
    extractor: Literal["mlp", "conv"] = "mlp"
    kernel_sizes: SomeSizes = (8, 4, 4)
    hidden_sizes: Sizes = ()
    output_size: Size | None = None
    nonlinearity: Activation = None
    conv_nonlinearity: Activation = None
    mlp_nonlinearity: Activation = None
    update_norm: bool = True

    @model_validator(mode="after")
    def _fits_extractor(self) -> Self:
        convolving = [*Convolving.model_fields, "conv_nonlinearity", "mlp_nonlinearity"]
        for name in convolving if self.extractor == "mlp" else ["nonlinearity"]:
            if getattr(self, name) != RndBonus.model_fields[name].default:
                raise ValueError(f"the {self.extractor} extractor has no {name}; drop it, or change extractor")
        if self.extractor == "mlp" and not (self.hidden_sizes or self.output_size):
            raise ValueError("the mlp extractor needs hidden_sizes or output_size")
        return self

    @classmethod
    def presets(cls, observation: Observation, given: Flat) -> Flat:
        if given.get("extractor", "conv" if observation.side >= _RND_SIDE else "mlp") == "conv":
            return {"extractor": "conv", "hidden_sizes": (512,), "conv_nonlinearity": "relu"}
        return {"hidden_sizes": (64, 64), "output_size": 10, "nonlinearity": "relu"}

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "chw" if options.get("extractor") == "conv" else "flat"
