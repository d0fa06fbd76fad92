"""Options of the actor-critics from vel."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from policyport.models.options.base import (
    Actions,
    Activation,
    CellSize,
    Flat,
    InputShape,
    Layout,
    Observation,
    Options,
    Repeated,
    Size,
    Sizes,
    must_agree,
    spelled,
)

CellKind = Annotated[Literal["lstm", "gru", "rnn"], spelled("lstm", "gru", "rnn")]
# The smallest image sides that the two networks' convolutions fit into.
_NATURE_SIDE, _SMALL_SIDE = 36, 20


class Mlp(Options):
    type: Literal["mlp"] = "mlp"
    input_length: Repeated = None
    hidden_layers: Sizes = (64, 64)
    activation: Activation = "tanh"
    normalization: Annotated[Literal["layer", "layer-noscale", "batch1d"] | None, spelled("layer", "batch1d")] = None


class _Images(Options):
    input_width: Repeated = None
    input_height: Repeated = None
    input_channels: Repeated = None


class NatureCnn(_Images):
    type: Literal["nature_cnn"] = "nature_cnn"
    output_dim: Size = 512


class NatureCnnSmall(_Images):
    type: Literal["nature_cnn_small"] = "nature_cnn_small"
    output_dim: Size = 128


class RnnCell(Options):
    type: Literal["rnn_cell"] = "rnn_cell"
    input_size: Repeated = None
    hidden_size: CellSize = 128
    rnn_type: CellKind = "lstm"


class NatureCnnRnn(_Images):
    type: Literal["nature_cnn_rnn"] = "nature_cnn_rnn"
    rnn_type: CellKind = "lstm"
    cnn_output_dim: Size = 512
    hidden_units: CellSize = 128


Backbone = Annotated[Mlp | NatureCnn | NatureCnnSmall, Field(discriminator="type")]


class Vel(Options):
    observation_shape: InputShape
    action_space: Actions
    input_block: Literal["identity", "image", "normalize"] = "identity"

    @property
    def backbone_shape(self) -> tuple[int, ...]:
        """What the input block hands on."""
        shape = self.observation_shape
        return (shape[-1], *shape[:-1]) if self.input_block == "image" else shape

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        shape = self.backbone_shape
        backbones = [getattr(self, name) for name in self._backbones()]
        if len(shape) != 3 and (self.input_block == "image" or any(isinstance(x, _Images) for x in backbones)):
            raise ValueError(f"an image has three axes, but observation_shape is {list(self.observation_shape)}")
        expected = dict(zip(("input_channels", "input_height", "input_width"), shape, strict=False))
        for name, size in (expected | dict.fromkeys(("input_length", "input_size"), math.prod(shape))).items():
            for backbone in backbones:
                must_agree(name, getattr(backbone, name, None), size)
        return self

    @classmethod
    def _backbones(cls) -> list[str]:
        return [name for name in cls.model_fields if name.endswith("backbone")]

    @classmethod
    def _convolves(cls, options: Flat) -> bool:
        return any(str(options[f"{name}.type"]).startswith("nature_cnn") for name in cls._backbones())

    @classmethod
    def _backbone_for(cls, side: int) -> str:
        return "nature_cnn" if side >= _NATURE_SIDE else "nature_cnn_small" if side >= _SMALL_SIDE else "mlp"

    @classmethod
    def presets(cls, observation: Observation, given: Flat) -> Flat:
        presets = {f"{name}.type": cls._backbone_for(observation.side) for name in cls._backbones()}
        return presets | ({"input_block": "image"} if cls._convolves(presets | given) else {})

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "hwc" if options.get("input_block") == "image" else "chw" if cls._convolves(options) else "array"


class Shared(Vel):
    backbone: Backbone = Mlp()


class Separate(Vel):
    policy_backbone: Backbone = Mlp()
    value_backbone: Backbone = Mlp()


class Recurrent(Vel):
    backbone: Annotated[RnnCell | NatureCnnRnn, Field(discriminator="type")] = RnnCell()

    @classmethod
    def _backbone_for(cls, side: int) -> str:
        return "nature_cnn_rnn" if side >= _NATURE_SIDE else "rnn_cell"
