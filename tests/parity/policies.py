"""Small policies, each with the parts that some faults need."""

import numpy as np
import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule, StepOptions
from policyport.contract.manifest import Source
from policyport.contract.ports import observation_leaves
from policyport.models.blocks.layers import Normalizer, Permute, ToFloat
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.chain import Chain, Constant
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy

WIDTH = 16
EPSILON = 1e-8


def unbounded(size):
    return spaces.Box(shape=(size,))


def normalizer(size):
    """Features on scales from 0.02 to 5, as joint angles and velocities are."""
    variance = np.geomspace(0.02, 5, size) ** 2
    return Normalizer.from_statistics(np.linspace(-2, 3, size), np.sqrt(variance + EPSILON), clip=10.0)


def chain(name, observations, actions, layers, width, *, cell=None, rule=None, features=None, seed=0, **options):
    """`layers` encode the observation ports, and `features` turns them into `width` values."""
    ports = list(observation_leaves(observations))
    size = actions.size if isinstance(actions, spaces.Box) else sum(spaces.categories(actions)[0])
    network = Chain(
        Encoder(ports, features or [nn.Identity() for _ in ports], joined=True),
        cell and Recurrent(cell, width, WIDTH),
        nn.Sequential(nn.Linear(WIDTH if cell else width, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()),
        nn.Linear(WIDTH, size),
        rule or ActionRule(),
        log_std=Constant(size) if isinstance(actions, spaces.Box) else None,
    )
    random = torch.Generator().manual_seed(seed)
    for weight in network.parameters():
        spread = 1.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1
        nn.init.normal_(weight, std=spread, generator=random)
    source = Source(name=name, library="policyport")
    return Policy(network, Encoder(ports, layers), observations, actions, source, options=StepOptions(**options))


def clipped(seed=0, **options):
    """Like Stable-Baselines3's PPO behind VecNormalize."""
    actions = spaces.Box.between(-1, 1, (3,))
    return chain("clipped", unbounded(6), actions, [normalizer(6)], 6, seed=seed, **options)


def goal_gru(seed=0, **options):
    """Two Dict inputs of one shape, a GRU, and a squashed action that is rescaled."""
    observations = spaces.Dict(spaces={"goal": unbounded(3), "position": unbounded(3)})
    actions, rule = spaces.Box.between([-2, 0], [2, 5], (2,)), ActionRule(squash=True, rescale=True)
    layers = [ToFloat(), ToFloat()]
    return chain("goal_gru", observations, actions, layers, 6, cell="gru", rule=rule, seed=seed, **options)


def masked_lstm(seed=0, mask=True, **options):
    actions = spaces.Discrete(n=5)
    return chain("masked_lstm", unbounded(4), actions, [normalizer(4)], 4, cell="lstm", seed=seed, mask=mask, **options)


def pixels(seed=0, **options):
    observations = spaces.Box.between(0, 255, (32, 32, 3), np.uint8)
    layers = [nn.Sequential(ToFloat(255), Permute((0, 3, 1, 2)))]
    features = [nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten())]
    return chain("pixels", observations, spaces.Discrete(n=4), layers, 64, features=features, seed=seed, **options)


POLICIES = {policy.__name__: policy for policy in (clipped, goal_gru, masked_lstm, pixels)}
