"""Random network distillation (Burda et al., 2018): the error in predicting a fixed random network."""

import math

import torch
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.models.blocks import initializers
from policyport.models.blocks.moments import Moments
from policyport.models.blocks.stacks import dense, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.families.rlpyt import conv_layers
from policyport.models.network import Statistics
from policyport.models.options import rlpyt


class Extractor(nn.Module):
    def __init__(self, options: rlpyt.RndBonus) -> None:
        super().__init__()
        self.conv, shape, nonlinearity = nn.Sequential(), list(options.input_shape), options.nonlinearity
        self.key_map = {"head": "extractor.model"}
        if options.extractor == "conv":
            self.conv, shape = conv_layers(shape, options, options.conv_nonlinearity)
            nonlinearity = options.mlp_nonlinearity
            self.key_map = {"conv": "extractor.conv.conv", "head": "extractor.head.model"}
        self.head = dense(math.prod(shape), options.hidden_sizes, then(nonlinearity), options.output_size)
        initializers.orthogonal(self, initializers.RELU_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.conv(x).flatten(1))


class RndBonus(FamilyNetwork):
    """`forward` changes nothing. With `update_norm` on, `compute_bonus` and `normalize_int_rew` update moments."""

    def __init__(self, options: rlpyt.RndBonus) -> None:
        super().__init__()
        self.batched, self.update_norm = [-1, *options.input_shape], options.update_norm
        self.target_model, self.distill_model = Extractor(options).requires_grad_(False), Extractor(options)
        self.obs_rms = Moments(options.input_shape, clip=5.0, epsilon=1e-5)
        self.int_rff_rms = Moments([1])
        # Each environment's discounted sum of bonuses. It lasts across calls and episodes, and is not saved.
        self.reward_filter = nn.Buffer(torch.zeros(()), persistent=False)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        """`bonus` for each observation, [B] or [T, B], and its mean as the `loss`."""
        bonus = self.act({"obs": obs}, False)["bonus"]
        return {"bonus": bonus.reshape(obs.shape[: obs.dim() + 1 - len(self.batched)]), "loss": bonus.mean()}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        x = self.obs_rms(inputs["obs"].reshape(self.batched).to(self.obs_rms.mean.dtype))
        error = self.distill_model(x) - self.target_model(x)
        return {"bonus": (error * error).mean(1)}

    def plain_outputs(self) -> tuple[str, ...]:
        return ("bonus",)

    def statistics(self) -> Statistics:
        return self.obs_rms.statistics()

    def compute_bonus(self, obs: Tensor) -> dict[str, Tensor]:
        if self.update_norm:
            self.obs_rms.update(obs)
        return self(obs)

    @torch.no_grad()
    def normalize_int_rew(self, rewards: Tensor, gamma: float = 0.99) -> Tensor:
        """Divide bonuses [T, B] by the running standard deviation of their discounted sums."""
        if self.update_norm:
            if self.reward_filter.dim() > 0 and self.reward_filter.shape != rewards.shape[1:]:
                raise InputError(
                    f"Rewards of shape {list(rewards.shape)} follow others for {len(self.reward_filter)} "
                    "environments. Pass [T, B] with the same B each time."
                )
            sums = torch.empty_like(rewards)
            for t, reward in enumerate(rewards):
                sums[t] = self.reward_filter = gamma * self.reward_filter + reward
            self.int_rff_rms.update(sums)
        return rewards / self.int_rff_rms.std()
