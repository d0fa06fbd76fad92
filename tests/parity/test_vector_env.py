import itertools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from policyport import Agent, InputError, VectorAgent, load_agent
from tests.parity.envs import Doors, alone, doors


class Watched(Agent):
    def act(self, obs, reward=None, mask=None):
        action = super().act(obs, reward, mask)
        self.after_act, self.given_reward = self.state, reward
        return action


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_row_remembers_what_it_would_alone(mode, bundle_of):
    single = load_agent(bundle_of("masked_lstm"), "onnx")
    agent = Watched(single.runner)
    steps = [(x, agent.after_act) for x in itertools.islice(VectorAgent(agent, doors(mode)).rollout(seed=7), 30)]

    for row in range(3):
        played = [(step.reward[row], state[row], step.first[row]) for step, state in steps if not step.idle[row]]
        wanted = [(*step, index == 0) for episode in alone(single, 7 + row, 15) for index, step in enumerate(episode)]
        assert sum(first for *_, first in played) >= 4
        for (reward, state, first), (own_reward, own_state, own_first) in zip(played, wanted, strict=False):
            assert (reward, first) == (own_reward, own_first)
            np.testing.assert_allclose(state, own_state, atol=1e-5)


def test_the_previous_reward_reaches_the_agent(bundle_of):
    agent = Watched(load_agent(bundle_of("masked_lstm"), "onnx").runner)
    rollout = VectorAgent(agent, doors(AutoresetMode.SAME_STEP)).rollout(seed=0)
    first = next(rollout)
    assert agent.given_reward is None
    next(rollout)
    np.testing.assert_array_equal(agent.given_reward, first.reward)


def test_an_environment_that_does_not_name_its_mode_is_refused(bundle_of):
    with pytest.raises(InputError, match="autoreset_mode"):
        VectorAgent(load_agent(bundle_of("masked_lstm"), "onnx"), Doors())
