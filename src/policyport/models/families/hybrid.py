"""XuanCe's parameterised Q-networks. Each of K choices owns a slice of the parameter vector x [B, P]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.models.blocks.layers import ToFloat, activation
from policyport.models.blocks.representations import Stack, initialize
from policyport.models.families.base import WithTargets, frozen_copy, with_target_keys
from policyport.models.options import xuance


class JointQ(nn.Module):
    """Xiong et al., 2018: every Q-value sees all parameters."""

    def __init__(self, features: int, options: xuance.Hybrid) -> None:
        super().__init__()
        sizes = options.action_space.sizes
        self.model = Stack(features + sum(sizes), options.qnetwork_hidden_size, len(sizes), options)

    def forward(self, state: Tensor, params: Tensor) -> Tensor:
        return self.model(torch.cat([state, params], 1))


class MultiPassQ(JointQ):
    """Bester et al., 2019: Q-value k sees only slice k. The K passes run as one batch."""

    def __init__(self, features: int, options: xuance.Hybrid) -> None:
        super().__init__(features, options)
        sizes = options.action_space.sizes
        own = torch.block_diag(*(torch.ones(1, size) for size in sizes))
        self.masks = nn.Buffer(torch.cat([torch.ones(len(sizes), features), own], 1), persistent=False)
        self.uses_batch_statistics = options.normalize == "BatchNorm"

    def forward(self, state: Tensor, params: Tensor) -> Tensor:
        passes = torch.cat([state, params], 1).unsqueeze(1) * self.masks
        weight = self.model.output.weight
        if self.training and self.uses_batch_statistics:  # Each pass has its own.
            hidden = torch.stack([self.model.hidden(x) for x in passes.unbind(1)], 1)
        else:
            hidden = self.model.hidden(passes.flatten(0, 1)).reshape(-1, weight.size(0), weight.size(1))
        return (hidden * weight).sum(2) + self.model.output.bias


class SplitQ(nn.Module):
    """A network for each choice, which sees only its own slice."""

    def __init__(self, features: int, options: xuance.Hybrid) -> None:
        super().__init__()
        self.sizes = list(options.action_space.sizes)
        self.models = nn.ModuleList(Stack(features + n, options.qnetwork_hidden_size, 1, options) for n in self.sizes)
        self.key_map = {f"models.{index}": f"{index}.model" for index in range(len(self.sizes))}

    def forward(self, state: Tensor, params: Tensor) -> Tensor:
        slices = params.split(self.sizes, 1)
        values: list[Tensor] = []
        for index, model in enumerate(self.models):
            values.append(model(torch.cat([state, slices[index]], 1)))
        return torch.cat(values, 1)


class Parameterised(WithTargets):
    """Parameters are the actor's own here. The deployed step maps [-1, 1] onto their bounds."""

    def __init__(self, options: xuance.Hybrid, make_q: Callable[[int, xuance.Hybrid], nn.Module]) -> None:
        super().__init__()
        features = math.prod(options.representation.input_shape)
        self.cast, self.squash = ToFloat(), activation(options.activation_action)
        self.conactor = Stack(features, options.conactor_hidden_size, sum(options.action_space.sizes), options)
        self.qnetwork = make_q(features, options)
        initialize(self, options)
        self.target_conactor, self.target_qnetwork = frozen_copy(self.conactor), frozen_copy(self.qnetwork)
        self.rule = ActionRule(
            activation=options.activation_action or "identity",
            rescale=True,
            sampling="epsilon_greedy",
            epsilon=options.epsilon,
        )
        self.output_names = ("q", "value")
        self.key_map = with_target_keys({"conactor": "conactor.model"})
        self.unused_keys = ("representation.", "target_representation.")

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        """`params` [B, P], `q` [B, K] at them, and the greedy choice as `action`."""
        params = self.con_action(obs)
        q = self.q_eval(obs, params)
        return {"params": params, "q": q, "action": q.argmax(1)}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        state = self._state(inputs["obs"])
        params = self.conactor(state)
        q = self.qnetwork(state, self.squash(params))
        made = {"scores": q, "params": params}
        if extras:
            made["q"], made["value"] = q, q.amax(1)
        return made

    def _state(self, obs: Tensor) -> Tensor:
        return self.cast(obs).flatten(1)

    def con_action(self, obs: Tensor) -> Tensor:
        return self.squash(self.conactor(self._state(obs)))

    def q_eval(self, obs: Tensor, params: Tensor) -> Tensor:
        return self.qnetwork(self._state(obs), params)

    def q_policy(self, obs: Tensor) -> Tensor:
        return self(obs)["q"]

    def target_action(self, obs: Tensor) -> Tensor:
        return self.squash(self.target_conactor(self._state(obs)))

    def q_target(self, obs: Tensor, params: Tensor) -> Tensor:
        return self.target_qnetwork(self._state(obs), params)


class Pdqn(Parameterised):
    def __init__(self, options: xuance.Hybrid) -> None:
        super().__init__(options, JointQ)

    def q_policy(self, obs: Tensor) -> Tensor:
        """As upstream, this family alone sums it to a scalar."""
        return super().q_policy(obs).sum()


class Mpdqn(Parameterised):
    def __init__(self, options: xuance.Hybrid) -> None:
        super().__init__(options, MultiPassQ)


class Spdqn(Parameterised):
    def __init__(self, options: xuance.Hybrid) -> None:
        super().__init__(options, SplitQ)
