"""rlpyt's feed-forward models. Inputs lead with [T, B], [B] or nothing, and outputs lead as they did."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from policyport.models.blocks import initializers
from policyport.models.blocks.actions import CATEGORICAL_OUTPUTS, GAUSSIAN_OUTPUTS, Choices, LogStd, mean_rule
from policyport.models.blocks.distributions import Categorical, Gaussian
from policyport.models.blocks.layers import ToFloat, activation
from policyport.models.blocks.moments import Moments
from policyport.models.blocks.stacks import Convolution, Linear, Pixels, convolutions, dense, last_width, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.network import Statistics
from policyport.models.options import rlpyt

# Stands for no floor. It changes no result, but keeps 0 / 0 from giving NaN.
_NO_FLOOR = 1e-37


class VectorNetwork(FamilyNetwork):
    """Normalises observations if asked, and flattens them to `width` features."""

    def __init__(self, options: rlpyt.Normalizing | rlpyt.ConstrainedGaussian) -> None:
        super().__init__()
        shape = options.observation_shape
        if isinstance(options, rlpyt.Normalizing):
            clip, floor = options.norm_obs_clip, options.norm_obs_var_clip
        else:
            clip, floor = 10.0, options.var_clip
        self.rank, self.width, self.cast = len(shape), math.prod(shape), ToFloat()
        self.obs_rms = Moments(shape, clip, floor or _NO_FLOOR) if options.normalize_observation else None

    def _input(self, obs: Tensor) -> Tensor:
        x = self.cast(obs)
        if self.obs_rms is not None:
            x = self.obs_rms(x)
        return x.flatten(-self.rank)

    def update_obs_rms(self, obs: Tensor) -> None:
        if self.obs_rms is not None:
            self.obs_rms.update(obs)

    def statistics(self) -> Statistics | None:
        return None if self.obs_rms is None else self.obs_rms.statistics()


def gaussian_outputs(mu: Tensor, log_std: Tensor, value: Tensor) -> dict[str, Tensor]:
    return {"mu": mu, "log_std": log_std.expand_as(mu), "value": value.squeeze(-1)}


class GaussianNetwork(VectorNetwork):
    def __init__(self, options: rlpyt.Normalizing | rlpyt.ConstrainedGaussian) -> None:
        super().__init__(options)
        self.output_names = ("value", *GAUSSIAN_OUTPUTS)

    def distribution(self, outputs: dict[str, Tensor]) -> Gaussian:
        return Gaussian(outputs["mu"], outputs["log_std"])


def baselines_init(tower: nn.Sequential, output_gain: float) -> None:
    initializers.orthogonal(tower[:-1], initializers.RELU_GAIN)
    initializers.orthogonal(tower[-1], output_gain)


class GaussianTowers(GaussianNetwork):
    """Separate MLPs for the mean and the value. The mean's may see only some inputs."""

    __constants__ = ("selects",)

    def __init__(self, options: rlpyt.Normalizing, indices: Sequence[int] | None, squash: str | None) -> None:
        super().__init__(options)
        chosen = [index % self.width for index in indices or range(self.width)]
        self.selects, self.squash = chosen != list(range(self.width)), activation(squash)
        self.indices = nn.Buffer(torch.tensor(chosen), persistent=False)
        self.mu: nn.Sequential
        self.v: nn.Sequential
        self.log_std: LogStd

    def forward(
        self, obs: Tensor, prev_action: Tensor | None = None, prev_reward: Tensor | None = None
    ) -> dict[str, Tensor]:
        return self.act({"obs": obs}, True)

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        x = self._input(inputs["obs"])
        made = {"scores": self.mu(x.index_select(-1, self.indices) if self.selects else x), "log_std": self.log_std()}
        if extras:
            made.update(gaussian_outputs(self.squash(made["scores"]), made["log_std"], self.v(x)))
        return made


