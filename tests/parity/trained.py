"""Families with weights and statistics on the scales that training leaves."""

import math

import torch
from torch import nn

from policyport.contract.actions import StepOptions
from policyport.models.blocks.moments import Moments
from policyport.models.build import example_policy

# The 14 published Stable-Baselines3 policies that we measured have matrices with an RMS of 0.3 to 8.4 times
# 1/sqrt(inputs), biases with an RMS of up to 0.5, and features with deviations from 0.01 to 9.
GAINS, BIAS, DEVIATIONS, MEANS_IN_DEVIATIONS = (0.5, 8), 0.3, (0.01, 10), (0.3, 30)


@torch.no_grad()
def as_if_trained(family, seed, **options):
    policy, random = example_policy(family, seed, **options), torch.Generator().manual_seed(seed)

    def between(bounds, shape=()):
        return torch.empty(shape).uniform_(*map(math.log, bounds), generator=random).exp()

    for weight in policy.parameters():
        noise = torch.randn(weight.shape, generator=random)
        if weight.ndim > 1:
            weight.copy_(noise * between(GAINS) / weight[0].numel() ** 0.5)
        else:
            weight.add_(BIAS * noise)
    for layer in policy.modules():
        if isinstance(layer, Moments | nn.BatchNorm1d | nn.BatchNorm2d):
            mean, var = (layer.mean, layer.var) if isinstance(layer, Moments) else (layer.running_mean, layer.running_var)
            std = between(DEVIATIONS, var.shape)
            var.copy_(std**2)
            mean.copy_(std * between(MEANS_IN_DEVIATIONS, var.shape) * torch.randn(var.shape, generator=random))
    return policy


def with_options_of(policy, seed):
    """Seeds take turns to be greedy, masked, sampling, and all of those with every extra output."""
    can_sample = policy.action_space is not None and policy.network.action_rule().sampling != "none"
    return policy.with_options(
        StepOptions(
            mask=seed % 2 == 1 and bool(policy.spec().choices),
            sample=seed % 4 >= 2 and can_sample,
            outputs=policy.network.extra_outputs() if seed % 4 == 3 else (),
        )
    )
