"""Weight initialisers. Each sets every weight matrix and kernel in a module, and zeroes the biases."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from policyport.models.blocks.recurrent import Cell

RELU_GAIN = math.sqrt(2)


def orthogonal(module: nn.Module, gain: float = 1.0) -> None:
    _fill(module, partial(nn.init.orthogonal_, gain=gain))


def xavier_uniform(module: nn.Module) -> None:
    _fill(module, nn.init.xavier_uniform_)


def xavier_normal(module: nn.Module) -> None:
    _fill(module, nn.init.xavier_normal_)


def kaiming(module: nn.Module) -> None:
    """Normal, with variance 2 / fan-in."""
    _fill(module, partial(nn.init.kaiming_normal_, nonlinearity="relu"))


def normc(module: nn.Module, length: float = 1.0) -> None:
    """Normal rows, each scaled to this length."""
    _fill(module, lambda weight: weight.normal_().mul_(length / weight.norm(dim=1, keepdim=True)))


@torch.no_grad()
def _fill(module: nn.Module, fill: Callable[[Tensor], object]) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | Cell):
            for name, weight in layer.named_parameters():
                (fill if name.startswith("weight") else nn.init.zeros_)(weight)
