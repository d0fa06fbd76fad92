"""Options of the small policy-gradient networks and the scorer."""

from typing import Annotated

from policyport.models.options.base import (
    Actions,
    Flat,
    FromSpaces,
    InputShape,
    Layout,
    Options,
    Rescaling,
    Size,
    Sizes,
    SomeSizes,
)


class PolicyGradient(Rescaling):
    observation_shape: InputShape
    action_space: Actions
    # A ReLU after the first layer, which upstream lacks. None means yes, until weights made without it are loaded.
    first_activation: bool | None = None


class ReinforceMlp(PolicyGradient):
    layers: SomeSizes = (128, 128)


class ActorCriticMlp(PolicyGradient):
    policy_layers: SomeSizes = (128, 128)
    value_layers: SomeSizes = (128, 128)


class MlpScorer(Options):
    input_dims: Annotated[Size, FromSpaces(lambda shape, action: shape[0])]
    hidden_sizes: Sizes = (64, 64)
    output_dims: Size = 1

    @classmethod
    def layout(cls, options: Flat) -> Layout:
        return "flat"
