"""The network that importers fill with a checkpoint's own layers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.models.blocks.layers import Normalizer
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.routing import Bypassed
from policyport.models.network import Network, Statistics
from policyport.models.step.encoder import Encoder
from policyport.models.step.views import View, recurrent_views


class Constant(nn.Module):
    """A learned row that ignores its input, such as a state-independent log standard deviation."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.value = nn.Parameter(torch.zeros(1, size))

    def forward(self, x: Tensor) -> Tensor:
        return self.value.expand(x.size(0), -1)


class StateDependentLogStd(nn.Module):
    """gSDE (Raffin et al. 2021): `variance` maps the squared features to each action's variance."""

    def __init__(self, variance: nn.Module) -> None:
        super().__init__()
        self.variance = variance

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * torch.log(self.variance(x * x))


class Chain(Network):
    """features -> optional recurrent core -> trunk -> scores.

    `features` is a joined Encoder over observation columns and `history` views. `log_std` and each of the
    named `heads` read the trunk's output. `critic` reads the trunk's input, and gives the output `value`.
    """

    def __init__(
        self,
        features: Encoder,
        core: Recurrent | Bypassed | None,
        trunk: nn.Module,
        scores: nn.Module,
        rule: ActionRule,
        log_std: nn.Module | None = None,
        heads: Mapping[str, nn.Module] | None = None,
        history: Mapping[str, View] | None = None,
        critic: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.features, self.core, self.trunk, self.scores = features, core, trunk, scores
        self.log_std, self.heads, self.critic = log_std, nn.ModuleDict(heads), critic
        self.rule, self.history = rule, dict(history or {})

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        x = self.features(inputs)["obs"]
        if self.core is not None:
            x, state = self.core(x, inputs["state_in_0"])
            made["state_out_0"] = state
        if extras and self.critic is not None:
            made["value"] = self.critic(x)
        x = self.trunk(x)
        made["scores"] = self.scores(x)
        if self.log_std is not None:
            made["log_std"] = self.log_std(x)
        if extras:
            for name, head in self.heads.items():
                made[name] = head(x)
        return made

    def views(self) -> dict[str, View]:
        return self.history | ({} if self.core is None else recurrent_views(self.core.state_size))

    def action_rule(self) -> ActionRule:
        return self.rule

    def extra_outputs(self) -> tuple[str, ...]:
        return tuple(self.heads) + ("value",) * (self.critic is not None)

    def statistics(self) -> Statistics | None:
        return next((x.statistics() for x in self.features.modules() if isinstance(x, Normalizer)), None)
