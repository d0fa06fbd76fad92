"""Running mean and variance. Only `update` changes them, so a forward pass is pure."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from policyport.models.network import Statistics

# For models that divide by the bare variance, which is zero for a constant feature.
LEAST_VARIANCE = 1e-12


class Moments(nn.Module):
    """x [..., *shape] -> clip((x - mean) / sqrt(max(var + epsilon, floor)))."""

    __constants__ = ("clip", "epsilon", "floor")

    def __init__(
        self,
        shape: Sequence[int],
        clip: float | None = None,
        floor: float = LEAST_VARIANCE,
        epsilon: float = 0.0,
        count: float = 0.0,
    ) -> None:
        super().__init__()
        self.clip, self.floor, self.epsilon = clip, floor, epsilon
        self.mean, self.var = nn.Buffer(torch.zeros(*shape)), nn.Buffer(torch.ones(*shape))
        # In float32, a count past 2**24 no longer grows by single samples.
        self.count = nn.Buffer(torch.tensor(count, dtype=torch.float64))

    def std(self) -> Tensor:
        return (self.var + self.epsilon if self.epsilon > 0 else self.var).clamp(min=self.floor).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std()
        if self.clip is not None:
            x = x.clamp(-self.clip, self.clip)
        return x

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Merge in samples [..., *shape], by the parallel formula of Chan et al."""
        samples = samples.reshape(-1, *self.mean.shape).double()
        added, old = len(samples), self.count.double()
        if added == 0:
            return
        var, mean = torch.var_mean(samples, 0, correction=0)
        delta, total = mean - self.mean, old + added
        self.var.copy_((old * self.var.double() + added * var + delta**2 * old * added / total) / total)
        self.mean.copy_(self.mean + delta * added / total)
        self.count.copy_(total)

    def statistics(self) -> Statistics:
        mean, std = (x.double().numpy(force=True).ravel() for x in (self.mean, self.std()))
        return Statistics(mean, std, self.clip)
