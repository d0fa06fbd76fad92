"""XuanCe's deterministic actor-critics: DDPG (Lillicrap et al., 2016) and TD3 (Fujimoto et al., 2018)."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from policyport.models.blocks.actions import mean_rule
from policyport.models.blocks.layers import activation
from policyport.models.blocks.representations import Representation, Stack, initialize
from policyport.models.families.base import WithTargets, frozen_copy, with_target_keys
from policyport.models.options import xuance


class Actor(nn.Module):
    """obs -> the action before `activation_action`."""

    def __init__(self, options: xuance.Ddpg) -> None:
        super().__init__()
        self.representation = Representation(options)
        self.model = Stack(self.representation.width, options.actor_hidden_size, options.action_space.width, options)
        initialize(self.model, options)

    def forward(self, obs: Tensor) -> Tensor:
        return self.model(self.representation(obs))


class Critic(nn.Module):
    def __init__(self, options: xuance.Ddpg) -> None:
        super().__init__()
        self.representation = Representation(options)
        inputs = self.representation.width + options.action_space.width
        self.model = Stack(inputs, options.critic_hidden_size, 1, options)
        initialize(self.model, options)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.model(torch.cat([self.representation(obs), action], 1)).squeeze(1)


class Deterministic(WithTargets):
    """These methods take and give the actor's own actions. Only the deployed step rescales them."""

    def __init__(self, options: xuance.Ddpg, critic_names: Sequence[str]) -> None:
        super().__init__()
        self.actor, self.squash = Actor(options), activation(options.activation_action)
        self.critics = nn.ModuleList(Critic(options) for _ in critic_names)
        self.target_actor, self.target_critics = frozen_copy(self.actor), frozen_copy(self.critics)
        self.log_std = nn.Buffer(torch.tensor([math.log(options.exploration_scale)]), persistent=False)
        self.rule, self.output_names = mean_rule(options.activation_action, options.rescale_actions), ("mu", "q")
        # Exploration is clipped to what the step maps onto the bounds.
        low, high = (torch.tensor(x, dtype=torch.float32) for x in options.action_space.box().bounds())
        rescaled = low.isfinite() & high.isfinite() & self.rule.rescale
        self.low = nn.Buffer(low.masked_fill(rescaled, -1.0), persistent=False)
        self.high = nn.Buffer(high.masked_fill(rescaled, 1.0), persistent=False)
        parts = {"actor": "actor"} | {f"critics.{index}": name for index, name in enumerate(critic_names)}
        representations = {f"{ours}.representation": f"{theirs}_representation" for ours, theirs in parts.items()}
        self.key_map = with_target_keys(parts | representations)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        return {"action": self.squash(self.actor(obs))}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        made = {"scores": self.actor(inputs["obs"]), "log_std": self.log_std}
        if extras:
            made["mu"] = self.squash(made["scores"])
            made["q"] = self._mean_q(inputs["obs"], made["mu"])
        return made

    def _mean_q(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(obs, action) for critic in self.critics]).mean(0)

    def q_policy(self, obs: Tensor) -> Tensor:
        """Q(s, pi(s)) [B], averaged over the critics."""
        return self._mean_q(obs, self(obs)["action"])

    def target_action(self, obs: Tensor) -> Tensor:
        return self.squash(self.target_actor(obs))

    def explore(self, obs: Tensor, scale: float | None = None) -> Tensor:
        """The action with Gaussian noise, clipped. The scale is `exploration_scale` unless given."""
        action = self(obs)["action"]
        noise = torch.randn_like(action) * (self.log_std.exp() if scale is None else scale)
        return (action + noise).clamp(self.low, self.high)

    def actor_parameters(self) -> Iterator[nn.Parameter]:
        return self.actor.parameters()

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        return self.critics.parameters()


class Ddpg(Deterministic):
    def __init__(self, options: xuance.Ddpg) -> None:
        super().__init__(options, ["critic"])

    def q_action(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics[0](obs, action)

    def q_target(self, obs: Tensor) -> Tensor:
        return self.target_critics[0](obs, self.target_action(obs))


class Td3(Deterministic):
    def __init__(self, options: xuance.Ddpg) -> None:
        super().__init__(options, ["critic_A", "critic_B"])

    def q_action(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.critics[0](obs, action), self.critics[1](obs, action)

    def q_target(
        self, obs: Tensor, noise: Tensor | None = None, scale: float = 0.2, noise_clip: float = 0.5, clip: float = 1.0
    ) -> Tensor:
        """The smaller target Q, at the target's smoothed action. `noise` is standard normal, and drawn if absent."""
        action = self.target_action(obs)
        noise = torch.randn_like(action) if noise is None else noise
        action = (action + (scale * noise).clamp(-noise_clip, noise_clip)).clamp(-clip, clip)
        return torch.minimum(*(critic(obs, action) for critic in self.target_critics))