class GaussianMlp(GaussianTowers):
    def __init__(self, options: rlpyt.GaussianMlp) -> None:
        super().__init__(options, None, options.mu_nonlinearity)
        follower = then(options.hidden_nonlinearity)
        self.mu = dense(self.width, options.hidden_sizes, follower, options.action_size)
        self.v = dense(self.width, options.hidden_sizes, follower, 1)
        self.log_std = LogStd(options.action_size, initial=options.init_log_std)
        self.rule = mean_rule(options.mu_nonlinearity, options.rescale_actions)
        self.key_map = {"mu": "mu.0.model" if options.mu_nonlinearity else "mu.model", "v": "v.model"}
        if options.baselines_init:
            baselines_init(self.mu, 0.01)
            baselines_init(self.v, 1.0)


class GaussianSelective(GaussianTowers):
    def __init__(self, options: rlpyt.GaussianSelective) -> None:
        super().__init__(options, options.policy_inputs_indices, None)
        policy_follower = then(options.policy_hidden_nonlinearity)
        self.mu = dense(len(self.indices), options.policy_hidden_sizes, policy_follower, options.action_size)
        self.v = dense(self.width, options.value_hidden_sizes, then(options.value_hidden_nonlinearity), 1)
        self.log_std = LogStd(options.action_size, initial=options.init_log_std, min_std=options.min_std)
        self.key_map = {"mu": "mu.model", "v": "v.model", "log_std": "_log_std"}


def conv_layers(
    shape: Sequence[int], options: rlpyt.Convolving, nonlinearity: str | None
) -> tuple[nn.Sequential, list[int]]:
    paddings = options.paddings or [0] * len(options.channels)
    specs = list(map(Convolution, options.channels, options.kernel_sizes, options.strides, paddings))
    return convolutions(shape, specs, then(nonlinearity), options.use_maxpool)


class CategoricalConv(FamilyNetwork):
    """Images are [C, H, W]. The last layer gives the logits and then the value."""

    __constants__ = ("stop_conv_grad",)

    def __init__(self, options: rlpyt.CategoricalConv) -> None:
        super().__init__()
        self.pixels = Pixels(channels_last=False)
        self.conv, self.conv_shape = conv_layers(options.image_shape, options, "relu")
        self.conv_rms = Moments([1], floor=1e-6) if options.normalize_conv_out else None
        self.conv_out_size, self.action_size = math.prod(self.conv_shape), options.action_size
        self.trunk = dense(self.conv_out_size, options.hidden_sizes, then("relu"))
        self.head = Linear(last_width(self.conv_out_size, options.hidden_sizes), options.action_size + 1)
        self.choices = Choices(options.choices(options.action_size))
        self.output_names = ("value", *CATEGORICAL_OUTPUTS, "conv")
        self.key_map = {"conv": "conv.conv", "trunk": "pi_v_mlp.model", "head": f"pi_v_mlp.model.{len(self.trunk)}"}
        self.stop_conv_grad = options.stop_conv_grad
        self.conv.requires_grad_(not options.stop_conv_grad)
        if options.kiaming_init:
            initializers.kaiming(self)

    def forward(
        self, obs: Tensor, prev_action: Tensor | None = None, prev_reward: Tensor | None = None
    ) -> dict[str, Tensor]:
        leading = list(obs.shape[:-3])
        made = self.act({"obs": _one_batch(obs)}, True)
        return {name: value.reshape(leading + list(value.shape[1:])) for name, value in made.items()}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        conv = self.conv(self.pixels(inputs["obs"]))
        if self.stop_conv_grad:
            conv = conv.detach()
        if self.conv_rms is not None:
            conv = (conv * (0.29 / self.conv_rms.std())).clamp(0.0, 10.0)
        features = self.trunk(conv.flatten(1))
        made = {"scores": self.head.rows(features, 0, self.action_size)}
        if extras:
            made.update(self.choices.outputs(made["scores"]))
            made["value"] = self.head.rows(features, self.action_size, self.action_size + 1).squeeze(-1)
            made["conv"] = conv
        return made

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical:
        return self.choices.distribution(self.choices(outputs["logits"]))

    @torch.no_grad()
    def update_conv_rms(self, obs: Tensor) -> None:
        """Each raw activation counts as one sample."""
        if self.conv_rms is not None:
            self.conv_rms.update(self.conv(self.pixels(_one_batch(obs))))


def _one_batch(images: Tensor) -> Tensor:
    return images.reshape(-1, images.size(-3), images.size(-2), images.size(-1))
