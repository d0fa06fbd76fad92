import functools

import numpy as np
import pytest
from torch import nn

import policyport
from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.manifest import Source
from policyport.models.blocks.layers import OneHot, Reshape, ToFloat
from policyport.models.chain import Chain
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy
from policyport.models.step.views import View
from tests.parity.policies import POLICIES, chain

PLACES = [
    *(pytest.param((name, "cpu"), id=name) for name in ("eager", "torchscript", "pt2", "onnx", "native")),
    *(
        pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu)
        for name in ("eager", "torchscript", "pt2", "cudagraph")
    ),
]


def adder():
    """Unbounded, and simple enough to work out by hand: action = 4 * obs + previous reward + previous action."""
    history = {"reward": View("rewards", -1), "action": View("actions", -1)}
    layers = [nn.Identity(), Reshape([1]), nn.Identity()]
    scores = nn.Linear(3, 1, bias=False).requires_grad_(False)
    scores.weight.copy_(scores.weight.new_tensor([[4.0, 1.0, 1.0]]))
    features = Encoder(["obs", *history], layers, joined=True)
    network = Chain(features, None, nn.Identity(), scores, ActionRule(), history=history)
    space = spaces.Box(shape=(1,))
    return Policy(network, Encoder(["obs"], [ToFloat()]), space, space, Source(name="adder", library="policyport"))


def gridworld():
    return chain("gridworld", spaces.Discrete(n=5, start=2), spaces.Discrete(n=3, start=-1), [OneHot([5], [2])], 5)


MAKERS = POLICIES | {"adder": adder, "gridworld": gridworld, "sampled": lambda: POLICIES["clipped"](sample=True)}


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    @functools.cache
    def export(name):
        return policyport.export_policy(MAKERS[name](), tmp_path_factory.mktemp(name)).bundle.path

    return export


@pytest.fixture(params=PLACES)
def load(request, bundle_of):
    """Loads a named policy on each backend and device in turn."""
    return lambda name, **options: policyport.load_agent(bundle_of(name), *request.param, **options)


@pytest.fixture
def random():
    return np.random.default_rng(0)
