"""Options of the models from RLlib."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from policyport.models.options.base import (
    Actions,
    ActionSpace,
    Activation,
    CellSize,
    Flat,
    InputShape,
    Observation,
    Options,
    Positive,
    Repeated,
    Size,
    Sizes,
    must_agree,
)


def logit_count(space: ActionSpace) -> int:
    """A Box has a mean and a log standard deviation for each element."""
    return space.width * (2 if space.type == "box" else 1)


class Rllib(Options):
    observation_shape: InputShape
    action_space: Actions
    num_outputs: Repeated = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        must_agree("num_outputs", self.num_outputs, logit_count(self.action_space))
        return self


class LstmConfig(Options):
    fcnet_hiddens: Sizes = (256, 256)
    fcnet_activation: Activation = "tanh"
    lstm_cell_size: CellSize = 256
    lstm_use_prev_action: bool = False
    lstm_use_prev_reward: bool = False
    max_seq_len: Size = 20

    @model_validator(mode="before")
    @classmethod
    def _split_joint_flag(cls, given: Any) -> Any:
        """Older releases had one flag that switched both inputs."""
        if not isinstance(given, Mapping) or "lstm_use_prev_action_reward" not in given:
            return given
        rest = dict(given)
        both = rest.pop("lstm_use_prev_action_reward")
        return {"lstm_use_prev_action": both, "lstm_use_prev_reward": both} | rest


class LstmWrapper(LstmConfig, Rllib):
    pass


class FcLstm(Rllib):
    fc_size: Size = 64
    lstm_state_size: CellSize = 256
    max_seq_len: Size = 20


class FrameStack(Rllib):
    num_frames: Annotated[Size, Field(le=4096)] = 3
    obs_padding: Literal["repeat", "zeros"] = "repeat"


class FrameStackFull(FrameStack):
    value_from: Literal["last", "first"] = "last"


class RecurrentSac(Rllib):
    policy_model_config: LstmConfig = LstmConfig()
    q_model_config: LstmConfig = LstmConfig()
    twin_q: bool = False
    initial_alpha: Positive = 1.0
    target_entropy: float | Literal["auto"] | None = "auto"

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if not np.isfinite(np.stack(self.action_space.box().bounds())).all():
            raise ValueError("SAC squashes actions into their bounds; give the Box finite ones")
        return self

    @classmethod
    def presets(cls, observation: Observation, given: Flat) -> Flat:
        return {f"{net}_model_config.fcnet_activation": "relu" for net in ("policy", "q")}
