"""rlpyt's LSTM models, which also read their last action and reward.

Inputs lead with [T, B], [B] or nothing: a lone axis is the batch. h and c are always [1, B, H].
"""

import torch
from torch import Tensor, nn

from policyport.models.blocks.actions import (
    CATEGORICAL_OUTPUTS,
    Choices,
    LogStd,
    action_encoder,
    action_view,
    mean_rule,
)
from policyport.models.blocks.distributions import Categorical
from policyport.models.blocks.layers import activation
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.stacks import Linear, dense, last_width, then
from policyport.models.families.rlpyt import GaussianNetwork, VectorNetwork, gaussian_outputs
from policyport.models.options import rlpyt
from policyport.models.options.base import ActionSpace
from policyport.models.step.views import View, recurrent_views


class FeedbackLstm(nn.Module):
    """An LSTM over [features, previous action, previous reward]."""

    def __init__(self, features: int, space: ActionSpace, size: int) -> None:
        super().__init__()
        self.encode = action_encoder(space)
        self.core = Recurrent("lstm", features + space.width + 1, size)
        self.key_map = {"core": ""}

    def step(self, features: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        parts = [features, self.encode(inputs["prev_actions"]), inputs["prev_rewards"].reshape(-1, 1)]
        return self.core(torch.cat(parts, 1), inputs["state_in_0"])

    def forward(
        self,
        features: Tensor,
        prev_action: Tensor | None,
        prev_reward: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`prev_action` is [..., A], one-hot for choices. Returns the output at each step, and the last h and c."""
        if prev_action is None or prev_reward is None:
            raise ValueError("A model with an LSTM needs prev_action and prev_reward.")
        if features.dim() > 3:
            raise ValueError("Observations may lead with [T, B], [B] or nothing.")
        x = torch.cat([features, prev_action.to(features.dtype), prev_reward.to(features.dtype).unsqueeze(-1)], -1)
        sequence = x if x.dim() == 3 else x.reshape(1, -1, x.size(-1))
        y, state = self.core.unroll(sequence, self.core.pack(h, c))
        return y if x.dim() == 3 else y[0] if x.dim() == 2 else y[0, 0], self.core.unpack(state)


def _views(space: ActionSpace, lstm: FeedbackLstm) -> dict[str, View]:
    previous = {"prev_actions": action_view(space), "prev_rewards": View("rewards", -1)}
    return recurrent_views(lstm.core.state_size) | previous


class GaussianLstm(GaussianNetwork):
    """The last layer gives the mean, the log standard deviation and the value, in that order."""

    def __init__(self, options: rlpyt.GaussianLstm) -> None:
        super().__init__(options)
        space = ActionSpace(type="box", n=options.action_size)
        self.mlp = dense(self.width, options.hidden_sizes, then(options.nonlinearity))
        self.lstm = FeedbackLstm(last_width(self.width, options.hidden_sizes), space, options.lstm_size)
        self.action_size, self.head = options.action_size, Linear(options.lstm_size, 2 * options.action_size + 1)
        self.history, self.key_map = _views(space, self.lstm), {"mlp": "mlp.model"}

    def forward(
        self, obs: Tensor, prev_action: Tensor, prev_reward: Tensor, h: Tensor | None = None, c: Tensor | None = None
    ) -> dict[str, Tensor]:
        y, made = self.lstm(self.mlp(self._input(obs)), prev_action, prev_reward, h, c)
        made.update(self._outputs(y))
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        y, state = self.lstm.step(self.mlp(self._input(inputs["obs"])), inputs)
        made = {"scores": self.head.rows(y, 0, self.action_size), "state_out_0": state}
        if extras:
            made.update(self._outputs(y))
        elif "noise" in inputs:
            made["log_std"] = self.head.rows(y, self.action_size, 2 * self.action_size)
        return made

    def _outputs(self, y: Tensor) -> dict[str, Tensor]:
        mu, log_std, value = self.head(y).split([self.action_size, self.action_size, 1], -1)
        return gaussian_outputs(mu, log_std, value)


class CategoricalLstm(VectorNetwork):
    """Before an episode the previous action is 0, which is encoded like any other."""

    def __init__(self, options: rlpyt.CategoricalLstm) -> None:
        super().__init__(options)
        space = options.choices(options.output_size)
        self.mlp = dense(self.width, options.hidden_sizes, then(options.nonlinearity))
        self.lstm = FeedbackLstm(last_width(self.width, options.hidden_sizes), space, options.lstm_size)
        self.pi, self.value = Linear(options.lstm_size, options.output_size), Linear(options.lstm_size, 1)
        self.choices, self.output_names = Choices(space), ("value", *CATEGORICAL_OUTPUTS)
        self.history, self.key_map = _views(space, self.lstm), {"mlp": "mlp.model"}

    def forward(
        self, obs: Tensor, prev_action: Tensor, prev_reward: Tensor, h: Tensor | None = None, c: Tensor | None = None
    ) -> dict[str, Tensor]:
        y, made = self.lstm(self.mlp(self._input(obs)), prev_action, prev_reward, h, c)
        made.update(self._heads(y, True))
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        y, state = self.lstm.step(self.mlp(self._input(inputs["obs"])), inputs)
        made = self._heads(y, extras)
        made["state_out_0"] = state
        return made

    def _heads(self, y: Tensor, extras: bool) -> dict[str, Tensor]:
        made = {"scores": self.pi(y)}
        if extras:
            made.update(self.choices.outputs(made["scores"]))
            made["value"] = self.value(y).squeeze(-1)
        return made

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical:
        return self.choices.distribution(self.choices(outputs["logits"]))


class ConstrainedGaussian(GaussianNetwork):
    """Also estimates the cost to come, `c_value` (Stooke et al., 2020)."""

    __constants__ = ("skips",)

    def __init__(self, options: rlpyt.ConstrainedGaussian) -> None:
        super().__init__(options)
        space, features = ActionSpace(type="box", n=options.action_size), last_width(self.width, options.hidden_sizes)
        self.body = dense(self.width, options.hidden_sizes, then(options.hidden_nonlinearity))
        self.lstm = None if options.lstm_size is None else FeedbackLstm(features, space, options.lstm_size)
        self.skips, width = options.lstm_skip, options.lstm_size or features
        self.mu, self.squash = Linear(width, options.action_size), activation(options.mu_nonlinearity)
        self.log_std = LogStd(options.action_size, initial=options.init_log_std)
        self.value, self.constraint = Linear(width, 1), Linear(width, 1) if options.constraint else None
        self.rule = mean_rule(options.mu_nonlinearity, options.rescale_actions)
        self.output_names += ("c_value",) * options.constraint
        self.history = {} if self.lstm is None else _views(space, self.lstm)
        self.key_map = {"body": "body.model", "mu": "mu.0"}

    def forward(
        self,
        obs: Tensor,
        prev_action: Tensor | None = None,
        prev_reward: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
    ) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        features = self.body(self._input(obs))
        if self.lstm is not None:
            y, made = self.lstm(features, prev_action, prev_reward, h, c)
            features = features + y if self.skips else y
        made.update(self._heads(features, True))
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        features = self.body(self._input(inputs["obs"]))
        if self.lstm is not None:
            y, made["state_out_0"] = self.lstm.step(features, inputs)
            features = features + y if self.skips else y
        made.update(self._heads(features, extras))
        return made

    def _heads(self, features: Tensor, extras: bool) -> dict[str, Tensor]:
        made = {"scores": self.mu(features), "log_std": self.log_std()}
        if extras:
            made.update(gaussian_outputs(self.squash(made["scores"]), made["log_std"], self.value(features)))
            if self.constraint is not None:
                made["c_value"] = self.constraint(features).squeeze(-1)
        return made
