"""The agent's promises, on every backend and device."""

import copy

import numpy as np
import pytest
import torch

from policyport.contract.errors import InputError, NonFiniteOutput
from tests.parity.policies import POLICIES


def one(value):
    return np.array([value], np.float32)


def numpy_clipped(obs):
    """The `clipped` policy from its definition, in float64."""
    weights = [weight.detach().double().numpy() for weight in POLICIES["clipped"]().network.parameters()]
    x = ((obs - np.linspace(-2, 3, 6)) / np.sqrt(np.geomspace(0.02, 5, 6) ** 2 + 1e-8)).clip(-10, 10)
    for layer in (0, 2):
        x = np.tanh(x @ weights[layer].T + weights[layer + 1])
    return (x @ weights[4].T + weights[5]).clip(-1, 1)


def test_any_form_of_an_observation_gives_the_formula(load, random):
    agent = load("clipped")
    batch = random.normal(size=(5, 6)).astype(np.float32)
    strided = np.repeat(batch, 2, 1)[:, ::2]
    forms = [batch, batch[0], batch[:1], batch.astype(np.float64), np.asfortranarray(batch), strided, strided[1]]
    forms += [batch.tolist(), batch[2].tolist(), batch.astype(">f4"), torch.from_numpy(batch), np.arange(6)]
    for obs in forms * 2:
        action = agent.act(obs)
        assert type(action) is np.ndarray and action.dtype == np.float32
        np.testing.assert_allclose(action, numpy_clipped(np.asarray(obs, float)), atol=2e-5, strict=False)
        assert action.shape == (*np.shape(obs)[:-1], 3)


