"""The blocks, against their formulas and against torch's own layers and distributions."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn.functional import one_hot
from torch.testing import assert_close

from policyport.models.blocks.actions import Choices
from policyport.models.blocks.distributions import Categorical, Gaussian, SquashedGaussian, epsilon_greedy
from policyport.models.blocks.moments import Moments
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.options.base import ActionSpace
from policyport.models.weights import upstream_names

DRAWS = 40_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(sum), st.floats(-100, 100))
def test_moments_do_not_depend_on_how_samples_are_batched(sizes, offset):
    samples, moments = offset + torch.randn(sum(sizes), 2, 3), Moments([2, 3])
    for batch in samples.split(sizes):
        moments.update(batch)
    assert_close(moments.mean, samples.mean(0), atol=1e-4, rtol=1e-5)
    assert_close(moments.var, samples.var(0, correction=0), atol=1e-4, rtol=1e-4)
    assert moments.count == sum(sizes)


def test_a_constant_feature_normalises_to_zero():
    moments = Moments([2])
    moments.update(torch.full((4, 2), 3.0))
    assert moments(torch.full((1, 2), 3.0)).tolist() == [[0.0, 0.0]]


def test_the_count_keeps_growing_in_a_long_run():
    moments = Moments([1], count=2.0**25)
    moments.update(torch.zeros(1, 1))
    assert moments.count == 2**25 + 1


@pytest.mark.parametrize(("kind", "layer"), [("lstm", nn.LSTM), ("gru", nn.GRU), ("rnn", nn.RNN)])
def test_unrolling_matches_torch(kind, layer):
    ours, theirs = Recurrent(kind, 3, 4, layers=2), layer(3, 4, 2)
    ours.load_state_dict({key: theirs.state_dict()[name] for key, name in upstream_names(ours).items()})
    x, h, c = torch.randn(6, 5, 3), torch.randn(2, 5, 4), torch.randn(2, 5, 4) if kind == "lstm" else None
    y, state = ours.unroll(x, ours.pack(h, c))
    expected, last = theirs(x, h if c is None else (h, c))
    assert_close((y, *ours.unpack(state).values()), (expected, *(last if kind == "lstm" else [last])))
    assert_close(ours.unroll(x, None)[0], theirs(x)[0])


def test_an_lstm_refuses_half_a_state():
    with pytest.raises(ValueError, match="both h and c"):
        Recurrent("lstm", 3, 4).pack(torch.zeros(1, 2, 4), None)


def test_categorical_matches_torch():
    ours, other = (Categorical(torch.randn(3, 2, 5).log_softmax(-1)) for _ in range(2))
    theirs, their_other = (distributions.Categorical(logits=x.log_probs) for x in (ours, other))
    action = theirs.sample()
    assert_close(ours.logprob(action), theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.kl(other), distributions.kl_divergence(theirs, their_other))


def test_a_choice_that_is_ruled_out_adds_nothing():
    ruled_out = Categorical(torch.tensor([0.5, 0.5, 0.0]).log())
    assert ruled_out.entropy() == pytest.approx(math.log(2))
    assert ruled_out.kl(ruled_out) == 0


def test_several_choices_are_independent():
    choices, logits = Choices(ActionSpace(type="multi_discrete", nvec=(3, 2))), torch.randn(4, 5)
    ours = choices.distribution(choices(logits))
    parts = [distributions.Categorical(logits=block) for block in logits.split([3, 2], 1)]
    action = ours.sample()
    assert_close(ours.logprob(action), parts[0].log_prob(action[:, 0]) + parts[1].log_prob(action[:, 1]))
    assert_close(ours.entropy(), parts[0].entropy() + parts[1].entropy())


def test_bits_are_bernoulli():
    choices, logits = Choices(ActionSpace(type="multi_binary", n=3)), torch.randn(4, 3)
    ours, theirs = choices.distribution(choices(logits)), distributions.Bernoulli(logits=logits)
    action = theirs.sample()
    assert_close(ours.logprob(action), theirs.log_prob(action).sum(1))
    assert_close(ours.entropy(), theirs.entropy().sum(1))
    assert_close(ours.greedy(), (logits > 0).long())


def test_categorical_samples_have_the_stated_frequencies():
    probs = torch.tensor([0.05, 0.25, 0.7])
    samples = Categorical(probs.log().expand(DRAWS, 3)).sample()
    assert_close(one_hot(samples).float().mean(0), probs, atol=0.01, rtol=0)


def test_gaussian_matches_torch():
    ours, other = (Gaussian(torch.randn(3, 2, 4), torch.randn(3, 2, 4) / 2) for _ in range(2))
    theirs, their_other = (distributions.Normal(x.mu, x.log_std.exp()) for x in (ours, other))
    action = theirs.sample()
    assert_close(ours.logprob(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    assert_close(ours.kl(other), distributions.kl_divergence(theirs, their_other).sum(-1))


def test_gaussian_samples_have_the_stated_moments():
    mu, std = torch.tensor([-3.0, 0.5]), torch.tensor([0.1, 2.0])
    samples = Gaussian(mu.expand(DRAWS, 2), std.log().expand(DRAWS, 2)).sample()
    assert_close((samples.mean(0), samples.std(0)), (mu, std), atol=0.03, rtol=0)


def test_a_squashed_gaussian_is_a_tanh_transform():
    base = Gaussian(torch.randn(50, 2) / 2, torch.full((50, 2), -1.0))
    ours = SquashedGaussian(base, torch.tensor([-2.0, 0.0]), torch.tensor([2.0, 1.0]))
    theirs = distributions.TransformedDistribution(
        distributions.Normal(base.mu, base.log_std.exp()), distributions.TanhTransform()
    )
    action, logprob = ours.sample_with_logprob()
    expected = theirs.log_prob((action - torch.tensor([0.0, 0.5])) / torch.tensor([2.0, 0.5])).sum(-1)
    assert_close((logprob, ours.logprob(action)), (expected, expected), atol=1e-3, rtol=0)


def test_epsilon_greedy_explores_uniformly():
    actions = epsilon_greedy(torch.tensor([0.0, 2.0, 1.0]).expand(DRAWS, 3), 0.3)
    assert_close(one_hot(actions).float().mean(0), torch.tensor([0.1, 0.8, 0.1]), atol=0.01, rtol=0)
