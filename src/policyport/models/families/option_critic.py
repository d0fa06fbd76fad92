"""The option-critic (Bacon et al., 2017), with interest functions (Khetarpal et al., 2020).

There are O options, each a Gaussian policy. The running one is an index, and -1 at an episode's start.
"""

import torch
from torch import Tensor, nn

from policyport.models.blocks import initializers
from policyport.models.blocks.actions import LogStd, mean_rule
from policyport.models.blocks.distributions import Categorical, Gaussian
from policyport.models.blocks.layers import activation
from policyport.models.blocks.stacks import Linear, dense, last_width, then
from policyport.models.families.rlpyt import VectorNetwork
from policyport.models.options import rlpyt
from policyport.models.step.heads import gumbel
from policyport.models.step.views import recurrent_views

# Above any preference, and far enough from float32's end to take differences.
_CERTAIN = 1e30


class Tower(nn.Module):
    def __init__(self, inputs: int, outputs: int, options: rlpyt.OptionCritic, output_gain: float) -> None:
        super().__init__()
        self.hidden = dense(inputs, options.hidden_sizes, then(options.hidden_nonlinearity))
        self.output = Linear(last_width(inputs, options.hidden_sizes), outputs)
        if options.baselines_init:
            initializers.orthogonal(self.hidden, initializers.RELU_GAIN)
            initializers.orthogonal(self.output, output_gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x))


class OptionNetwork(VectorNetwork):
    """`mu` and `log_std` are [..., O, A]; `q`, `beta` and `pi_omega` are [..., O]."""

    __constants__ = ("normalizes", "certain")

    def __init__(self, options: rlpyt.OptionCritic, normalizes: bool, choice_gain: float, gate_gain: float) -> None:
        super().__init__(options)
        count, size = options.option_size, options.action_size
        self.mu, self.squash = Tower(self.width, count * size, options, 0.01), activation(options.mu_nonlinearity)
        self.log_std = LogStd(count, size, initial=options.init_log_std)
        self.q = Tower(self.width, count, options, 1.0)
        self.beta = Tower(self.width, count, options, gate_gain)
        self.pi_omega = Tower(self.width, count, options, choice_gain)
        self.interest = Tower(self.width, count, options, gate_gain) if options.use_interest else None
        self.option_size, self.action_size, self.normalizes, self.certain = count, size, normalizes, _CERTAIN
        # The state holds the running option plus one, so that zero starts an episode.
        self.codes = nn.Buffer(torch.arange(1.0, count + 1), persistent=False)
        self.elements = nn.Buffer(torch.arange(size), persistent=False)
        self.rule = mean_rule(options.mu_nonlinearity, options.rescale_actions)
        self.history = recurrent_views(1)
        self.output_names = ("option", "value", "q", "beta", "pi_omega", "mu", "log_std")

    def forward(
        self, obs: Tensor, prev_action: Tensor | None = None, prev_reward: Tensor | None = None
    ) -> dict[str, Tensor]:
        x = self._input(obs)
        made = self._option_outputs(x)
        made["mu"] = self.squash(self.mu(x)).unflatten(-1, [self.option_size, self.action_size])
        made["log_std"] = self.log_std().expand_as(made["mu"])
        return made

    def _option_outputs(self, x: Tensor) -> dict[str, Tensor]:
        made = self._critic(x)
        made["beta"], made["pi_omega"] = self.beta(x).sigmoid(), self._pi_omega(x)
        made["value"] = (made["pi_omega"] * made["q"]).sum(-1) / made["pi_omega"].sum(-1)
        return made

    def _critic(self, x: Tensor) -> dict[str, Tensor]:
        return {"q": self.q(x)}

    def _pi_omega(self, x: Tensor) -> Tensor:
        weights = self.pi_omega(x).softmax(-1)
        if self.interest is not None:
            weights = weights * self.interest(x).sigmoid()
            if self.normalizes:
                weights = weights + 1e-6
                weights = weights / weights.sum(-1, keepdim=True)
        return weights

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        """The `mu` and `log_std` among the extras are those of the running option, [B, A]."""
        x = self._input(inputs["obs"])
        ending = self.beta(x)
        preference = self.pi_omega(x) if self.interest is None else self._pi_omega(x).clamp(min=1e-37).log()
        if "noise" in inputs:
            # The difference of two Gumbel values is logistic: the sum is positive with probability beta.
            draws, first, second = gumbel(inputs["noise"]).split([self.option_size, 1, 1], 1)
            preference, ending = preference + draws, ending + (first - second)
        running = inputs["state_in_0"] == self.codes
        preference = torch.where(running & (ending <= 0.0), self.certain, preference)
        option = preference.argmax(1, keepdim=True)
        scores = self.mu(x).gather(1, option * self.action_size + self.elements)
        made = {"scores": scores, "state_out_0": option.to(x.dtype) + 1.0}
        if extras or "noise" in inputs:
            made["log_std"] = self.log_std().index_select(0, option.flatten())
        if extras:
            made.update(self._option_outputs(x))
            made["option"], made["mu"] = option.flatten(), self.squash(scores)
        if extras and self.option_size > 1:  # A lone option is never at a tie.
            lead = preference.amax(1, keepdim=True) - preference
            to_other_option = torch.where(made["state_out_0"] == self.codes, self.certain, lead)
            made["margin"] = torch.minimum(to_other_option, torch.where(running, ending.abs(), self.certain)).amin(1)
        return made

    def noise_size(self) -> int:
        return 2 * (self.option_size + 2)

    def choose_option(self, outputs: dict[str, Tensor], previous: Tensor, greedy: bool = False) -> Tensor:
        """The option to run: `previous` unless it is -1 or ends, and else one by `pi_omega`."""
        beta, weights = _of_option(outputs["beta"], previous.clamp(min=0)), outputs["pi_omega"]
        if greedy:
            ends, fresh = beta > 0.5, weights.argmax(-1)
        else:
            ends, fresh = torch.rand_like(beta) < beta, Categorical(weights.log()).sample()
        return torch.where(ends | (previous < 0), fresh, previous)

    def distribution(self, outputs: dict[str, Tensor], option: Tensor) -> Gaussian:
        index = option[..., None, None]
        return Gaussian(*(outputs[name].take_along_dim(index, -2).squeeze(-2) for name in ("mu", "log_std")))

    def arrival_value(self, outputs: dict[str, Tensor], option: Tensor) -> Tensor:
        """The value of reaching these states while `option` runs, which may end here. With -1 it is V."""
        beta, q = (_of_option(outputs[name], option.clamp(min=0)) for name in ("beta", "q"))
        return torch.where(option < 0, outputs["value"], (1 - beta) * q + beta * outputs["value"])


