"""Stable-Baselines3's features extractors, rebuilt from their weights."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.sb3.model import Model
from policyport.importers.sb3.observations import Observation
from policyport.importers.state_dict import StateDict
from policyport.models.blocks.layers import Reshape
from policyport.models.step.encoder import Encoder

# Kernel and stride of NatureCNN's convolutions. The last one had fewer filters in the first releases.
_NATURE = ((8, 4), (4, 2), (3, 1))


class OwnFeatures(Encoder):
    """A user's extractor, which takes one preprocessed tensor, or a dict of them by `keys`."""

    def __init__(self, names: list[str], layers: list[nn.Module], extractor: nn.Module, keys: list[str] | None):
        super().__init__(names, layers, joined=True)
        self.extractor, self.keys = extractor, keys

    def forward(self, ports: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = [layer(ports[name]) for name, layer in zip(self.names, self.layers, strict=True)]
        return {"obs": self.extractor(parts[0] if self.keys is None else dict(zip(self.keys, parts, strict=True)))}


def build_features(model: Model, observations: Sequence[Observation], prefix: str) -> tuple[Encoder, int]:
    """The extractor saved under `prefix`, with the preprocessing before it, and the width of its result."""
    names = [each.column for each in observations]
    parts = [each.preprocessing(bool(model.arguments.get("normalize_images", True))) for each in observations]
    space = model.observation_space
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
    if model.own_extractor is not None:
        extractor, width = model.own_extractor
        model.weights.skip(prefix)
        return OwnFeatures(names, [sequence(part) for part in parts], extractor, keys), width
    prefixes = [prefix] if keys is None else [f"{prefix}.extractors.{key}" for key in keys]
    widths = [
        _append_extractor(part, model.weights, each.space, name)
        for part, each, name in zip(parts, observations, prefixes, strict=True)
    ]
    return Encoder(names, [sequence(part) for part in parts], joined=True), sum(widths)


def sequence(layers: Sequence[nn.Module]) -> nn.Module:
    return nn.Sequential(*layers) if layers else nn.Identity()


def _append_extractor(layers: list[nn.Module], weights: StateDict, space: spaces.Leaf, prefix: str) -> int:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return sum(spaces.categories(space)[0])
    if not weights.has(f"{prefix}.cnn"):
        width = math.prod(space.shape)
        layers += [] if len(space.shape) == 1 else [Reshape([width])]
        return width
    if len(space.shape) != 3:
        raise InputError(f"{weights.label} holds a CNN, but its space is no image. Check that it is from this run.")
    channels, height, width = space.shape
    for index, (kernel, stride) in enumerate(_NATURE):
        name = f"{prefix}.cnn.{2 * index}"
        filters = len(weights.take(f"{name}.weight", None, channels, kernel, kernel))
        layers += [weights.fill(nn.Conv2d(channels, filters, kernel, stride), name), nn.ReLU()]
        channels, height, width = filters, *(max((size - kernel) // stride + 1, 0) for size in (height, width))
    linear = weights.linear(f"{prefix}.linear.0", channels * height * width)
    layers += [nn.Flatten(), linear, nn.ReLU()]
    return linear.out_features
