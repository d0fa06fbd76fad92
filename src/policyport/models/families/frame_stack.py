"""RLlib's frame-stacking models: an MLP on windows of the last F steps, oldest first."""

import math

import torch
from torch import Tensor

from policyport.models.blocks import initializers
from policyport.models.blocks.actions import action_view
from policyport.models.blocks.distributions import Categorical, Gaussian
from policyport.models.blocks.layers import OneHot, ToFloat
from policyport.models.blocks.stacks import Linear, dense, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.families.rllib import LogitsHead, logits_outputs
from policyport.models.options import rllib
from policyport.models.step.views import View


class Windowed(FamilyNetwork):
    __constants__ = ("value_from_first",)

    def __init__(self, options: rllib.FrameStack, other_inputs: int, width: int, deep: bool, value_from: str) -> None:
        super().__init__()
        inputs = options.num_frames * (math.prod(options.observation_shape) + other_inputs)
        self.cast, self.first = ToFloat(), dense(inputs, [width], then("relu"))
        self.second = dense(width, [width] * deep, then("relu"))
        self.head, self.value = LogitsHead(width, options.action_space), Linear(width, 1)
        self.value_from_first = value_from == "first"
        initializers.xavier_uniform(self)
        window = f"{1 - options.num_frames}:0"
        self.history = {"prev_n_obs": View("obs", window, options.observation_shape, obs_padding=options.obs_padding)}
        self.output_names = ("value", *logits_outputs(options.action_space))
        names = {"first.0": "layer1", "second.0": "layer2", "head": "out", "value": "values"}
        self.key_map = {ours: f"{theirs}._model.0" for ours, theirs in names.items()}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        first = self.first(self._joined(inputs))
        last = self.second(first)
        made = self.head.act(last, "noise" in inputs, extras)
        if extras:
            made["value"] = self.value(first if self.value_from_first else last).squeeze(-1)
        return made

    def _joined(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.cast(inputs["prev_n_obs"]).flatten(1)

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical | Gaussian:
        return self.head.distribution(outputs["logits"])


class FrameStack(Windowed):
    def __init__(self, options: rllib.FrameStack) -> None:
        super().__init__(options, other_inputs=0, width=64, deep=False, value_from="last")

    def forward(self, prev_n_obs: Tensor) -> dict[str, Tensor]:
        return self.act({"prev_n_obs": prev_n_obs}, True)


class FrameStackFull(Windowed):
    """Also reads the F actions and rewards before now."""

    def __init__(self, options: rllib.FrameStackFull) -> None:
        space, frames = options.action_space, options.num_frames
        super().__init__(options, other_inputs=space.width + 1, width=256, deep=True, value_from=options.value_from)
        self.frames, self.encode = frames, OneHot([space.width] * frames)
        window = f"{-frames}:-1"
        self.history |= {"prev_n_actions": action_view(space, window), "prev_n_rewards": View("rewards", window)}

    def forward(self, prev_n_obs: Tensor, prev_n_actions: Tensor, prev_n_rewards: Tensor) -> dict[str, Tensor]:
        windows = {"prev_n_obs": prev_n_obs, "prev_n_actions": prev_n_actions, "prev_n_rewards": prev_n_rewards}
        return self.act(windows, True)

    def _joined(self, inputs: dict[str, Tensor]) -> Tensor:
        obs, rewards = self.cast(inputs["prev_n_obs"]), self.cast(inputs["prev_n_rewards"])
        return torch.cat([obs.flatten(1), self.encode(inputs["prev_n_actions"]), rewards.reshape(-1, self.frames)], 1)
