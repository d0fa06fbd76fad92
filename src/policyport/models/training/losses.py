"""Policy-gradient losses. Steps are [T] or [T, B], and `dones` is true at each episode's last step."""

import torch
from torch import Tensor
from torch.nn import functional

from policyport.contract.errors import InputError

GAMMA = 0.99


def discounted_returns(rewards: Tensor, dones: Tensor, gamma: float = GAMMA) -> Tensor:
    """G_t = r_t + gamma * G_(t+1), within each episode."""
    continues = _like(rewards, dones, "dones").logical_not()
    returns = torch.empty_like(rewards, dtype=torch.result_type(rewards, gamma))
    following = returns.new_zeros(())
    for t in reversed(range(len(rewards))):
        returns[t] = following = rewards[t] + gamma * following * continues[t]
    return returns


def td_advantages(rewards: Tensor, dones: Tensor, values: Tensor, next_values: Tensor, gamma: float = GAMMA) -> Tensor:
    """r + gamma * (1 - done) * V(s') - V(s)."""
    ahead = _like(rewards, next_values, "next_values").masked_fill(_like(rewards, dones, "dones").bool(), 0.0)
    return rewards + gamma * ahead - _like(rewards, values, "values")


def policy_loss(logprobs: Tensor, weights: Tensor, dones: Tensor) -> Tensor:
    """-sum(logprob * weight), averaged over episodes, an unfinished one included.

    The weights are returns for REINFORCE and advantages for an actor-critic. No gradient flows into them.
    """
    episodes = _like(logprobs, dones, "dones")[:-1].count_nonzero() + logprobs[-1].numel()
    return -(logprobs * _like(logprobs, weights, "weights").detach()).sum() / episodes


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    return functional.mse_loss(_like(returns, values, "values"), returns.detach())


def _like(steps: Tensor, other: Tensor, name: str) -> Tensor:
    """A critic's [T, 1] would broadcast against [T] into a square."""
    if other.shape not in (steps.shape, (*steps.shape, 1)):
        raise InputError(f"{name} has shape {list(other.shape)}. Give one value for each step: {list(steps.shape)}.")
    return other.reshape(steps.shape)
