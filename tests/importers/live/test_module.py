"""Modules in the style of single-file training scripts, against their own greedy arithmetic."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal

import policyport
from policyport import InputError, import_policy
from policyport.contract.actions import StepOptions
from tests.importers.sb3.runs import CHOICES, TORQUES, VECTOR, Noise, eager_agent, shake

OBS = np.random.default_rng(0).normal(0, 2, (32, 5)).astype(np.float32)


def mlp(outputs):
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, outputs))


def clipped(action):
    return action.clamp(torch.tensor(TORQUES.low), torch.tensor(TORQUES.high))


class Agent(nn.Module):
    space = TORQUES

    def __init__(self, outputs=3):
        super().__init__()
        self.actor, self.critic, self.log_std = mlp(outputs), mlp(1), nn.Parameter(torch.zeros(1, outputs))


class Gaussian(Agent):
    def get_action_and_value(self, x, action=None):
        mean = self.actor(x)
        self.last = Normal(mean, self.log_std.expand_as(mean).exp())
        action = self.last.sample() if action is None else action
        return action, self.last.log_prob(action).sum(1), self.last.entropy().sum(1), self.critic(x)

    def greedy(self, x):
        return clipped(self.actor(x))


class Softmax(Agent):
    space = CHOICES

    def __init__(self):
        super().__init__(4)

    def get_action_and_value(self, x, action=None):
        probs = Categorical(logits=self.actor(x / 3.0))
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action), probs.entropy(), self.critic(x)

    def greedy(self, x):
        return self.actor(x / 3.0).argmax(1)


class Factored(Agent):
    space = spaces.MultiDiscrete([2, 3])

    def __init__(self):
        super().__init__(5)

    def get_action_and_value(self, x):
        parts = [Categorical(probs=logits.softmax(1)) for logits in self.actor(x).split([2, 3], 1)]
        return torch.stack([part.sample() for part in parts]).T, self.critic(x)

    def greedy(self, x):
        return torch.stack([logits.argmax(1) for logits in self.actor(x).split([2, 3], 1)], 1)


class Squashed(Agent):
    def forward(self, x):
        return self.actor(x), self.log_std

    def get_action(self, x):
        mean, log_std = self(x)
        drawn = Normal(mean, log_std.exp()).rsample()
        return torch.tanh(drawn) * 0.4, drawn, mean

    def greedy(self, x):
        return clipped(torch.tanh(self.actor(x)) * 0.4)


class Bits(Agent):
    space = spaces.MultiBinary(3)

    def forward(self, x):
        return Bernoulli(logits=self.actor(x)), self.critic(x)

    def greedy(self, x):
        return self.actor(x) > 0


class QValues(Softmax):
    get_action_and_value = None

    def forward(self, x):
        return self.critic(x), self.actor(x.float() / 3.0)


class Picker(Softmax):
    def get_action_and_value(self, x):
        return (-self.actor(x / 3.0)).argmin(1)


class Distributional(Agent):
    space = CHOICES

    def __init__(self):
        super().__init__(4 * 11)
        self.atoms = nn.Buffer(torch.linspace(-5, 5, 11))

    def get_action(self, x):
        masses = torch.softmax(self.actor(x).view(len(x), 4, 11), dim=2)
        action = torch.argmax((masses * self.atoms).sum(2), 1)
        return action, masses[torch.arange(len(x)), action]

    def greedy(self, x):
        return self.get_action(x)[0]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.actor = nn.LSTM(5, 6, num_layers=2), nn.Linear(6, 4)

    def get_action_and_value(self, x, lstm_state, done, action=None):
        keep = (1.0 - done).view(1, -1, 1)
        hidden, lstm_state = self.lstm(x.unsqueeze(0), (keep * lstm_state[0], keep * lstm_state[1]))
        probs = Categorical(logits=self.actor(hidden[0]))
        return probs.sample(), probs.entropy(), lstm_state


def built(kind):
    torch.manual_seed(0)
    module = kind()
    shake(module)
    return module


def imported(module, actions=None, **options):
    return import_policy(module, observation_space=VECTOR, action_space=actions or module.space, **options)


def assert_greedy(agent, module):
    expected = module.greedy(torch.from_numpy(OBS)).detach().numpy()
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(agent.act(OBS), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [Gaussian, Softmax, Factored, Squashed, Bits, QValues, Picker])
def test_a_module_acts_greedily(kind):
    module = built(kind)
    assert_greedy(eager_agent(imported(module)), module)


@pytest.mark.parametrize("kind", [Gaussian, Softmax, Squashed, Distributional])
def test_a_module_exports_without_its_critic(kind, tmp_path):
    module = built(kind)
    (getattr(module, "get_action", None) or module.get_action_and_value)(torch.from_numpy(OBS))
    policyport.export_policy(imported(module), tmp_path)
    assert module.training
    for backend, file in (("onnx", "policy.onnx"), ("torchscript", "policy.pt")):
        assert_greedy(policyport.load_agent(tmp_path, backend), module)
        assert module.critic[0].bias.detach().numpy().tobytes() not in (tmp_path / file).read_bytes()


def test_plain_layers_keep_the_eager_format(tmp_path):
    module = built(Softmax)
    policyport.export_policy(import_policy(module.actor, env=Noise(VECTOR, CHOICES)), tmp_path)
    np.testing.assert_array_equal(
        policyport.load_agent(tmp_path, "eager").act(OBS / 3), module.greedy(torch.tensor(OBS))
    )


def test_sampling_draws_from_the_modules_own_distribution():
    obs, sample = np.repeat(OBS[:1], 20_000, 0), StepOptions(sample=True)
    module = built(Softmax)
    drawn = eager_agent(imported(module).with_options(sample), seed=0).act(obs)
    odds = module.actor(torch.tensor(OBS[0]) / 3).softmax(0).detach()
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / len(obs), odds, atol=0.015)
    module = built(Gaussian)
    drawn = eager_agent(imported(module, spaces.Box(-99, 99, (3,))).with_options(sample), seed=0).act(obs)
    np.testing.assert_allclose(drawn.std(0), module.log_std[0].exp().detach(), rtol=0.03)
    with pytest.raises(InputError, match="no distribution to sample"):
        imported(built(Squashed)).with_options(sample)


def test_an_lstms_state_becomes_the_steps(tmp_path):
    module = built(Remembering)
    policyport.export_policy(imported(module, CHOICES), tmp_path)
    agent, state = policyport.load_agent(tmp_path, "onnx"), None
    for obs in OBS.reshape(8, 4, 5):
        hidden, state = module.lstm(torch.tensor(obs)[None], state)
        np.testing.assert_array_equal(agent.act(obs), module.actor(hidden[0]).argmax(1))
    np.testing.assert_allclose(agent.state[:, :6], state[0][0].detach(), atol=1e-5)


def normalizing_env(transform=lambda obs: np.clip(obs, -1.2, 1.2)):
    env = wrappers.NormalizeObservation(wrappers.ClipAction(Noise()))
    return wrappers.TransformObservation(env, transform, env.observation_space)


def test_an_environments_normaliser_clip_and_action_bounds_move_inside():
    envs, module = gymnasium.vector.SyncVectorEnv([normalizing_env]), built(Gaussian)
    envs.reset(seed=0)
    for _ in range(20):
        envs.step(np.zeros((1, 3), np.float32))
    policy, running = import_policy(module, env=envs), envs.envs[0].env.obs_rms
    seen = ((OBS - running.mean) / np.sqrt(running.var + 1e-8)).clip(-1.2, 1.2)
    expected = module.greedy(torch.tensor(seen).float()).detach()
    np.testing.assert_allclose(eager_agent(policy).act(OBS), expected, atol=1e-5)
    assert not policy.source.left_to_caller
    with pytest.raises(InputError, match="Only a clip can follow"):
        import_policy(module, env=normalizing_env(np.tanh))


class Counting(Agent):
    def forward(self, x):
        self.count = getattr(self, "count", 0) + 1
        return self.actor(x) * self.count


class Centring(Agent):
    def forward(self, x):
        return self.actor(x - x.mean(0))


class Twofold(Agent):
    def forward(self, x):
        return self.actor(x), self.log_std.expand(len(x), 3)


class Needy(Agent):
    def forward(self, x, goal):
        return self.actor(x + goal)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Agent, {}, "has no method forward"),
        (Gaussian, {"method": "act"}, "has no method act"),
        (Gaussian, {"actions": spaces.Box(-1, 1, (7,))}, r"returns float32\[128, 3\].*None of these"),
        (Twofold, {}, "More than one of these"),
        (Counting, {}, "differently each time"),
        (Centring, {}, "mixes the rows"),
        (Needy, {}, "takes x, goal"),
        (lambda: nn.Linear(9, 3), {"actions": TORQUES}, "Check observation_space"),
    ],
)
def test_a_module_that_cannot_be_a_step_is_refused(kind, options, message):
    with pytest.raises(InputError, match=message):
        imported(kind(), **options)


def test_a_module_needs_its_spaces():
    with pytest.raises(InputError, match="Pass env=, or observation_space="):
        import_policy(mlp(3))
