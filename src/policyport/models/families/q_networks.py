"""XuanCe's Q-networks: a representation, a head, and a target copy of each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from policyport.contract.actions import ActionRule
from policyport.models.blocks.representations import Representation, Stack, initialize
from policyport.models.families.base import WithTargets, frozen_copy
from policyport.models.options import xuance


class QHead(nn.Module):
    """features -> `q` [B, A], and whatever else the family has. `scores` is the least work that ranks actions."""

    def __init__(self, inputs: int, options: xuance.Dqn, per_action: int = 1) -> None:
        super().__init__()
        self.model = Stack(inputs, options.hidden_size, options.action_space.width * per_action, options)
        self.shape = [-1, options.action_space.width, per_action]

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"q": self.model(features)}

    def scores(self, features: Tensor) -> Tensor:
        return self.model(features)


class DuelingHead(nn.Module):
    """Wang et al., 2016. The value and the mean shift all actions alike, so advantages alone rank them."""

    def __init__(self, inputs: int, options: xuance.Dqn) -> None:
        super().__init__()
        halves = [size // 2 for size in options.hidden_size]
        self.v_model = Stack(inputs, halves, 1, options)
        self.a_model = Stack(inputs, halves, options.action_space.width, options)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        advantages = self.a_model(features)
        return {"q": self.v_model(features) + (advantages - advantages.mean(1, keepdim=True))}

    def scores(self, features: Tensor) -> Tensor:
        return self.a_model(features)


class QuantileHead(QHead):
    """Dabney et al., 2018: `z` [B, A, N] holds quantiles of the return."""

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        z = self.model(features).reshape(self.shape)
        return {"q": z.mean(2), "z": z}

    def scores(self, features: Tensor) -> Tensor:
        # The mean of linear outputs is linear. Exporting averages the weights once, for a layer N times smaller.
        weight = self.model.output.weight.unflatten(0, self.shape[1:]).mean(1)
        bias = self.model.output.bias.reshape(self.shape[1:]).mean(1)
        return functional.linear(self.model.hidden(features), weight, bias)


class AtomHead(QHead):
    """Bellemare et al., 2017: `z` [B, A, N] holds the probabilities of the returns in `supports`."""

    def __init__(self, inputs: int, options: xuance.C51) -> None:
        super().__init__(inputs, options, options.atom_num)
        self.supports = nn.Buffer(torch.linspace(options.v_min, options.v_max, options.atom_num))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        z = self.model(features).reshape(self.shape).softmax(2)
        return {"q": z @ self.supports, "z": z}

    def scores(self, features: Tensor) -> Tensor:
        return self.forward(features)["q"]


class QNetwork(WithTargets):
    """`forward` and `target` give `features`, the greedy `action`, `q` and, for distributions of returns, `z`."""

    def __init__(self, options: xuance.Dqn, make_head: Callable[[int], nn.Module], letter: str = "Q") -> None:
        super().__init__()
        self.representation = Representation(options)
        self.head: Any = make_head(self.representation.width)
        stacks: list[Stack] = [part for part in self.head.children() if isinstance(part, Stack)]
        for stack in stacks:
            # Upstream leaves these two families' output layers as torch made them.
            initialize(stack.hidden if isinstance(self.head, DuelingHead | QuantileHead) else stack, options)
        self.target_representation, self.target_head = frozen_copy(self.representation), frozen_copy(self.head)
        self.rule = ActionRule(sampling="epsilon_greedy", epsilon=options.epsilon)
        self.output_names = ("q", "value", "features") + ("z",) * (letter == "Z")
        self.key_map = {"head": f"eval_{letter}head", "target_head": f"target_{letter}head"}

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        features = self.representation(obs)
        return _with_action(features, self.head(features))

    def target(self, obs: Tensor) -> dict[str, Tensor]:
        features = self.target_representation(obs)
        return _with_action(features, self.target_head(features))

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        features = self.representation(inputs["obs"])
        made = {"scores": self.head.scores(features)}
        if extras:
            made.update(self.head(features))
            made["features"], made["value"] = features, made["q"].amax(1)
        return made


def _with_action(features: Tensor, from_head: dict[str, Tensor]) -> dict[str, Tensor]:
    from_head["features"], from_head["action"] = features, from_head["q"].argmax(1)
    return from_head


class Dqn(QNetwork):
    def __init__(self, options: xuance.Dqn) -> None:
        super().__init__(options, lambda inputs: QHead(inputs, options))


class DuelingDqn(QNetwork):
    def __init__(self, options: xuance.DuelingDqn) -> None:
        super().__init__(options, lambda inputs: DuelingHead(inputs, options))


class QrDqn(QNetwork):
    def __init__(self, options: xuance.QrDqn) -> None:
        super().__init__(options, lambda inputs: QuantileHead(inputs, options, options.quantile_num), "Z")


class C51(QNetwork):
    def __init__(self, options: xuance.C51) -> None:
        super().__init__(options, lambda inputs: AtomHead(inputs, options), "Z")
        self.key_map |= {"head.supports": "supports", "target_head.supports": "supports"}
        self.optional_keys = ("supports",)

    def deltaz(self) -> float:
        supports = self.head.supports
        return float(supports[-1] - supports[0]) / (len(supports) - 1)


def _never_scripted[Method: Callable[..., Any]](method: Method) -> Method:
    unused = getattr(getattr(torch, "jit", None), "unused", None)
    return method if unused is None else unused(method)


class NoisyDqn(Dqn):
    """Each call of `forward` or `target` adds fresh noise to a copy of the head's weights. `act` adds none.

    The scale is set, not learned: this is not NoisyNet.
    """

    def __init__(self, options: xuance.NoisyDqn) -> None:
        super().__init__(options)
        self.noise_scale = options.noise_scale

    def update_noise(self, scale: float) -> None:
        self.noise_scale = scale

    @_never_scripted
    def forward(self, obs: Tensor, noise: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """`noise`, by the names of `head`'s parameters, is added as it is instead of a draw."""
        return self._perturbed(self.representation(obs), self.head, noise)

    def target(self, obs: Tensor, noise: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        return self._perturbed(self.target_representation(obs), self.target_head, noise)

    def _perturbed(self, features: Tensor, head: nn.Module, noise: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        weights = dict(head.named_parameters())
        if noise is None:
            noise = {name: self.noise_scale * torch.randn_like(x) for name, x in weights.items() if self.noise_scale}
        perturbed = {name: weights[name] + shift for name, shift in noise.items()}
        return _with_action(features, torch.func.functional_call(head, perturbed, features))
