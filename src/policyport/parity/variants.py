"""Networks that differ from a policy by one usual mistake. A faulty file that agrees with one has that mistake."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from policyport.models.blocks.layers import ACTIVATIONS, Normalizer
from policyport.models.blocks.recurrent import Cell
from policyport.models.step.policy import Policy

_NAMES = {kind: name for name, kind in ACTIVATIONS.items() if name != "identity"}


def variants_of(policy: Policy) -> Iterator[tuple[str, Policy]]:
    counts = Counter(type(module) for module in policy.network.modules() if type(module) in _NAMES)
    for own, _ in counts.most_common(1):
        for name, other in ACTIVATIONS.items():
            if other is not own:
                cause = f"the activation is {name}, and should be {_NAMES[own]}"
                yield cause, with_activation(policy, own, other)
    if any(isinstance(module, Cell) and module.kind == "gru" for module in policy.modules()):
        cause = "the GRU resets before its linear layer, and torch's resets after it: ONNX needs linear_before_reset=1"
        yield cause, with_early_reset(policy)
    if any(isinstance(module, Normalizer) and (module.split_mean or module.float64) for module in policy.modules()):
        cause = "the normaliser's mean is rounded to float32, which a nearly constant feature magnifies"
        yield cause, with_rounded_mean(policy)


def with_activation(policy: Policy, own: type[nn.Module], other: type[nn.Module]) -> Policy:
    changed = policy.deployed()
    for module in list(changed.network.modules()):
        for name, child in module._modules.items():
            if type(child) is own:
                setattr(module, name, other())
    return changed


def with_rounded_mean(policy: Policy) -> Policy:
    changed = policy.deployed()
    for module in changed.modules():
        if isinstance(module, Normalizer):
            module.mean_high.copy_(module.mean_high.float())
            module.mean_low.zero_()
    return changed


def with_early_reset(policy: Policy) -> Policy:
    changed = policy.deployed()
    for module in changed.modules():
        if isinstance(module, Cell):
            module.__class__ = _EarlyResetCell
    return changed


class _EarlyResetCell(Cell):
    """The GRU of Cho et al. (2014), which is ONNX's default."""

    def _gru(self, x: Tensor, h: Tensor) -> Tensor:
        sizes = [2 * self.hidden_size, self.hidden_size]
        x_gates, x_new = functional.linear(x, self.weight_ih, self.bias_ih).split(sizes, 1)
        weights, biases = self.weight_hh.split(sizes), self.bias_hh.split(sizes)
        reset, update = torch.sigmoid(x_gates + functional.linear(h, weights[0], biases[0])).chunk(2, 1)
        new = torch.tanh(x_new + functional.linear(reset * h, weights[1], biases[1]))
        return new + update * (h - new)
