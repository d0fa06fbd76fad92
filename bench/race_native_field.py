"""The policies in the race, as bundles that are exported once and kept."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

import policyport
from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.bundle import Bundle
from policyport.contract.manifest import Source
from policyport.models.blocks.layers import ToFloat, activation
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.models.chain import Chain
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy

# What a trained policy's own files do not record, by the name of its folder.
OPTIONS = {
    "rlgames-cartpole": {"activation": "relu"},
    "rslrl-anymal-c-mlp": {"activation": "elu"},
    "rslrl-g1-lstm": {"activation": "elu"},
}


def _policy(observations, actions, features, core, sizes, kind, divisor=1.0):
    hidden = [layer for pair in pairwise(sizes[:-1]) for layer in (nn.Linear(*pair), activation(kind))]
    network = Chain(
        Encoder(["obs"], [features], joined=True), core, nn.Sequential(*hidden), nn.Linear(*sizes[-2:]), ActionRule()
    )
    source = Source(name="network", library="policyport")
    return Policy(network, Encoder(["obs"], [ToFloat(divisor)]), observations, actions, source)


def mlp(kind, *sizes, cell=None):
    """With a `cell`, the second size is its width."""
    core = cell and Recurrent(cell, *sizes[:2])
    observations, actions = spaces.Box(shape=sizes[:1]), spaces.Box.between(-1, 1, sizes[-1:])
    return _policy(observations, actions, nn.Identity(), core, sizes[bool(cell) :], kind)


def nature_cnn():
    shapes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
    features = nn.Sequential(*(layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())), nn.Flatten())
    frames = spaces.Box.between(0, 255, (4, 84, 84), np.uint8)
    return _policy(frames, spaces.Discrete(n=6), features, None, (3136, 512, 6), "relu", 255.0)


# Untrained networks in the sizes that are trained most.
SIZES = {
    "17-64-64-6 tanh": lambda: mlp("tanh", 17, 64, 64, 6),
    "17-256-256-6 ReLU": lambda: mlp("relu", 17, 256, 256, 6),
    "17-256-256-6 tanh": lambda: mlp("tanh", 17, 256, 256, 6),
    "17-400-300-6 ReLU": lambda: mlp("relu", 17, 400, 300, 6),
    "48-512-256-128-12 ELU": lambda: mlp("elu", 48, 512, 256, 128, 12),
    "105-1024-512-256-21 ELU": lambda: mlp("elu", 105, 1024, 512, 256, 21),
    "47-LSTM 64-32-12": lambda: mlp("elu", 47, 64, 32, 12, cell="lstm"),
    "47-LSTM 256-256-128-12": lambda: mlp("elu", 47, 256, 256, 128, 12, cell="lstm"),
    "47-GRU 256-256-128-12": lambda: mlp("elu", 47, 256, 256, 128, 12, cell="gru"),
    "Nature CNN": nature_cnn,
}


def makers(policy_folders):
    """For each group of the race, the function that makes each of its policies."""
    folders = sorted(path for folder in policy_folders for path in Path(folder).iterdir() if path.is_dir())
    return {
        "Trained": {f.name: lambda f=f: policyport.import_policy(f, **OPTIONS.get(f.name, {})) for f in folders},
        "Families": {name: lambda name=name: example_policy(name) for name in FAMILIES},
        "Common sizes": SIZES,
    }


def kept_bundle(make, folder):
    if not folder.exists():
        torch.manual_seed(0)
        policyport.export_policy(make(), folder)
    return Bundle(folder)
