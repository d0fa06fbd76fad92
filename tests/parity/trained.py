"""Families with weights and statistics on the scales that training leaves."""

import copy
import math
import warnings

import torch
from torch import nn

from policyport.contract.actions import StepOptions
from policyport.contract.progress import silent
from policyport.export.bundle import Contents, write_bundle
from policyport.export.onnx import finish, from_program
from policyport.export.program import capture
from policyport.export.pt2 import to_pt2
from policyport.export.torchscript import to_torchscript
from policyport.models.blocks.moments import Moments
from policyport.models.build import example_policy
from policyport.models.step.blueprint import dump_policy
from policyport.parity.reference import Reference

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
            mean, var = (
                (layer.mean, layer.var) if isinstance(layer, Moments) else (layer.running_mean, layer.running_var)
            )
            std = between(DEVIATIONS, var.shape)
            var.copy_(std**2)
            mean.copy_(std * between(MEANS_IN_DEVIATIONS, var.shape) * torch.randn(var.shape, generator=random))
    return policy


def with_every_port(policy):
    """Masked and sampling where it can be, with every extra output."""
    return policy.with_options(
        StepOptions(
            mask=bool(policy.spec().choices),
            sample=policy.action_space is not None and policy.network.action_rule().sampling != "none",
            outputs=policy.network.extra_outputs(),
        )
    )


class Mould:
    """Exports many sets of weights for one network.

    Capturing and translating the graph take most of an export's time and do not depend on the weights, so they
    are done once. Every pass that reads a weight, the saving and the check run anew.
    """

    def __init__(self, policy):
        self.policy = policy.deployed()
        self.spec = self.policy.spec()
        self.program = capture(self.policy.step, self.spec)
        self.translated = from_program(self.program)

    def export(self, policy, folder):
        self.policy.load_state_dict(policy.state_dict())  # Both graphs hold these very tensors.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About torch's own classes.
            program = copy.deepcopy(self.program)
        files = {
            "policy.onnx": finish(self.translated.clone(), self.spec),
            "policy.pt2": to_pt2(program, self.spec),
            "policy.pt": to_torchscript(self.policy.step, self.spec),
        }
        files["policy.json"], files["weights.safetensors"] = dump_policy(policy)
        contents = Contents(files, Reference.of_policy(policy), policy.source, policy.network.action_rule(), None)
        return write_bundle(contents, folder, silent)
