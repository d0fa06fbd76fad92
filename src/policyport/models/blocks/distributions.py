"""Action distributions for training, over any leading axes. The exported step has its own heads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_SQUASH_EPSILON = 1e-6


@dataclass(frozen=True)
class Categorical:
    """`log_probs` [..., N] is one choice, with actions [...], or several in `blocks`, with actions [..., K]."""

    log_probs: Tensor
    blocks: list[int] | None = None

    def greedy(self) -> Tensor:
        return self._argmax(self.log_probs)

    def sample(self) -> Tensor:
        uniform = torch.rand_like(self.log_probs).clamp(min=torch.finfo(self.log_probs.dtype).tiny)
        return self._argmax(self.log_probs - torch.log(-torch.log(uniform)))

    def logprob(self, action: Tensor) -> Tensor:
        if self.blocks is None:
            return self.log_probs.gather(-1, action.long()[..., None])[..., 0]
        parts = zip(self.log_probs.split(self.blocks, -1), action.unbind(-1), strict=True)
        return torch.stack([Categorical(block).logprob(index) for block, index in parts]).sum(0)

    def entropy(self) -> Tensor:
        return -self._expected(self.log_probs)

    def kl(self, other: "Categorical") -> Tensor:
        return self._expected(self.log_probs - other.log_probs)

    def _expected(self, values: Tensor) -> Tensor:
        # A choice that is ruled out adds nothing, although its logarithm is infinite.
        return (self.log_probs.exp() * values.masked_fill(self.log_probs.isneginf(), 0.0)).sum(-1)

    def _argmax(self, scores: Tensor) -> Tensor:
        if self.blocks is None:
            return scores.argmax(-1)
        return torch.stack([block.argmax(-1) for block in scores.split(self.blocks, -1)], -1)


@dataclass(frozen=True)
class Gaussian:
    """Independent normals: `mu` [..., A], and `log_std` of the same shape."""

    mu: Tensor
    log_std: Tensor

    def greedy(self) -> Tensor:
        return self.mu

    def sample(self) -> Tensor:
        """Gradients pass through the sample. Detach it for a score-function estimator."""
        return self.mu + self.log_std.exp() * torch.randn_like(self.mu)

    def logprobs(self, action: Tensor) -> Tensor:
        """One term for each element, [..., A]."""
        return -(0.5 * ((action - self.mu) / self.log_std.exp()) ** 2 + self.log_std + _HALF_LOG_TWO_PI)

    def logprob(self, action: Tensor) -> Tensor:
        return self.logprobs(action).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum(-1)

    def kl(self, other: "Gaussian") -> Tensor:
        spread = ((2 * self.log_std).exp() + (self.mu - other.mu) ** 2) / (2 * (2 * other.log_std).exp())
        return (other.log_std - self.log_std + spread - 0.5).sum(-1)


@dataclass(frozen=True)
class SquashedGaussian:
    """tanh of a Gaussian, mapped onto [low, high]. The log-probability is that of the value in [-1, 1]."""

    base: Gaussian
    low: Tensor
    high: Tensor

    def greedy(self) -> Tensor:
        return self._squash(self.base.mu)

    def sample(self) -> Tensor:
        return self._squash(self.base.sample())

    def sample_with_logprob(self) -> tuple[Tensor, Tensor]:
        """Exact where tanh saturates, unlike `logprob` of the sample, which has to invert it."""
        unsquashed = self.base.sample()
        return self._squash(unsquashed), self._logprob(unsquashed)

    def logprob(self, action: Tensor) -> Tensor:
        unit = 2 * (action - self.low) / (self.high - self.low) - 1
        return self._logprob(unit.clamp(_SQUASH_EPSILON - 1, 1 - _SQUASH_EPSILON).atanh())

    def _squash(self, unsquashed: Tensor) -> Tensor:
        return self.low + (unsquashed.tanh() + 1) * (self.high - self.low) / 2

    def _logprob(self, unsquashed: Tensor) -> Tensor:
        return self.base.logprob(unsquashed) - torch.log(1 - unsquashed.tanh() ** 2 + _SQUASH_EPSILON).sum(-1)


def epsilon_greedy(q: Tensor, epsilon: float) -> Tensor:
    """For each row of q [..., A]: a uniform choice with probability epsilon, else the best one."""
    best = q.argmax(-1)
    return torch.where(torch.rand_like(q[..., 0]) < epsilon, torch.randint_like(best, q.size(-1)), best)
