"""What a CPU can show of the CUDA graph backend. test_gpu.py needs the device."""

import numpy as np
import pytest
from torch import nn

from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.contract import spaces
from policyport.contract.errors import BackendUnavailable, InputError, NonFiniteOutput
from policyport.models.blocks.layers import ToFloat
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.runtime.agent import Agent
from policyport.runtime.cuda_graph import GraphRunner
from policyport.runtime.eager import EagerRunner
from policyport.runtime.runner import Placement
from tests.parity.policies import POLICIES, chain, unbounded
from tests.parity.trained import with_every_port
from tests.runtime import fake_cuda
from tests.runtime.conftest import adder


@pytest.fixture(autouse=True)
def fake_device(monkeypatch):
    fake_cuda.install(monkeypatch)


def replayed(policy):
    return GraphRunner(EagerRunner(policy, Placement()))


def assert_replays_act_as_eager(policy):
    ours, theirs = Agent(replayed(policy), seed=0), Agent(EagerRunner(policy, Placement()), seed=0)
    for step, ports in enumerate(varied_inputs(ours.spec, 3)[:5]):
        for agent in (ours, theirs):
            agent.act(*act_arguments(agent.spec, ports))
            agent.reset(np.arange(3) == step)
        np.testing.assert_equal(ours.outputs, theirs.outputs)
        np.testing.assert_equal(ours.state, theirs.state)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_be_captured_and_replayed(family):
    assert_replays_act_as_eager(example_policy(family))
    assert_replays_act_as_eager(with_every_port(example_policy(family)))


@pytest.mark.parametrize("name", POLICIES)
def test_every_kind_of_port_can_be_captured_and_replayed(name):
    assert_replays_act_as_eager(POLICIES[name]())


def test_a_failed_step_leaves_the_memory_as_it_was():
    agent = Agent(replayed(adder()))
    assert agent.act([1.0]) == 4
    with pytest.raises(InputError):
        agent.act([np.nan], 0.0)
    with pytest.raises(NonFiniteOutput):
        agent.act([3e38], 0.0)
    assert agent.act([1.0], 2.0) == 4 + 2 + 4


def test_a_nan_in_memory_stops_a_step_whose_action_is_an_index():
    agent, obs, mask = Agent(replayed(POLICIES["masked_lstm"]())), np.zeros(4, np.float32), np.ones(5, bool)
    agent.act(obs, mask=mask)
    agent._binding.write_state(np.full_like(agent.state, np.nan))
    with pytest.raises(NonFiniteOutput):
        agent.act(obs, mask=mask)


def test_a_plain_run_takes_and_returns_the_state(random):
    policy = adder()
    ours, theirs = replayed(policy), EagerRunner(policy, Placement())
    for batch in (2, 2, 1, 5):
        inputs = {port.name: random.random(port.zeros(batch).shape, np.float32) for port in ours.spec.inputs}
        np.testing.assert_equal(ours.run(inputs), theirs.run(inputs))


def test_a_step_that_branches_on_its_input_is_refused():
    class Branch(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(BackendUnavailable, match="cannot be captured"):
        replayed(chain("branch", unbounded(2), spaces.Box(shape=(1,)), [ToFloat()], 2, features=[Branch()]))
