"""Action heads: a network's scores -> the action that `env.step` takes, greedy or sampled.

Each head returns the ports that it owns, `scores`, and the `actions` column that views remember.
"""

import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule, StepOptions
from policyport.contract.errors import InputError
from policyport.models.blocks.layers import activation


def gumbel(noise: Tensor) -> Tensor:
    """Standard normals [B, 2N] -> standard Gumbel values [B, N], up to a shared constant.

    The sum of two squared normals is exponential. Unlike the normal CDF, this keeps its precision in the tails.
    """
    first, second = (noise * noise).chunk(2, 1)
    return -torch.log((first + second).clamp(min=1e-12))


class Bounds(nn.Module):
    """Rescale from [-1, 1] if asked, then clip: some runtimes' tanh exceeds 1."""

    __constants__ = ("scales", "shifts", "uniform", "bounded", "lowest", "highest")

    def __init__(self, low: NDArray[np.float64], high: NDArray[np.float64], rescale: bool) -> None:
        super().__init__()
        low, high = _inward(low.ravel(), np.inf), _inward(high.ravel(), -np.inf)
        largest = float(np.finfo(np.float32).max)
        rescaled = rescale & (low > -largest) & (high < largest)
        scale, shift = np.where(rescaled, (high - low) / 2, 1.0), np.where(rescaled, (high + low) / 2, 0.0)
        self.scale, self.shift, self.low, self.high = (
            nn.Buffer(torch.tensor(x, dtype=torch.float32), persistent=False) for x in (scale, shift, low, high)
        )
        self.gain = float(scale.max())
        self.scales, self.shifts = bool((scale != 1).any()), bool(shift.any())
        self.lowest, self.highest = float(low.min()), float(high.max())
        self.uniform = bool((low == self.lowest).all() and (high == self.highest).all())
        self.bounded = bool((low > -largest).any() or (high < largest).any())

    def forward(self, x: Tensor) -> Tensor:
        if self.scales:
            x = x * self.scale
        if self.shifts:
            x = x + self.shift
        if not self.bounded:
            return x
        if self.uniform:
            return x.clamp(self.lowest, self.highest)
        return torch.minimum(torch.maximum(x, self.low), self.high)


def _inward(bound: NDArray[np.float64], inside: float) -> NDArray[np.float64]:
    """The nearest finite float32 values that a float64 space still contains."""
    largest = float(np.finfo(np.float32).max)
    bound = bound.clip(-largest, largest)
    rounded = bound.astype(np.float32)
    outside = rounded < bound if inside > 0 else rounded > bound
    rounded[outside] = np.nextafter(rounded[outside], np.float32(inside))
    return rounded.astype(np.float64)