def _of_option(values: Tensor, option: Tensor) -> Tensor:
    return values.gather(-1, option[..., None])[..., 0]


class OptionCritic(OptionNetwork):
    """With interest, `pi_omega` is not normalised, as upstream. `value` and the choice of option normalise it."""

    def __init__(self, options: rlpyt.OptionCritic) -> None:
        super().__init__(options, normalizes=False, choice_gain=1.0, gate_gain=1.0)
        self.key_map = {"mu.hidden": "mu.0.model", "mu.output": "mu.1.pi_mu.0", "log_std": "mu.1.log_std"}
        for ours, theirs in {"q": "q", "beta": "beta.0", "pi_omega": "pi_omega.0", "interest": "pi_omega_I.0"}.items():
            self.key_map[f"{ours}.hidden"] = f"{theirs}.model"
            self.key_map[f"{ours}.output"] = f"{theirs}.model.{len(self.q.hidden)}"
        self.unused_keys = ("pi_omega_I.out",)


class Towers(OptionNetwork):
    """Adds `q_ent`, the value of the diversity bonus: a second head on q's layers, or zeros."""

    def __init__(self, options: rlpyt.OptionCriticTowers) -> None:
        super().__init__(options, normalizes=True, choice_gain=0.01, gate_gain=initializers.RELU_GAIN)
        self.q_ent = Linear(self.q.output.in_features, options.option_size) if options.use_diversity else None
        if self.q_ent is not None and options.baselines_init:
            initializers.orthogonal(self.q_ent, initializers.RELU_GAIN)
        self.output_names += ("q_ent",)
        self.key_map = {
            "mu.hidden": "model.pi.0.model",
            "mu.output": "model.pi.1.pi_mu.0",
            "log_std": "model.pi.1.log_std",
            "q_ent": "model.q_ent.1",
        }
        for name in ("q", "beta", "pi_omega", "interest"):
            self.key_map |= {f"{name}.hidden": f"model.{name}.0.model", f"{name}.output": f"model.{name}.1"}
        self.unused_keys = ("model.interest.out", "model.q_ent.out", "model.q_ent.0.")

    def _critic(self, x: Tensor) -> dict[str, Tensor]:
        features = self.q.hidden(x)
        q = self.q.output(features)
        return {"q": q, "q_ent": torch.zeros_like(q) if self.q_ent is None else self.q_ent(features)}
