"""XuanCe's layer stacks, and the representations that turn an observation into features."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from policyport.models.blocks import initializers
from policyport.models.blocks.layers import ToFloat, activation
from policyport.models.blocks.stacks import Convolution, Follower, Linear, Pixels, convolutions, dense, last_width
from policyport.models.options import xuance


def _follower(options: xuance.Layers | xuance.Cnn) -> Follower:
    """The norm comes after the activation, and an absent one takes no position."""

    def layers(shape: list[int]) -> list[nn.Module]:
        made = [activation(options.activation)] if options.activation else []
        match options.normalize:
            case "LayerNorm":
                made.append(nn.LayerNorm(shape))
            case "BatchNorm":
                made.append(nn.BatchNorm1d(shape[0]) if len(shape) == 1 else nn.BatchNorm2d(shape[0]))
            case "GroupNorm":
                made.append(nn.GroupNorm(shape[0] // 2, shape[0]))
        return made

    return layers


def initialize(layers: nn.Module, options: xuance.Xuance) -> None:
    if options.initialize == "orthogonal":
        initializers.orthogonal(layers)


class Stack(nn.Module):
    """Hidden layers, then a plain output layer."""

    def __init__(self, inputs: int, sizes: Sequence[int], outputs: int, options: xuance.Layers) -> None:
        super().__init__()
        self.hidden = dense(inputs, sizes, _follower(options))
        self.output = Linear(last_width(inputs, sizes), outputs)
        self.key_map = {"hidden": "", "output": str(len(self.hidden))}

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x))


class Representation(nn.Module):
    """obs [B, ...] -> features [B, width]. The cnn takes each filter's maximum over all positions."""

    __constants__ = ("convolves",)

    def __init__(self, options: xuance.Xuance) -> None:
        super().__init__()
        spec = options.representation
        self.convolves = isinstance(spec, xuance.Cnn)
        self.prepare = Pixels(channels_last=True, always_divides=True) if self.convolves else ToFloat()
        self.width = math.prod(spec.input_shape)
        self.model = nn.Sequential()
        if isinstance(spec, xuance.Mlp):
            self.model = dense(self.width, spec.hidden_sizes, _follower(spec))
            self.width = last_width(self.width, spec.hidden_sizes)
        if isinstance(spec, xuance.Cnn):
            layers = zip(spec.filters, spec.kernels, spec.strides, strict=True)
            specs = [Convolution(filters, kernel, stride, (kernel - stride) // 2) for filters, kernel, stride in layers]
            self.model, _ = convolutions([spec.input_shape[-1], *spec.input_shape[:-1]], specs, _follower(spec))
            self.width = spec.filters[-1]
        initialize(self, options)

    def forward(self, obs: Tensor) -> Tensor:
        x = self.prepare(obs)
        return self.model(x).amax([2, 3]) if self.convolves else self.model(x.flatten(1))