class ContinuousHead(nn.Module):
    __constants__ = ("sample", "noise_in_scores", "squash", "feeds_back_raw", "flat")

    def __init__(self, space: spaces.Box, rule: ActionRule, options: StepOptions) -> None:
        super().__init__()
        if options.mask:
            raise InputError("Masks apply to discrete actions, and this policy's are continuous. Drop the mask.")
        self.activation = activation(rule.activation)
        self.bounds = Bounds(*space.bounds(), rule.rescale)
        self.sample, self.squash, self.feeds_back_raw = options.sample, rule.squash, rule.feedback == "raw"
        self.noise_in_scores = isinstance(self.activation, nn.Identity)
        self.noise_size = space.size if options.sample else 0
        self.action_shape, self.flat = [-1, *space.shape], len(space.shape) == 1
        self.remembered_shape = [space.size]

    def forward(self, made: dict[str, Tensor], ports: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = made["scores"]
        raw = self.activation(scores)
        if self.sample:
            raw = raw + made["log_std"].exp() * ports["noise"]
            if self.noise_in_scores:
                scores = raw
        if self.squash:
            raw = torch.tanh(raw)
        ready = self.bounds(raw)
        action = ready if self.flat else ready.reshape(self.action_shape)
        return {"action": action, "scores": scores, "actions": raw if self.feeds_back_raw else ready}


class DiscreteHead(nn.Module):
    """An argmax over each block of scores. A bit is a block of two, so masks and ties work the same for all."""

    __constants__ = ("draws", "explores", "masked", "expands_bits", "single", "even", "offset", "threshold")

    def __init__(self, space: spaces.Countable, rule: ActionRule, options: StepOptions) -> None:
        super().__init__()
        choices, start = spaces.categories(space)
        self.choices, self.total = list(choices), sum(choices)
        self.single, self.even = isinstance(space, spaces.Discrete), len(set(choices)) == 1
        self.expands_bits = isinstance(space, spaces.MultiBinary) and not rule.paired_bits
        self.masked = options.mask
        self.explores = options.sample and rule.sampling == "epsilon_greedy"
        self.draws = options.sample and not self.explores
        self.noise_size = self.total + 1 if self.explores else 2 * self.total if self.draws else 0
        self.threshold = _normal_threshold(rule.epsilon)
        self.offset = any(start)
        self.start = nn.Buffer(torch.tensor(start).reshape(space.shape), persistent=False)
        self.action_shape = [-1, *space.shape]
        self.remembered_shape = list(space.shape)

    def forward(self, made: dict[str, Tensor], ports: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = made["scores"]
        if self.expands_bits:
            scores = torch.stack([torch.zeros_like(scores), scores], 2).flatten(1)
        if self.draws:
            scores = scores + gumbel(ports["noise"])
        if self.explores:
            # The argmax of independent noise is a uniform choice, among the allowed actions too.
            random_scores, coin = ports["noise"].split([self.total, 1], 1)
            scores = torch.where(coin > self.threshold, random_scores, scores)
        index = self._argmax(torch.where(ports["mask"], scores, -3e38) if self.masked else scores)
        return {"action": index + self.start if self.offset else index, "scores": scores, "actions": index}

    def _argmax(self, scores: Tensor) -> Tensor:
        if self.single:
            return scores.argmax(1)
        if self.even:
            index = scores.reshape(-1, len(self.choices), self.choices[0]).argmax(2)
        else:
            index = torch.cat([block.argmax(1, keepdim=True) for block in scores.split(self.choices, 1)], 1)
        return index.reshape(self.action_shape)


def _normal_threshold(epsilon: float) -> float:
    """The float32 value that a standard normal exceeds with probability epsilon."""
    if not 0 <= epsilon <= 1:
        raise InputError(f"epsilon is {epsilon}. Use a probability from 0 to 1.")
    exact = -NormalDist().inv_cdf(epsilon) if 0 < epsilon < 1 else math.copysign(1e30, 0.5 - epsilon)
    return float(np.float32(exact))


class HybridHead(nn.Module):
    """A discrete choice, and the parameters of every choice side by side."""

    def __init__(self, space: spaces.Tuple, rule: ActionRule, options: StepOptions) -> None:
        super().__init__()
        choice, boxes = spaces.hybrid_parts(space)
        low, high = (np.concatenate([box.bounds()[side].ravel() for box in boxes]) for side in (0, 1))
        self.choice = DiscreteHead(choice, rule, options)
        self.activation = activation(rule.activation)
        self.bounds = Bounds(low, high, rule.rescale)
        self.choices, self.noise_size = self.choice.choices, self.choice.noise_size
        self.remembered_shape = self.choice.remembered_shape

    def forward(self, made: dict[str, Tensor], ports: dict[str, Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = self.choice(made, ports)
        results["action_params"] = self.bounds(self.activation(made["params"]))
        return results


Head = ContinuousHead | DiscreteHead | HybridHead


def make_head(space: spaces.Space, rule: ActionRule, options: StepOptions) -> Head:
    if options.sample and rule.sampling == "none":
        raise InputError("This policy is deterministic: it has no distribution to sample. Export it greedy.")
    if isinstance(space, spaces.Box):
        return ContinuousHead(space, rule, options)
    if isinstance(space, spaces.Tuple):
        return HybridHead(space, rule, options)
    if isinstance(space, spaces.Dict):
        raise InputError(
            "Dict actions are not supported. Use Box, Discrete, MultiDiscrete, MultiBinary or a hybrid Tuple."
        )
    return DiscreteHead(space, rule, options)
