"""The layers of RLlib's models, from their weights."""

import re
from dataclasses import dataclass, field

import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.actor import activated, affine
from policyport.importers.rllib.saved import ADVICE
from policyport.importers.settings import RunSettings, activation_named
from policyport.importers.state_dict import StateDict, linear_of
from policyport.models.blocks.layers import Reshape
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.routing import Branches

_TRAINING_ONLY = re.compile(
    r"_?value_branch(_separate)?|values|vf|_target_\w+|(twin_)?q_(net|model)|log_alpha|target_entropy|critic_encoder"
)


@dataclass
class Model:
    """`layers` -> `core` -> `trunk` -> `last`, which gives RLlib's logits."""

    width: int
    layers: list[nn.Module]
    last: nn.Module
    core: Recurrent | None = None
    trunk: list[nn.Module] = field(default_factory=list)
    # A log standard deviation that is a parameter, and not the second half of the logits.
    log_std: torch.Tensor | None = None
    # "q" for Q-values, "action" for DDPG's own action, "windows" for logits from several steps.
    form: str = "logits"
    # What `core` reads beyond `layers`: the previous action and reward.
    side_inputs: int = 0


class ModelReader:
    def __init__(self, weights: StateDict, run: RunSettings, activation: str | None, actions: spaces.Space) -> None:
        self.weights, self.run, self.given_activation, self.actions = weights, run, activation, actions
        for scope in ("", "action_model.", "encoder."):
            weights.skip(*(x for x in weights.modules(scope) if _TRAINING_ONLY.fullmatch(x.removeprefix(scope))))
        self.is_sac = weights.has("action_model")
        self.sections = ("policy_model_config", "model") if self.is_sac else ("model", "DefaultModelConfig")

    def keys(self, name: str) -> list[str]:
        """SAC's policy network has settings of its own, over the model's. An RL module has defaults under them."""
        return [f"{section}.{name}" for section in self.sections]

    def read(self) -> Model:
        has = self.weights.has
        if has("fc1") or has("layer1"):
            return self._example()
        for name in ("custom_model", "custom_action_dist", "custom_preprocessor"):
            if any(self.run.get(key) is not None for key in self.keys(name)):
                raise InputError(f"{self.weights.label} was trained with a {name}, whose code it lacks. {ADVICE}")
        if has("policy_model"):
            return self._deterministic()
        return self._module() if has("pi") or has("af") else self._default("action_model." * self.is_sac)

    def _activation(self, *keys: str) -> type[nn.Module]:
        name = self.run.choose("activation", self.given_activation, *keys, kind=str)
        if name is None:
            raise InputError(
                f"{self.weights.label} does not record its {keys[0]}. Give the one used in training, as in "
                '--activation tanh (activation="tanh" in Python), or pass the whole checkpoint.'
            )
        return activation_named(name)

    def _linears(self, pattern: str, width: int | None = None, step: int = 1) -> list[nn.Linear]:
        linears: list[nn.Linear] = []
        while self.weights.has(name := pattern.format(step * len(linears))):
            linears.append(self.weights.linear(name, linears[-1].out_features if linears else width))
        return linears

    def _default(self, scope: str) -> Model:
        """FullyConnectedNetwork, alone, in an LSTMWrapper, or under DQN's heads."""
        weights, hidden = self.weights, self._linears(scope + "_hidden_layers.{}._model.0")
        only_post = next((x for key in self.keys("fcnet_hiddens") if (x := self.run.get(key)) is not None), None) == []
        name = "post_fcnet_activation" if only_post else "fcnet_activation"
        layers = activated(hidden, self._activation(*self.keys(name))) if hidden else []
        first, features = (hidden[0].in_features, hidden[-1].out_features) if hidden else (None, None)
        if weights.has(f"{scope}lstm"):
            core = weights.recurrent("lstm", f"{scope}lstm", None)
            last = weights.linear(f"{scope}_logits_branch._model.0", core.hidden_size)
            # With no hidden layer, the observation's width decides what else the LSTM reads.
            return Model(first or 0, layers, last, core, side_inputs=core.input_size - (features or 0))
        if weights.has("advantage_module") and first is not None:
            return Model(first, layers, self._q_heads(features), form="q")
        if hidden and not weights.has(f"{scope}_logits"):  # no_final_linear
            return Model(hidden[0].in_features, layers[:-2], nn.Sequential(*layers[-2:]))
        last, noise = weights.linear(f"{scope}_logits._model.0", features), f"{scope}_append_free_log_std.log_std"
        log_std = weights.take(noise, last.out_features) if noise in weights else None
        return Model(first or last.in_features, layers, last, log_std=log_std)

    def _q_heads(self, features: int | None) -> nn.Module:
        """Q = V + A - mean A, folded into one layer. With several atoms, the mean of each action's distribution."""
        if not isinstance(self.actions, spaces.Discrete) or "advantage_module.A.sigma_w" in self.weights:
            raise InputError(f"{self.weights.label} holds noisy layers, or actions that are not Discrete. {ADVICE}")
        streams, lasts = [], []
        for scope, letter in (("advantage_module", "A"), ("value_module", "V"))[: 1 + self.weights.has("value_module")]:
            hidden = self._linears(f"{scope}.dueling_{letter}_{{}}._model.0", features)
            streams.append(nn.Sequential(*activated(hidden, nn.ReLU)))
            lasts.append(
                self.weights.linear(f"{scope}.{letter}._model.0", hidden[-1].out_features if hidden else features)
            )
        count, atoms = self.actions.n, lasts[0].out_features // self.actions.n
        if [last.out_features for last in lasts] != [count * atoms, atoms][: len(lasts)]:
            raise InputError(f"The heads of {self.weights.label} do not fit {count} actions. Check the action space.")
        if atoms == 1:  # The value stream moves every action's score alike.
            return nn.Sequential(streams[0], lasts[0])
        weight, bias = lasts[0].weight.detach().view(count, atoms, -1), lasts[0].bias.detach().view(count, atoms)
        if len(lasts) > 1:
            weight = torch.cat([weight - weight.mean(0), lasts[1].weight.detach().expand(count, -1, -1)], 2)
            bias = bias - bias.mean(0) + lasts[1].bias.detach()
        # The support's own scale and shift do not change which mean is the largest.
        low, high = (self.run.choose(name, None, name, kind=float) for name in ("v_min", "v_max"))
        support = torch.linspace(low or 0, 1 if high is None else high, atoms)
        logits = [Branches(streams), linear_of(weight.flatten(0, 1), bias.flatten()), Reshape([count, atoms])]
        return nn.Sequential(*logits, nn.Softmax(2), linear_of(support[None], None), Reshape([count]))

    def _deterministic(self) -> Model:
        """DDPG and TD3 squash into the bounds themselves, before any normalize_actions."""
        hidden = self._linears("policy_model.action_{}._model.0")
        last = self.weights.linear("policy_model.action_out._model.0", hidden[-1].out_features if hidden else None)
        layers = activated(hidden, self._activation("actor_hidden_activation")) if hidden else []
        head: nn.Module = last
        if self.weights.has(squash := "policy_model.action_out_squashed"):
            low, span = (self.weights.take(f"{squash}.{x}", last.out_features) for x in ("low_action", "action_range"))
            head = nn.Sequential(last, nn.Tanh(), affine(last.out_features, span / 2, low + span / 2))
        return Model([*hidden, last][0].in_features, layers, head, form="action")

    def _example(self) -> Model:
        """The TorchRNNModel and the frame-stacking models of RLlib's examples, which always use ReLU."""
        weights, activation = self.weights, activation_named(self.given_activation or "relu")
        self.run.note(
            "activation", self.given_activation or "relu", "option" if self.given_activation else "the example"
        )
        if weights.has("fc1"):
            first = weights.linear("fc1", None)
            core = weights.recurrent("lstm", "lstm", first.out_features)
            return Model(
                first.in_features, [first, activation()], weights.linear("action_branch", core.hidden_size), core
            )
        hidden = [weights.linear("layer1._model.0", None)]
        hidden += [weights.linear("layer2._model.0", hidden[0].out_features)] if weights.has("layer2") else []
        last = weights.linear("out._model.0", hidden[-1].out_features)
        return Model(hidden[0].in_features, activated(hidden, activation), last, form="windows")

    def _module(self) -> Model:
        """The default RL modules: an encoder, perhaps with an LSTM, and a head."""
        weights, head = self.weights, "af" if self.weights.has("af") else "pi"
        scope = next((x for x in ("encoder.actor_encoder", "encoder.encoder") if weights.has(x)), "encoder")
        recurrent = weights.has(f"{scope}.lstm")
        hidden = self._linears(f"{scope}{'.tokenizer' * recurrent}.net.mlp.{{}}", step=2)
        if not hidden or (self.run.get("model.num_atoms", int) or 1) > 1:
            raise InputError(f"{weights.label} has an encoder other than an MLP, or a distributional head. {ADVICE}")
        core = weights.recurrent("lstm", f"{scope}.lstm", hidden[-1].out_features) if recurrent else None
        heads = self._linears(f"{head}.net.mlp.{{}}", hidden[-1].out_features if core is None else core.hidden_size, 2)
        *inner, last = heads or [weights.linear(f"{head}.net.mlp.0", None)]
        trunk = []
        if inner:
            name = self.run.choose("head activation", None, *self.keys("head_fcnet_activation"), kind=str)
            if name is None:
                raise InputError(f"{weights.label} does not name its head's activation. Pass the whole checkpoint.")
            trunk = activated(inner, activation_named(name))
        weights.skip(f"{head}.log_std_clip_param_const")
        log_std = weights.take("pi.log_std", last.out_features) if "pi.log_std" in weights else None
        layers = activated(hidden, self._activation(*self.keys("fcnet_activation")))
        return Model(hidden[0].in_features, layers, last, core, trunk, log_std, "q" if head == "af" else "logits")
