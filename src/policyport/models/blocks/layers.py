"""Small layers that turn an observation port into what a network reads.

Each keeps its constructor's arguments as attributes of the same name, which is how a bundle describes it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.models.network import Statistics

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "identity": nn.Identity,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "leaky_relu": nn.LeakyReLU,
    "sigmoid": nn.Sigmoid,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
}

# A shift of the normalised value below this is lost in float32 rounding.
_NEGLIGIBLE_SHIFT = 4 * float(np.finfo(np.float32).eps)
_EXACT_INTEGERS = 1 << 24


def activation(name: str | None) -> nn.Module:
    kind = ACTIVATIONS.get("identity" if name is None else str(name).lower())
    if kind is None:
        raise InputError(f"Unknown activation {name!r}. Use one of: {', '.join(ACTIVATIONS)}.")
    return kind()


class ToFloat(nn.Module):
    """Cast to the precision that the network runs in, and divide, as by 255 for pixels."""

    __constants__ = ("divisor",)

    def __init__(self, divisor: float = 1.0) -> None:
        super().__init__()
        self.divisor = float(divisor)
        # A buffer follows .double(), which is how the check gets its float64 reference.
        self.precision = nn.Buffer(torch.zeros(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.precision.dtype)
        return x if self.divisor == 1.0 else x / self.divisor


class Normalizer(nn.Module):
    """clip((x - mean) / std), for statistics that are float64 upstream.

    A nearly constant feature magnifies any rounding of its mean, so the mean is split: the high part is
    subtracted in the port's own type, and the low part after the cast to float32.
    """

    __constants__ = ("clip", "split_mean")

    def __init__(
        self, shape: Sequence[int], clip: float | None, float64: bool = False, split_mean: bool = False
    ) -> None:
        super().__init__()
        self.shape, self.float64, self.split_mean = list(shape), float64, split_mean
        self.clip = None if clip is None else float(clip)
        self.mean_high = nn.Buffer(torch.zeros(self.shape, dtype=torch.float64 if float64 else torch.float32))
        self.mean_low = nn.Buffer(torch.zeros(self.shape))
        self.scale = nn.Buffer(torch.ones(self.shape))

    @classmethod
    def from_statistics(
        cls, mean: ArrayLike, std: ArrayLike, clip: float | None, float64: bool = False
    ) -> "Normalizer":
        """`std` already includes the source's epsilon. `float64` says that the port is float64."""
        mean, scale = np.array(mean, np.float64), np.array(1 / np.asarray(std, np.float64))
        high = mean if float64 else mean.astype(np.float32)
        split_mean = bool((np.abs((mean - high) * scale) > _NEGLIGIBLE_SHIFT).any())
        layer = cls(mean.shape, clip, float64, split_mean)
        layer.mean_high.copy_(torch.tensor(high))
        layer.mean_low.copy_(torch.tensor(mean - high))
        layer.scale.copy_(torch.tensor(scale))
        return layer

    def statistics(self) -> Statistics:
        mean, scale = (x.double().numpy(force=True).ravel() for x in (self.mean_high, self.scale))
        return Statistics(mean, 1 / scale, self.clip)

    def forward(self, x: Tensor) -> Tensor:
        x = (x.to(self.mean_high.dtype) - self.mean_high).to(self.scale.dtype)
        if self.split_mean:
            x = x - self.mean_low
        x = x * self.scale
        if self.clip is not None:
            x = x.clamp(-self.clip, self.clip)
        return x


class OneHot(nn.Module):
    """Indices [B] or [B, ...], integer or float -> their one-hot codes side by side, [B, sum(nvec)]."""

    __constants__ = ("single",)

    def __init__(self, nvec: Sequence[int], start: Sequence[int] | None = None) -> None:
        super().__init__()
        self.nvec = list(nvec)
        self.start = [0] * len(nvec) if start is None else list(start)
        self.single = len(nvec) == 1
        values = [first + index for n, first in zip(self.nvec, self.start, strict=True) for index in range(n)]
        if max(map(abs, values)) > _EXACT_INTEGERS:
            raise InputError(
                f"Discrete values must lie within {_EXACT_INTEGERS} of 0, where float32 tells them apart. "
                "Give the space a smaller start."
            )
        self.values = nn.Buffer(torch.tensor(values, dtype=torch.float32), persistent=False)
        self.element = nn.Buffer(torch.repeat_interleave(torch.tensor(self.nvec)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, len(self.nvec)).to(self.values.dtype)
        if not self.single:
            x = x.index_select(1, self.element)
        return (x == self.values).to(self.values.dtype)


class Reshape(nn.Module):
    """Give each row this shape."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = list(shape)
        self.batched = [-1, *shape]

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.batched)


class Permute(nn.Module):
    """Reorder axes, the batch axis included: (0, 3, 1, 2) takes images to channels first."""

    def __init__(self, order: Sequence[int]) -> None:
        super().__init__()
        self.order = list(order)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


class Mean(nn.Module):
    """Average over one axis, as over quantiles."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dim)
