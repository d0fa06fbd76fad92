"""Inputs that find faults: like those of training, at the space's bounds, and far past them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Arrays, Port, StepSpec

if TYPE_CHECKING:
    from policyport.models.network import Statistics

Kind = Literal["typical", "wide", "bounds", "far", "extreme"]

# A bound beyond this stands for "unbounded", as float32's largest value does in many spaces.
_LARGEST_REAL_BOUND = 1e6
# In standard deviations. Most normalisers clip at 5 or 10; one that clips much later is never reached in use.
_USUAL_CLIP, _LARGEST_CLIP, _EXTREME = 10.0, 1e4, 1e3


class InputSource:
    """Draws every input port but `state`. The same seed gives the same inputs."""

    def __init__(self, spec: StepSpec, statistics: Mapping[str, "Statistics"], seed: int) -> None:
        self.spec, self.statistics = spec, statistics
        self.random = np.random.default_rng(seed)

    def draw(self, kind: Kind, rows: int) -> Arrays:
        observations = {
            port.name: self._observation(port, space, kind, rows).reshape(rows, *port.shape).astype(port.dtype)
            for port, space in self.spec.observations()
        }
        return observations | self.side_inputs(rows, 1.0 if kind == "typical" else 3.0)

    def side_inputs(self, rows: int, spread: float = 1.0) -> Arrays:
        """The reward, mask and noise, for a step that takes them."""
        drawn = {}
        for port in self.spec.inputs:
            if port.name == "mask":
                drawn["mask"] = np.concatenate([self._mask(rows, size) for size in self.spec.choices or port.shape], 1)
            elif port.name in ("reward", "noise"):
                drawn[port.name] = self.random.normal(0, spread, (rows, *port.shape)).astype(port.dtype)
        return drawn

    def episode_starts(self, steps: int, batch: int) -> Array:
        """[steps, batch]. Row 0 is one long episode; the others restart at different times."""
        first = np.zeros((steps, batch), np.bool_)
        first[0] = True
        for row in range(1, batch):
            first[row + 1 :: 3 + 7 * row * row, row] = True
        return first

    def _mask(self, rows: int, size: int) -> Array:
        """From one allowed action in a third of the rows, up to all of them."""
        density = self.random.choice([0.0, 0.0, 0.3, 0.6, 0.9, 1.0], (rows, 1))
        mask = self.random.random((rows, size)) < density
        mask[np.arange(rows), self.random.integers(size, size=rows)] = True
        return mask

    def _observation(self, port: Port, space: spaces.Leaf, kind: Kind, rows: int) -> Array:
        if not isinstance(space, spaces.Box):
            sizes, starts = map(np.array, spaces.categories(space))
            if kind == "bounds":
                return starts + (sizes - 1) * self.random.integers(2, size=(rows, port.size))
            return starts + self.random.integers(sizes, size=(rows, port.size))
        if port.dtype == "uint8":
            return self._pixels(port, space, kind, rows)
        return self._floats(port, space, kind, rows)

    def _pixels(self, port: Port, space: spaces.Box, kind: Kind, rows: int) -> Array:
        """Noise, shaded along every axis: in plain noise all channels and places look alike to a pooling layer."""
        levels: Array = self.random.random((rows, *port.shape), np.float32)
        if kind == "bounds":
            levels = levels < np.linspace(0, 1, rows).reshape(rows, *[1] * len(port.shape))
        elif len(port.shape) > 1 and kind != "extreme":
            for axis, size in enumerate(port.shape):
                shape = [size if other == axis else 1 for other in range(len(port.shape))]
                levels *= self.random.random((rows, *shape), np.float32) ** 0.4
        low, high = (0, 255) if kind in ("far", "extreme") else (bound.clip(0, 255) for bound in space.bounds())
        return np.rint(low + levels * (high - low))

    def _floats(self, port: Port, space: spaces.Box, kind: Kind, rows: int) -> Array:
        low, high = (np.where(np.abs(x) <= _LARGEST_REAL_BOUND, x, np.nan).ravel() for x in space.bounds())
        mean, std, clip = self._moments(port, low, high)
        shape = (rows, port.size)
        normal, signs = self.random.standard_normal(shape), self.random.choice([-1.0, 1.0], shape)
        if kind == "typical":
            # Without statistics the real scale is unknown, and large inputs would only saturate the network.
            scale = 1.0 if port.name in self.statistics else self.random.choice([0.1, 0.3, 1.0, 1.0], (rows, 1))
            return np.fmin(np.fmax(mean + std * scale * normal, low), high)
        if kind == "wide":
            return mean + 3 * std * normal
        # From one feature in a row to all of them: a few leave the rest of the network responsive.
        pushed = self.random.random(shape) < np.geomspace(1 / port.size, 1, rows)[:, None]
        if kind == "bounds":
            edge = np.where(signs > 0, high, low)
            drawn = np.where(pushed, np.where(np.isnan(edge), mean + signs * clip * std, edge), mean + std * normal)
            drawn[0] = 0
            return drawn
        reach = max(clip, _USUAL_CLIP) if kind == "far" else _EXTREME
        return mean + std * np.where(pushed, signs * reach * self.random.uniform(1.2, 4, shape), normal)

    def _moments(self, port: Port, low: Array, high: Array) -> tuple[Array, Array, float]:
        """The normaliser's mean, deviation and clip, or stand-ins from the bounds, which are NaN where absent."""
        known = self.statistics.get(port.name)
        if known is not None and known.mean.size in (1, port.size):
            std = np.where(np.abs(known.std) <= _LARGEST_REAL_BOUND**2, known.std, 1.0)
            return known.mean, std, min(known.clip or _USUAL_CLIP, _LARGEST_CLIP)
        bounded = high - low > 0
        mean = np.where(bounded, (low + high) / 2, np.fmin(np.fmax(0, low + 1), high - 1))
        return mean, np.where(bounded, (high - low) / 4, 1.0), _USUAL_CLIP
