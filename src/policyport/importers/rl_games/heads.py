"""rl_games' last layers, and what its players do to their results."""

import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.importers.actor import Head, constant
from policyport.importers.rl_games.network import NETWORK
from policyport.importers.state_dict import StateDict, linear_of

_LOGITS, MU, _SIGMA = (f"{NETWORK}.{name}" for name in ("logits", "mu", "sigma"))


def discrete_head(weights: StateDict, given: spaces.Space | None) -> tuple[Head, int]:
    """The head, and the width that it reads. MultiDiscrete actions have a layer for each choice."""
    single = f"{_LOGITS}.weight" in weights or not weights.has(_LOGITS)
    blocks = [weights.linear(_LOGITS if single else f"{_LOGITS}.0", None)]
    while weights.has(name := f"{_LOGITS}.{len(blocks)}"):
        blocks.append(weights.linear(name, blocks[0].in_features))
    sizes = tuple(block.out_features for block in blocks)
    space = given or spaces.MultiDiscrete(nvec=sizes, start=(0,) * len(sizes), shape=(len(sizes),))
    if given is None and single:
        space = spaces.Discrete(n=sizes[0])
    if isinstance(space, spaces.Tuple) and space.spaces == tuple(spaces.Discrete(n=size) for size in sizes):
        return discrete_head(weights, None)  # rl_games' own spelling of MultiDiscrete.
    if not isinstance(space, spaces.Countable) or spaces.categories(space)[0] != sizes:
        raise InputError(
            f"The checkpoint chooses among {list(sizes)} actions, which does not fit {spaces.describe_space(space)}. "
            "Give the action space of its environment, or none."
        )
    weight, bias = (torch.cat([getattr(block, name).detach() for block in blocks]) for name in ("weight", "bias"))
    return Head(linear_of(weight, bias), space, ActionRule(paired_bits=True)), blocks[0].in_features


def continuous_head(
    weights: StateDict, mu: nn.Linear, activation: type[nn.Module], space: spaces.Box, rescale: bool, samples: bool
) -> Head:
    """`samples` says that `sigma` is known to be a log standard deviation."""
    scores = mu if activation is nn.Identity else nn.Sequential(mu, activation())
    if not samples:
        weights.skip(_SIGMA)
        return Head(scores, space, ActionRule(rescale=rescale, sampling="none"))
    if _SIGMA in weights:
        return Head(scores, space, ActionRule(rescale=rescale), constant(weights.take(_SIGMA, mu.out_features)))
    return Head(scores, space, ActionRule(rescale=rescale), weights.linear(_SIGMA, mu.in_features, mu.out_features))
