"""Observation ports -> the columns that views and the network read."""

from collections.abc import Sequence

from torch import Tensor, nn

from policyport.contract import spaces
from policyport.models.blocks.layers import OneHot, Reshape, ToFloat
from policyport.models.step.history import join


class Encoder(nn.Module):
    """Runs `layers[i]` on the input `names[i]`. The results keep their names, or are joined into `obs`."""

    __constants__ = ("joined",)

    def __init__(self, names: Sequence[str], layers: Sequence[nn.Module], joined: bool = False) -> None:
        super().__init__()
        self.names, self.layers, self.joined = list(names), nn.ModuleList(layers), joined

    def forward(self, ports: dict[str, Tensor]) -> dict[str, Tensor]:
        columns: dict[str, Tensor] = {}
        for index, layer in enumerate(self.layers):
            columns[self.names[index]] = layer(ports[self.names[index]])
        return {"obs": join(list(columns.values()))} if self.joined else columns


def flat_features(space: spaces.Leaf, divisor: float = 1.0) -> tuple[nn.Module, int]:
    """The layer that makes a float vector of an observation, and its width. `divisor` applies to a Box."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        nvec, start = spaces.categories(space)
        return OneHot(nvec, start), sum(nvec)
    is_box = isinstance(space, spaces.Box)
    width = space.size if isinstance(space, spaces.Box) else len(spaces.categories(space)[0])
    cast = ToFloat(divisor if is_box else 1.0)
    return (cast if len(space.shape) == 1 else nn.Sequential(cast, Reshape([width]))), width
