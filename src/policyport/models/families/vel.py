"""vel's actor-critics: input block -> backbone -> action and value heads."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from policyport.models.blocks import initializers
from policyport.models.blocks.actions import LogStd, choices_of, policy_outputs
from policyport.models.blocks.distributions import Categorical, Gaussian
from policyport.models.blocks.layers import ToFloat, activation
from policyport.models.blocks.moments import Moments
from policyport.models.blocks.recurrent import Cell
from policyport.models.blocks.stacks import Convolution, Linear, Pixels, convolutions, dense, last_width, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.network import Statistics
from policyport.models.options import vel
from policyport.models.step.views import recurrent_views

_NATURE = (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(64, 3, 1))
_NATURE_SMALL = (Convolution(8, 8, 4), Convolution(16, 4, 2))
_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "layer-noscale": partial(nn.LayerNorm, elementwise_affine=False),
    "batch1d": nn.BatchNorm1d,
}


class Backbone(nn.Module):
    """An MLP, or the convolutions of Mnih et al. (2015) and one layer. The features are [B, width]."""

    def __init__(self, shape: tuple[int, ...], spec: vel.Mlp | vel.NatureCnn | vel.NatureCnnSmall) -> None:
        super().__init__()
        if isinstance(spec, vel.Mlp):
            norms = [_NORMS[spec.normalization]] if spec.normalization else []
            self.convs, self.width = nn.Sequential(), last_width(math.prod(shape), spec.hidden_layers)
            self.model = dense(
                math.prod(shape),
                spec.hidden_layers,
                lambda size: [*(norm(size[0]) for norm in norms), activation(spec.activation)],
            )
            return
        specs = _NATURE if isinstance(spec, vel.NatureCnn) else _NATURE_SMALL
        self.convs, out_shape = convolutions(shape, specs, then("relu"))
        self.model, self.width = dense(math.prod(out_shape), [spec.output_dim], then("relu")), spec.output_dim
        self.key_map = {"model.0": "linear_layer"} | {f"convs.{2 * i}": f"conv{i + 1}" for i in range(len(specs))}

    def forward(self, x: Tensor) -> Tensor:
        return self.model(self.convs(x).flatten(1))


class ActorCritic(FamilyNetwork):
    """`params` is log-probabilities [B, A] for choices, and for a Box [B, A, 2]: the mean, then the log std."""

    def __init__(self, options: vel.Vel) -> None:
        super().__init__()
        self.prepare = Pixels(channels_last=True) if options.input_block == "image" else ToFloat()
        self.moments = Moments(options.observation_shape, count=1e-6) if options.input_block == "normalize" else None
        self.rank, self.choices = len(options.observation_shape), choices_of(options.action_space)
        self.log_std = LogStd(1, options.action_space.width) if self.choices is None else None
        self.output_names = ("value", "params", *policy_outputs(options.action_space))
        self.key_map = {
            "moments.mean": "input_block.running_mean",
            "moments.var": "input_block.running_var",
            "moments.count": "input_block.count",
            "action_head": "action_head.head.linear_layer",
            "log_std": "action_head.head.log_std",
            "value_head": "value_head.linear_layer",
        }

    def _add_heads(self, options: vel.Vel, policy_width: int, value_width: int) -> None:
        self.action_head, self.value_head = Linear(policy_width, options.action_space.width), Linear(value_width, 1)
        self.reset_weights()

    def _input(self, obs: Tensor) -> Tensor:
        x = self.prepare(obs)
        if self.moments is not None:
            x = self.moments(x)
        return x

    def _scores(self, features: Tensor) -> dict[str, Tensor]:
        made = {"scores": self.action_head(features)}
        if self.log_std is not None:
            made["log_std"] = self.log_std()
        return made

    def _policy(self, scores: Tensor) -> dict[str, Tensor]:
        made: dict[str, Tensor] = {}
        if self.choices is not None:
            made.update(self.choices.outputs(scores))
            made["params"] = self.choices(scores)
        if self.log_std is not None:
            made["mu"], made["log_std"] = scores, self.log_std().expand_as(scores)
            made["params"] = torch.stack([scores, made["log_std"]], -1)
        return made

    def _heads(self, policy_features: Tensor, value_features: Tensor, extras: bool) -> dict[str, Tensor]:
        made = self._scores(policy_features)
        if extras:
            made.update(self._policy(made["scores"]))
            made["value"] = self.value_head(value_features).squeeze(-1)
        return made

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical | Gaussian:
        params = outputs["params"]
        return Gaussian(*params.unbind(-1)) if self.choices is None else self.choices.distribution(params)

    def step(self, obs: Tensor, *state: Tensor, argmax_sampling: bool = False) -> dict[str, Tensor]:
        """The outputs, with an `action` and its `logprob`."""
        outputs = self(obs, *state)
        distribution = self.distribution(outputs)
        action = (distribution.greedy() if argmax_sampling else distribution.sample()).detach()
        return outputs | {"action": action, "logprob": distribution.logprob(action)}

    def value(self, obs: Tensor, *state: Tensor) -> Tensor:
        return self(obs, *state)["value"]

    def logprob(self, action: Tensor, params: Tensor) -> Tensor:
        return self.distribution({"params": params}).logprob(action)

    def entropy(self, params: Tensor) -> Tensor:
        return self.distribution({"params": params}).entropy()

    def kl_divergence(self, params: Tensor, other_params: Tensor) -> Tensor:
        first, second = (self.distribution({"params": x}) for x in (params, other_params))
        return first.kl(second)  # type: ignore[arg-type]

    def evaluate(self, obs: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """`logprob`, `entropy` and `value` over a stored rollout, [T, B] or [B] as it is."""
        leading = obs.shape[: obs.dim() - self.rank]
        outputs = self(obs.flatten(0, len(leading) - 1))
        return self._evaluated(outputs["params"].unflatten(0, leading), outputs["value"].reshape(leading), actions)

    def _evaluated(self, params: Tensor, value: Tensor, actions: Tensor) -> dict[str, Tensor]:
        return {"logprob": self.logprob(actions, params), "entropy": self.entropy(params), "value": value}

    def update_obs_rms(self, obs: Tensor) -> None:
        """Feed the `normalize` input block, if there is one."""
        if self.moments is not None:
            self.moments.update(obs)

    def reset_weights(self) -> None:
        for name, part in self.named_children():
            if isinstance(part, Cell):
                initializers.xavier_normal(part)
            else:
                initializers.orthogonal(
                    part, {"action_head": 0.01, "value_head": 1.0}.get(name, initializers.RELU_GAIN)
                )
        if self.log_std is not None:
            nn.init.zeros_(self.log_std.value)

    def statistics(self) -> Statistics | None:
        return None if self.moments is None else self.moments.statistics()


class Shared(ActorCritic):
    def __init__(self, options: vel.Shared) -> None:
        super().__init__(options)
        self.backbone = Backbone(options.backbone_shape, options.backbone)
        self._add_heads(options, self.backbone.width, self.backbone.width)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        return self.act({"obs": obs}, True)

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        features = self.backbone(self._input(inputs["obs"]))
        return self._heads(features, features, extras)


class Separate(ActorCritic):
    def __init__(self, options: vel.Separate) -> None:
        super().__init__(options)
        self.policy_backbone = Backbone(options.backbone_shape, options.policy_backbone)
        self.value_backbone = Backbone(options.backbone_shape, options.value_backbone)
        self._add_heads(options, self.policy_backbone.width, self.value_backbone.width)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        return self.act({"obs": obs}, True)

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        x = self._input(inputs["obs"])
        return self._heads(self.policy_backbone(x), self.value_backbone(x) if extras else x, extras)

    def policy(self, obs: Tensor) -> Tensor:
        """`params`, without running the critic."""
        return self._policy(self.action_head(self.policy_backbone(self._input(obs))))["params"]

    def policy_parameters(self) -> Iterator[nn.Parameter]:
        parts = (self.policy_backbone, self.action_head, self.log_std)
        return chain.from_iterable(part.parameters() for part in parts if part is not None)


class Recurrent(ActorCritic):
    """One step a call. The state is [B, state_dim]: h and c side by side for an LSTM, else h."""

    def __init__(self, options: vel.Recurrent) -> None:
        super().__init__(options)
        spec, shape = options.backbone, options.backbone_shape
        if isinstance(spec, vel.RnnCell):
            self.backbone, width = Backbone(shape, vel.Mlp(hidden_layers=())), spec.hidden_size
            self.key_map["cell"] = "backbone.rnn_cell"
        else:
            self.backbone, width = Backbone(shape, vel.NatureCnn(output_dim=spec.cnn_output_dim)), spec.hidden_units
            self.key_map |= {"backbone": "backbone.nature_cnn", "cell": "backbone.rnn_cell.rnn_cell"}
        self.cell = Cell(spec.rnn_type, self.backbone.width, width)
        self.state_dim = self.cell.state_size
        self.history = recurrent_views(self.state_dim)
        self._add_heads(options, width, width)

    def forward(self, obs: Tensor, state: Tensor) -> dict[str, Tensor]:
        made = self.act({"obs": obs, "state_in_0": state}, True)
        made["state"] = made.pop("state_out_0")
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        features, state = self.cell(self.backbone(self._input(inputs["obs"])), inputs["state_in_0"])
        made = self._heads(features, features, extras)
        made["state_out_0"] = state
        return made

    def zero_state(self, batch: int) -> Tensor:
        return self.cell.weight_hh.new_zeros(batch, self.state_dim)

    def evaluate(
        self, obs: Tensor, actions: Tensor, state: Tensor | None = None, dones: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Unroll a rollout [T, B] from its first state. A row's state is zeroed after each step that is done."""
        inputs = self.backbone(self._input(obs.flatten(0, 1))).unflatten(0, obs.shape[:2])
        state, steps = self.zero_state(obs.size(1)) if state is None else state, []
        for t, x in enumerate(inputs):
            features, state = self.cell(x, state)
            steps.append(features)
            if dones is not None:
                state = state.masked_fill(dones[t, :, None].bool(), 0.0)
        outputs = self._heads(features := torch.stack(steps), features, True)
        return self._evaluated(outputs["params"], outputs["value"], actions)