def test_later_calls_leave_an_action_alone(load, random):
    agent, observations = load("clipped"), random.normal(size=(4, 6)).astype(np.float32)
    actions = [agent.act(obs) for obs in observations]
    np.testing.assert_allclose(actions, numpy_clipped(observations), atol=2e-5)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.zeros(5, np.float32), r"shape \(5,\)"),
        (np.zeros((2, 3), np.float32), r"shape \(2, 3\)"),
        (np.zeros((0, 6), np.float32), r"shape \(0, 6\)"),
        (np.zeros((1, 1, 6), np.float32), r"shape \(1, 1, 6\)"),
        (np.array([0, 0, np.nan, 0, 0, 0], np.float32), r"NaN or infinity at \[2\]"),
        (np.array([0, 0, 0, -np.inf, 0, 0]), r"NaN or infinity at \[3\]"),
        (np.full(6, 1e300), "too large for float32"),
        (np.zeros(6, complex), "real numbers"),
        ((np.zeros(6), {}), "cannot be read as an array"),
        (None, "real numbers"),
        (np.ma.masked_equal(np.arange(6.0), 2), "missing values"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_observation_is_named(load, obs, message):
    agent = load("clipped")
    before = agent.act(np.zeros(6, np.float32))
    with pytest.raises(InputError, match=message):
        agent.act(obs)
    np.testing.assert_array_equal(agent.act(np.zeros(6, np.float32)), before)


def test_a_nan_is_found_in_a_large_batch(load):
    agent, obs = load("clipped"), np.zeros((20_000, 6), np.float32)
    np.testing.assert_allclose(agent.act(obs), numpy_clipped(obs), atol=2e-5)
    obs[-1, -1] = np.nan
    with pytest.raises(InputError, match=r"\[19999, 5\]"):
        agent.act(obs)


def test_memory_and_reward_carry_over_until_a_reset(load):
    agent = load("adder")
    assert agent.act(one(1), reward=100.0) == 4  # A first step ignores the reward.
    assert agent.act(one(2), reward=0.5) == 8 + 0.5 + 4
    assert agent.act(one(0), reward=np.float64(-1)) == -1 + 12.5
    agent.reset()
    assert agent.act(one(1)) == 4


def test_rows_reset_one_by_one(load):
    agent, obs, reward = load("adder"), np.ones((3, 1), np.float32), np.array([10, 20, 30])
    agent.act(obs)
    agent.reset([False, True, False])
    assert agent.act(obs, reward).ravel().tolist() == [18, 4, 38]
    agent.reset(np.array([1.0, 0.0, 0.0]))
    assert agent.act(obs, reward).ravel().tolist() == [4, 28, 72]


def test_a_failed_call_leaves_the_memory_as_it_was(load):
    agent = load("adder")
    agent.act(one(1))
    failures = [
        (InputError, "NaN", lambda: agent.act(one(np.nan), 0.0)),
        (InputError, "reward holds NaN", lambda: agent.act(one(1), float("nan"))),
        (InputError, "Pass reward=", lambda: agent.act(one(1))),
        (InputError, "reward has shape", lambda: agent.act(one(1), [1.0, 2.0])),
        (InputError, r"Call reset\(\)", lambda: agent.act(np.ones((2, 1), np.float32), [0, 0])),
        (InputError, "done has shape", lambda: agent.reset([True, False])),
        (NonFiniteOutput, "output is NaN or infinite", lambda: agent.act(one(3e38), 0.0)),
    ]
    for kind, message, call in failures:
        with pytest.raises(kind, match=message):
            call()
    assert agent.act(one(1), 1.0) == 4 + 1 + 4


def test_the_batch_size_may_change_after_a_reset(load):
    agent = load("adder")
    agent.act(one(1))
    agent.reset()
    assert agent.act(np.ones((2, 1), np.float32)).tolist() == [[4], [4]]


def test_a_batch_acts_as_its_rows_do_alone(load, random):
    together, alone = load("goal_gru"), load("goal_gru")
    steps = [{"position": random.normal(size=(3, 3)), "goal": random.normal(size=(3, 3))} for _ in range(6)]
    batched = np.array([together.act(obs) for obs in steps])
    for row in range(3):
        alone.reset()
        single = [alone.act({key: value[row] for key, value in obs.items()}) for obs in steps]
        np.testing.assert_allclose(single, batched[:, row], atol=2e-5)
    np.testing.assert_allclose(alone.state, together.state[2:], atol=2e-5)


def test_a_dict_needs_its_own_keys_and_one_batch_size(load):
    agent, part = load("goal_gru"), np.zeros(3, np.float32)
    for obs in (part, {"goal": part}, {"goal": part, "position": part, "speed": part}):
        with pytest.raises(InputError, match=r"keys \['goal', 'position'\]"):
            agent.act(obs)
    with pytest.raises(InputError, match="different batch sizes"):
        agent.act({"goal": part, "position": part[None]})


def test_masks_are_obeyed_and_never_ignored(load):
    agent, obs = load("masked_lstm"), np.zeros(4, np.float32)
    assert [int(agent.act(obs, mask=np.arange(5) == allowed)) for allowed in range(5)] == list(range(5))
    for mask, message in [(None, "Pass mask="), (np.zeros(5, bool), "no allowed action"), (np.ones(4), "shape")]:
        with pytest.raises(InputError, match=message):
            agent.act(obs, mask=mask)
    with pytest.raises(InputError, match="would ignore one"):
        load("clipped").act(np.zeros(6, np.float32), mask=np.ones(3, bool))


def test_whole_number_ports_refuse_what_a_cast_would_change(load):
    grid, pixels = load("gridworld"), load("pixels")
    assert grid.act(2).shape == () and set(grid.act(np.arange(2, 7)).tolist()) <= {-1, 0, 1}
    for obs in (1, 7, 2.5):
        with pytest.raises(InputError, match="whole numbers from 2 to 6"):
            grid.act(obs)
    image = np.full((32, 32, 3), 200, np.uint8)
    assert pixels.act(image) == pixels.act(image.astype(float))
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        pixels.act(image / 255)


def test_a_seed_fixes_the_samples(load):
    def samples(seed):
        agent = load("sampled", seed=seed)
        return np.array([agent.act(np.zeros(6, np.float32)) for _ in range(4)])

    first = samples(1)
    np.testing.assert_array_equal(samples(1), first)
    assert (samples(2) != first).any() and (first[0] != first[1]).any()
    with pytest.raises(InputError, match="seed is -1"):
        samples(-1)


def test_a_failed_call_uses_up_no_noise(load):
    agent, twin, obs = load("sampled", seed=1), load("sampled", seed=1), np.zeros(6, np.float32)
    for _ in range(3):
        with pytest.raises(InputError, match="NaN"):
            agent.act(obs + np.nan)
        for _ in range(2):
            np.testing.assert_array_equal(agent.act(obs), twin.act(obs))


def test_a_copy_that_would_share_the_memory_is_refused(load):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(load("adder"))
