"""RLlib's recurrent models. Sequences are [B, T, ...], and h and c are [B, H]."""

import math

from torch import Tensor, nn

from policyport.models.blocks import initializers
from policyport.models.blocks.actions import action_encoder, action_view, choices_of, policy_outputs
from policyport.models.blocks.distributions import Categorical, Gaussian, SquashedGaussian
from policyport.models.blocks.layers import ToFloat
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.stacks import Linear, dense, last_width, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.options import rllib
from policyport.models.options.base import ActionSpace
from policyport.models.step.history import join
from policyport.models.step.views import View, recurrent_views


class LogitsHead(nn.Module):
    """RLlib's `logits`: a block for each choice, or a Box's means and then their log standard deviations."""

    __constants__ = ("clips_log_std",)

    def __init__(self, inputs: int, space: ActionSpace, clips_log_std: bool = False) -> None:
        super().__init__()
        self.linear, self.choices = Linear(inputs, rllib.logit_count(space)), choices_of(space)
        self.size, self.clips_log_std, self.key_map = space.width, clips_log_std, {"linear": ""}

    def forward(self, y: Tensor) -> dict[str, Tensor]:
        made = {"logits": self.linear(y)}
        if self.choices is None:
            mu, log_std = made["logits"].chunk(2, -1)
            made["mu"], made["log_std"] = mu, self._clipped(log_std)
        else:
            made.update(self.choices.outputs(made["logits"]))
        return made

    def act(self, y: Tensor, samples: bool, extras: bool) -> dict[str, Tensor]:
        made = {"scores": self.linear(y) if self.choices is not None else self.linear.rows(y, 0, self.size)}
        if extras:
            made.update(self.forward(y))
        elif samples and self.choices is None:
            made["log_std"] = self._clipped(self.linear.rows(y, self.size, 2 * self.size))
        return made

    def _clipped(self, log_std: Tensor) -> Tensor:
        return log_std.clamp(-5.0, 2.0) if self.clips_log_std else log_std

    def distribution(self, logits: Tensor) -> Categorical | Gaussian:
        return (
            Gaussian(*logits.chunk(2, -1)) if self.choices is None else self.choices.distribution(self.choices(logits))
        )


def logits_outputs(space: ActionSpace) -> tuple[str, ...]:
    return tuple(dict.fromkeys(("logits", *policy_outputs(space))))


class LstmBody(nn.Module):
    """Hidden layers, then an LSTM over their output and, if asked, the previous action and reward."""

    __constants__ = ("reads_action", "reads_reward")

    def __init__(self, inputs: int, space: ActionSpace, config: rllib.LstmConfig) -> None:
        super().__init__()
        self.cast, self.encode = ToFloat(), action_encoder(space)
        self.reads_action, self.reads_reward = config.lstm_use_prev_action, config.lstm_use_prev_reward
        self.hidden = dense(inputs, config.fcnet_hiddens, then(config.fcnet_activation))
        width = last_width(inputs, config.fcnet_hiddens) + space.width * self.reads_action + self.reads_reward
        self.lstm = Recurrent("lstm", width, config.lstm_cell_size)
        self.key_map = {f"hidden.{2 * i}": f"_hidden_layers.{i}._model.0" for i in range(len(config.fcnet_hiddens))}

    def step(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        x = self._joined(inputs["obs"], inputs.get("prev_actions"), inputs.get("prev_rewards"))
        return self.lstm(x, inputs["state_in_0"])

    def forward(
        self, obs: Tensor, h: Tensor | None, c: Tensor | None, prev_action: Tensor | None, prev_reward: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The output at each step, [B, T, H], and the last h and c. Actions are not yet encoded."""
        x = self._joined(obs.flatten(0, 1), prev_action, prev_reward).unflatten(0, obs.shape[:2])
        y, state = self.lstm.unroll(x.transpose(0, 1), self.lstm.pack(h, c))
        return y.transpose(0, 1), {name: part[0] for name, part in self.lstm.unpack(state).items()}

    def _joined(self, obs: Tensor, prev_action: Tensor | None, prev_reward: Tensor | None) -> Tensor:
        parts = [self.hidden(self.cast(obs).flatten(1))]
        if self.reads_action:
            if prev_action is None:
                raise ValueError("This model reads prev_action. Pass it, with zeros at an episode's start.")
            parts.append(self.encode(prev_action))
        if self.reads_reward:
            if prev_reward is None:
                raise ValueError("This model reads prev_reward. Pass it, with zeros at an episode's start.")
            parts.append(self.cast(prev_reward).reshape(-1, 1))
        return join(parts)


def lstm_views(space: ActionSpace, acting: rllib.LstmConfig, *others: rllib.LstmConfig) -> dict[str, View]:
    """What any of the networks reads. Only what the `acting` one reads is supplied while acting."""
    views = recurrent_views(2 * acting.lstm_cell_size, max_seq_len=acting.max_seq_len)
    if any(config.lstm_use_prev_action for config in (acting, *others)):
        views["prev_actions"] = action_view(space, acts=acting.lstm_use_prev_action)
    if any(config.lstm_use_prev_reward for config in (acting, *others)):
        views["prev_rewards"] = View("rewards", -1, used_for_compute_actions=acting.lstm_use_prev_reward)
    return views


class LstmPolicy(FamilyNetwork):
    """An actor-critic, or SAC's policy, which has no value and bounds its standard deviation."""

    def __init__(self, options: rllib.Rllib, config: rllib.LstmConfig, for_sac: bool = False) -> None:
        super().__init__()
        space, width = options.action_space, config.lstm_cell_size
        self.body = LstmBody(math.prod(options.observation_shape), space, config)
        self.head, self.value = LogitsHead(width, space, clips_log_std=for_sac), None if for_sac else Linear(width, 1)
        self.history = lstm_views(space, config)
        self.output_names = ("value",) * (not for_sac) + logits_outputs(space)

    def forward(
        self,
        obs: Tensor,
        h: Tensor | None = None,
        c: Tensor | None = None,
        prev_action: Tensor | None = None,
        prev_reward: Tensor | None = None,
    ) -> dict[str, Tensor]:
        y, made = self.body(obs, h, c, prev_action, prev_reward)
        made.update(self.head(y))
        if self.value is not None:
            made["value"] = self.value(y).squeeze(-1)
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        y, state = self.body.step(inputs)
        made = self.head.act(y, "noise" in inputs, extras)
        made["state_out_0"] = state
        if self.value is not None and extras:
            made["value"] = self.value(y).squeeze(-1)
        return made

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical | Gaussian | SquashedGaussian:
        return self.head.distribution(outputs["logits"])


def wrapper_init(body: LstmBody, *heads: nn.Module | None) -> None:
    initializers.normc(body.hidden)
    for head in filter(None, heads):
        initializers.xavier_uniform(head)


class LstmWrapper(LstmPolicy):
    def __init__(self, options: rllib.LstmWrapper) -> None:
        super().__init__(options, options)
        wrapper_init(self.body, self.head, self.value)
        self.key_map = {"body": "", "head": "_logits_branch._model.0", "value": "_value_branch._model.0"}
        self.unused_keys = ("_value_branch_separate.",)


class FcLstm(LstmPolicy):
    def __init__(self, options: rllib.FcLstm) -> None:
        config = rllib.LstmConfig(
            fcnet_hiddens=(options.fc_size,),
            fcnet_activation="relu",
            lstm_cell_size=options.lstm_state_size,
            max_seq_len=options.max_seq_len,
        )
        super().__init__(options, config)
        self.key_map = {"body.hidden.0": "fc1", "body": "", "head": "action_branch", "value": "value_branch"}
