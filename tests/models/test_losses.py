import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from policyport import InputError
from policyport.models.training import losses

REWARDS, DONES = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([False, True, False, True])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.floats(-5, 5), min_size=1, max_size=6), min_size=1, max_size=4), st.floats(0, 1))
def test_returns_are_discounted_sums_within_each_episode(episodes, gamma):
    rewards = torch.tensor([reward for episode in episodes for reward in episode], dtype=torch.float64)
    dones = torch.tensor([t == len(episode) - 1 for episode in episodes for t in range(len(episode))])
    expected = [
        sum(gamma**k * r for k, r in enumerate(episode[t:])) for episode in episodes for t in range(len(episode))
    ]
    assert_close(losses.discounted_returns(rewards, dones, gamma), torch.tensor(expected, dtype=torch.float64))


def test_returns_take_a_batch_axis_and_whole_numbers():
    returns = losses.discounted_returns(torch.tensor([[1, 1], [1, 1]]), torch.tensor([[0, 1], [1, 1]]))
    assert_close(returns, torch.tensor([[1.99, 1.0], [1.0, 1.0]]))


def test_advantages_do_not_look_past_the_end():
    values, next_values = torch.tensor([[0.5], [1.0], [1.5], [2.0]]), torch.tensor([[1.0], [9.0], [2.0], [9.0]])
    assert_close(losses.td_advantages(REWARDS, DONES, values, next_values), torch.tensor([1.49, 1.0, 3.48, 2.0]))


@pytest.mark.parametrize("dones", [DONES, torch.tensor([False, True, False, False])])
def test_the_policy_loss_is_summed_over_steps_and_averaged_over_episodes(dones):
    logprobs, weights = torch.tensor([-1.0, -2.0, -1.0, -0.5], requires_grad=True), REWARDS.clone().requires_grad_()
    loss = losses.policy_loss(logprobs, weights, dones)
    loss.backward()
    assert loss.item() == (1 + 4 + 3 + 2) / 2
    assert_close(logprobs.grad, -REWARDS / 2)
    assert weights.grad is None


def test_a_column_of_values_is_not_broadcast_into_a_square():
    assert losses.value_loss(REWARDS[:, None] + 2, REWARDS) == 4
    with pytest.raises(InputError, match="one value for each step"):
        losses.value_loss(torch.zeros(1), REWARDS)
