"""The hidden layers that Stable-Baselines3's `create_mlp` makes, rebuilt from their weights."""

from typing import Any

import numpy as np
from torch import nn

from policyport.contract.errors import InputError
from policyport.importers.readers.inert import plain
from policyport.importers.readers.limits import brief
from policyport.importers.sb3.model import Model


class Hidden:
    """A stack of layers that grows as saved `nn.Sequential`s are read onto it."""

    def __init__(self, model: Model, width: int) -> None:
        self.model, self.width = model, width
        self.layers: list[nn.Module] = []

    def read(self, prefix: str) -> "Hidden":
        """Every Linear of the sequence, each with its activation."""
        index = 0
        while f"{prefix}.{index}.weight" in self.model.weights:
            index = self._dense(prefix, index)
        return self

    def read_to_output(self, prefix: str, outputs: int) -> nn.Linear:
        """Read all but the sequence's last Linear, which has no activation, and return that one."""
        index = 0
        while f"{prefix}.{index + 2}.weight" in self.model.weights:
            index = self._dense(prefix, index)
        return self.output(f"{prefix}.{index}", outputs)

    def read_renormalized(self, prefix: str) -> "Hidden":
        """CrossQ's: a BatchRenorm before every Linear and after the last. When acting it is a plain BatchNorm."""
        weights, index = self.model.weights, 0
        while f"{prefix}.{index}.ra_mean" in weights:
            norm = nn.BatchNorm1d(self.width, eps=self.model.arguments.get("batch_norm_eps", 0.001))
            names = {"running_mean": "ra_mean", "running_var": "ra_var", "weight": "scale", "bias": "bias"}
            for ours, theirs in names.items():
                norm.state_dict()[ours].copy_(weights.take(f"{prefix}.{index}.{theirs}", self.width))
            weights.skip(f"{prefix}.{index}.steps")
            self.layers.append(norm)
            if f"{prefix}.{index + 1}.weight" not in weights:
                return self
            index = self._dense(prefix, index + 1)
        if index:
            weights.take(f"{prefix}.{index}.ra_mean", self.width)  # Reports the missing last one.
        return self

    def output(self, prefix: str, outputs: int) -> nn.Linear:
        arguments, linear_policy = self.model.arguments, not self.model.kind.hidden_sizes
        return self.model.weights.linear(
            prefix, self.width, outputs, bool(arguments.get("with_bias", not linear_policy))
        )

    def _dense(self, prefix: str, index: int) -> int:
        model = self.model
        linear = model.weights.linear(f"{prefix}.{index}", self.width, None, bool(model.arguments.get("with_bias", 1)))
        self.layers += [linear, model.weights.fill(model.activation(), f"{prefix}.{index + 1}")]
        self.width = linear.out_features
        return index + 2

    def require_recorded_sizes(self, reads_images: bool) -> None:
        """A layer lost from between two of one width would otherwise go unnoticed."""
        found = [layer.out_features for layer in self.layers if isinstance(layer, nn.Linear)]
        recorded = self.model.arguments.get("net_arch")
        expected = [list(self.model.kind.hidden_sizes) if recorded is None else _actor_sizes(recorded)]
        if recorded is None and reads_images:
            expected += [[], [256, 256]]  # The default behind a CNN differs by algorithm and by release.
        if found not in expected:
            raise InputError(
                f"{self.model.weights.label} holds hidden layers of {brief(found)}, but the model's net_arch calls "
                f"for {brief(expected[0])}. Check that the files are all from one run."
            )


def _actor_sizes(net_arch: Any) -> list[Any]:
    """Sizes, or dict(pi=sizes, ...), or before 1.8 the sizes of shared layers followed by such a dict."""
    sizes: list[Any] = []
    for part in [net_arch] if isinstance(net_arch, dict) else net_arch:
        part = plain(part)
        own = plain(part.get("pi", [])) if isinstance(part, dict) else [part]
        sizes += own if isinstance(own, list | tuple) else [own]
    return [int(size) if isinstance(size, int | np.integer) else brief(size) for size in sizes]
