"""rsl_rl's output distributions: what the last layer means, and what the greedy action is."""

import math
from typing import Any

import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.importers.actor import Head, action_box, affine, constant, halves
from policyport.importers.settings import RunSettings
from policyport.importers.state_dict import StateDict
from policyport.models.blocks.routing import Log, Share

_GAUSSIAN, _STATE_DEPENDENT, _SQUASHED, _BETA = DISTRIBUTIONS = tuple(
    f"{kind}Distribution" for kind in ("Gaussian", "HeteroscedasticGaussian", "SquashedGaussian", "Beta")
)
_NOISE_KEYS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_SMALLEST_STD = 1e-6
_GREEDY_ONLY = ActionRule(sampling="none")
_Range = tuple[float, float]


class HeadReader:
    def __init__(
        self, weights: StateDict, run: RunSettings, section: str, given: spaces.Space | None, clip: float | None
    ):
        """`section` is the network's part of agent.yaml. `given` and `clip` bound the action."""
        self.weights, self.run, self.section, self.given, self.clip = weights, run, section, given, clip
        self.noise_key = next((key for key in _NOISE_KEYS if key in weights), None)

    def read(self, last: nn.Linear, distribution: str | None) -> Head:
        key = f"{self.section}.distribution_cfg.class_name"
        kind = self.run.require_known("distribution", distribution, key, DISTRIBUTIONS, "--distribution")
        readers = {_GAUSSIAN: self._gaussian, _STATE_DEPENDENT: self._state_dependent, _SQUASHED: self._squashed}
        return readers.get(kind or self._unnamed_kind(), self._beta)(last)

    def _unnamed_kind(self) -> str:
        if self.noise_key is not None:
            return _GAUSSIAN
        if "distribution.range_scale" in self.weights:
            return _SQUASHED
        if self.run.get(self.section) is None:
            raise InputError(
                f"{self.weights.label} has no noise parameter, so its last layer gives either the actions or two "
                f"numbers for each. Name the run's agent.yaml with --config, or give --distribution as one of: "
                f"{', '.join(DISTRIBUTIONS)}."
            )
        key = f"{self.section}.state_dependent_std"
        return _STATE_DEPENDENT if self.run.choose("state_dependent_std", None, key, kind=bool) else _GAUSSIAN

    def _gaussian(self, last: nn.Linear) -> Head:
        space = self._space(last.out_features)
        if self.noise_key is None:
            return Head(last, space, _GREEDY_ONLY)
        noise = self.weights.take(self.noise_key, last.out_features)
        std = noise.exp() if "log" in self.noise_key else noise
        return Head(last, space, log_std=constant(std.clamp(*self._std_range((0, 1e6))).log()))

    def _state_dependent(self, last: nn.Linear) -> Head:
        mean, spread = halves(last)
        kind = self._setting("std_type", str) or self.run.get(f"{self.section}.noise_std_type", str)
        low, high = self._std_range((0, 1e6))
        if kind == "log":
            log_std = nn.Sequential(spread, nn.Hardtanh(math.log(low), math.log(high)))
        else:
            log_std = nn.Sequential(spread, nn.Hardtanh(low, high), Log())
        if kind is None and self.run.get(self.section) is None:
            return Head(mean, self._space(mean.out_features), _GREEDY_ONLY)
        return Head(mean, self._space(mean.out_features), log_std=log_std)

    def _squashed(self, last: nn.Linear) -> Head:
        mean, spread = halves(last)
        size, keys = mean.out_features, ("distribution.range_scale", "distribution.range_offset")
        scale, offset = (self.weights.take(key, *[size] * (self.weights.rank(key) or 0)) for key in keys)
        own = spaces.Box.between((offset - scale).numpy(), (offset + scale).numpy(), (size,))
        (low, high), (lowest, highest) = own.bounds(), self._space(size).bounds()
        if (low < lowest.ravel()).any() or (high > highest.ravel()).any():
            # The step has one pair of bounds, so the clip takes them and the squash moves into the network.
            return Head(nn.Sequential(mean, nn.Tanh(), affine(size, scale, offset)), self._space(size), _GREEDY_ONLY)
        least, most = map(math.log, self._std_range((math.exp(-5), math.exp(2))))
        log_std = nn.Sequential(spread, nn.Tanh(), affine(size, (most - least) / 2, (most + least) / 2))
        return Head(mean, own, ActionRule(squash=True, rescale=True), log_std)

    def _beta(self, last: nn.Linear) -> Head:
        size = halves(last)[0].out_features
        low, high = self.run.note("action_range", self._setting("action_range", _Range) or (-1, 1), "the distribution")
        scores = nn.Sequential(last, nn.Softplus(), Share(), affine(size, high - low, low))
        return Head(scores, self._space(size), _GREEDY_ONLY)

    def _space(self, size: int) -> spaces.Box:
        return action_box(self.given, size, self.clip)

    def _setting(self, name: str, kind: Any) -> Any:
        return self.run.get(f"{self.section}.distribution_cfg.{name}", kind)

    def _std_range(self, usual: _Range) -> _Range:
        low, high = self._setting("std_range", _Range) or usual
        low = max(low, _SMALLEST_STD)
        return low, min(max(high, low * (1 + 1e-6)), torch.finfo().max)
