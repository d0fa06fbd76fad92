"""What a network's scores mean in an action space, and how it reads its own earlier actions."""

import math

import torch
from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.models.blocks.distributions import Categorical
from policyport.models.blocks.layers import OneHot, Reshape, ToFloat
from policyport.models.options.base import ActionSpace
from policyport.models.step.views import View

GAUSSIAN_OUTPUTS = ("mu", "log_std")
CATEGORICAL_OUTPUTS = ("logits", "probs")


class Choices(nn.Module):
    """Logits [..., N] -> log-probabilities, normalised within each choice. A bit has one logit and two of those."""

    __constants__ = ("single", "bits")

    def __init__(self, space: ActionSpace) -> None:
        super().__init__()
        self.single, self.bits = space.type == "discrete", space.type == "multi_binary"
        self.blocks = [2] * space.width if self.bits else list(space.nvec or [space.width])

    def forward(self, logits: Tensor) -> Tensor:
        if self.single:
            return logits.log_softmax(-1)
        if self.bits:
            return torch.stack([torch.zeros_like(logits), logits], -1).log_softmax(-1).flatten(-2)
        return torch.cat([block.log_softmax(-1) for block in logits.split(self.blocks, -1)], -1)

    def outputs(self, logits: Tensor) -> dict[str, Tensor]:
        return {"logits": logits, "probs": logits.softmax(-1) if self.single else self.forward(logits).exp()}

    def distribution(self, log_probs: Tensor) -> Categorical:
        return Categorical(log_probs, None if self.single else self.blocks)


def choices_of(space: ActionSpace) -> Choices | None:
    return None if space.type == "box" else Choices(space)


def policy_outputs(space: ActionSpace) -> tuple[str, ...]:
    return GAUSSIAN_OUTPUTS if space.type == "box" else CATEGORICAL_OUTPUTS


class LogStd(nn.Module):
    """A learned log standard deviation that ignores the observation, with `min_std` added to its exponential."""

    __constants__ = ("min_std",)

    def __init__(self, *shape: int, initial: float = 0.0, min_std: float = 0.0) -> None:
        super().__init__()
        self.min_std = min_std
        start = initial + math.log1p(-min_std * math.exp(-initial)) if min_std else initial
        self.value = nn.Parameter(torch.full(shape, start))
        self.key_map = {"value": ""}

    def forward(self) -> Tensor:
        return torch.log(self.value.exp() + self.min_std) if self.min_std > 0 else self.value


def mean_rule(activation: str | None, rescales: bool) -> ActionRule:
    """A mean that leaves a tanh is rescaled to the bounds. Any other is only clipped."""
    return ActionRule(activation=activation or "identity", rescale=rescales and activation == "tanh")


def action_encoder(space: ActionSpace) -> nn.Module:
    """N actions -> [N, space.width]: one-hot codes for choices, the values themselves for a Box or bits."""
    if space.type in ("discrete", "multi_discrete"):
        return OneHot(space.nvec or [space.width])
    return nn.Sequential(ToFloat(), Reshape([space.width]))


def action_view(space: ActionSpace, shift: int | str = -1, acts: bool = True) -> View:
    shape = [] if space.type == "discrete" else [len(space.nvec) or space.width]
    dtype = "float32" if space.type == "box" else "int64"
    return View("actions", shift, shape, used_for_compute_actions=acts, dtype=dtype)
