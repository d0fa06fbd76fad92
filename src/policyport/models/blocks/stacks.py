"""Stacks of linear and convolutional layers. Their positions are numbered as upstream numbers them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from policyport.contract.errors import InputError
from policyport.models.blocks.layers import ToFloat, activation

# An ONNX file holds at most 2 GB.
MAX_LAYER_WEIGHTS = 1 << 29

# What follows a layer, given the shape of its output.
Follower = Callable[[list[int]], list[nn.Module]]


def check_layer_size(*sizes: int) -> None:
    if math.prod(sizes) > MAX_LAYER_WEIGHTS:
        raise InputError(
            f"A layer of {' x '.join(map(str, sizes))} weights is over the 2 GB that a model file holds. "
            "Use smaller sizes."
        )


class Linear(nn.Linear):
    """A linear layer that can also compute only some of its outputs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        check_layer_size(outputs, inputs)
        super().__init__(inputs, outputs)

    def rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Exporting slices the weights once, so the file holds nothing of the other outputs."""
        return functional.linear(x, self.weight[start:stop], self.bias[start:stop])


def then(name: str | None) -> Follower:
    """An activation alone. It takes a position even when it is the identity."""
    return lambda shape: [activation(name)]


def dense(inputs: int, hidden: Sequence[int], follower: Follower, outputs: int | None = None) -> nn.Sequential:
    """Each hidden layer and its follower, then a plain layer if there are `outputs`."""
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [Linear(inputs, size), *follower([size])]
        inputs = size
    return nn.Sequential(*layers, *([] if outputs is None else [Linear(inputs, outputs)]))


def last_width(inputs: int, hidden: Sequence[int]) -> int:
    return hidden[-1] if hidden else inputs


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    padding: int = 0


def convolutions(
    shape: Sequence[int], specs: Sequence[Convolution], follower: Follower, pools: bool = False
) -> tuple[nn.Sequential, list[int]]:
    """The layers for a [C, H, W] image, and their output's shape. With `pools`, max-pools take the strides."""
    if len(shape) != 3:
        raise InputError(f"Convolutions need an image with three axes, not {list(shape)}.")
    layers: list[nn.Module] = []
    channels, *sides = shape
    for spec in specs:
        stride, pool = (1, spec.stride) if pools else (spec.stride, 1)
        sides = [(side + 2 * spec.padding - spec.kernel) // stride + 1 for side in sides]
        if min(sides) < pool:
            raise InputError(
                f"An image of {shape[1]} x {shape[2]} is too small for kernels {[x.kernel for x in specs]} with "
                f"strides {[x.stride for x in specs]}. Use smaller ones, or larger images."
            )
        check_layer_size(spec.channels, channels, spec.kernel, spec.kernel)
        layers += [nn.Conv2d(channels, spec.channels, spec.kernel, stride, spec.padding)]
        layers += follower([spec.channels, *sides]) + ([nn.MaxPool2d(pool)] if pool > 1 else [])
        channels, sides = spec.channels, [side // pool for side in sides]
    return nn.Sequential(*layers), [channels, *sides]


class Pixels(nn.Module):
    """Images -> float [B, C, H, W]. uint8 is divided by 255, and any other type too if `always_divides`."""

    __constants__ = ("channels_last", "always_divides")

    def __init__(self, channels_last: bool, always_divides: bool = False) -> None:
        super().__init__()
        self.channels_last, self.always_divides, self.cast = channels_last, always_divides, ToFloat()

    def forward(self, images: Tensor) -> Tensor:
        x = self.cast(images.permute(0, 3, 1, 2) if self.channels_last else images)
        return x / 255.0 if self.always_divides or images.dtype == torch.uint8 else x
