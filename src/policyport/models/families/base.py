"""What every family's network has."""

import copy
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.models.network import Network
from policyport.models.step.views import View


class FamilyNetwork(Network):
    """A subclass declares what the step needs to know by setting these attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.rule = ActionRule()
        self.output_names: tuple[str, ...] = ()
        self.history: dict[str, View] = {}
        # Upstream's name for each submodule or weight that it names differently. Submodules may have their own.
        self.key_map: dict[str, str] = {}
        # The starts of upstream keys that no output depends on, and the keys that a state_dict may lack.
        self.unused_keys: tuple[str, ...] = ()
        self.optional_keys: tuple[str, ...] = ()

    def views(self) -> dict[str, View]:
        return dict(self.history)

    def action_rule(self) -> ActionRule:
        return self.rule

    def extra_outputs(self) -> tuple[str, ...]:
        return self.output_names

    def adapted_to(self, keys: Collection[str]) -> AbstractContextManager[object]:
        """Take the form that weights with these keys were trained in, and go back if loading them fails."""
        return nullcontext()


class WithTargets(FamilyNetwork):
    """A network in which each submodule `target_<name>` is a frozen copy that follows `<name>`."""

    def copy_target(self) -> None:
        for name, target in self._targets().items():
            target.load_state_dict(self.get_submodule(name).state_dict())

    @torch.no_grad()
    def soft_update(self, tau: float = 0.005) -> None:
        """Move the targets' weights this fraction of the way. Batch-norm statistics are copied whole."""
        if not 0 <= tau <= 1:
            raise InputError(f"tau is {tau}. Use a fraction from 0 to 1.")
        for name, target in self._targets().items():
            source = self.get_submodule(name)
            for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
                ours.lerp_(theirs, tau)
            for statistic, newest in zip(target.buffers(), source.buffers(), strict=True):
                statistic.copy_(newest)

    def _targets(self) -> dict[str, nn.Module]:
        return {name.removeprefix("target_"): x for name, x in self.named_children() if name.startswith("target_")}


def frozen_copy[Part: nn.Module](part: Part) -> Part:
    return copy.deepcopy(part).requires_grad_(False)


def with_target_keys(key_map: dict[str, str]) -> dict[str, str]:
    """For an upstream that also names its copies by the prefix `target_`."""
    return key_map | {f"target_{ours}": f"target_{theirs}" for ours, theirs in key_map.items()}
