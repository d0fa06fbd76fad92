"""Tiny Stable-Baselines3 runs, and the comparison of an imported policy with their `predict`."""

import base64
import io
import json
import pickle
import zipfile

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from policyport import Agent
from policyport.runtime.eager import EagerRunner
from policyport.runtime.runner import Placement

ROWS = 3
VECTOR = spaces.Box(-np.inf, np.inf, (5,), np.float32)
IMAGE = spaces.Box(0, 255, (40, 38, 3), np.uint8)
# Lopsided, so that clipping cannot pass for rescaling.
TORQUES = spaces.Box(np.float32([-2, 0, -0.5]), np.float32([1, 3, 0.5]))
CHOICES = spaces.Discrete(4)


class Noise(gymnasium.Env):
    """Observations far from standard, in episodes of uneven length."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUES):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(self.observation_space), {}

    def step(self, action):
        return self._draw(self.observation_space), 0.5, bool(self.np_random.random() < 0.2), False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.zeros(len(achieved_goal))

    def action_masks(self):
        space = self.action_space
        count = 2 * space.n if isinstance(space, spaces.MultiBinary) else np.sum(getattr(space, "nvec", 0)) or space.n
        return np.ones(count, bool)

    def _draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Box) and space.dtype.kind == "f":
            sizes = np.linspace(0.5, 3, int(np.prod(space.shape))).reshape(space.shape)
            return self.np_random.normal(sizes - 1, sizes).astype(space.dtype)
        space.seed(int(self.np_random.integers(1 << 30)))
        if len(space.shape or ()) == 3:  # Uniform noise would look the same to a CNN every time.
            return (space.sample() * self.np_random.random(space.shape[-1]) ** 2).astype(np.uint8)
        return space.sample()


def noise_env(observations=VECTOR, actions=TORQUES, seed=0):
    env = DummyVecEnv([lambda: Noise(observations, actions)] * ROWS)
    env.seed(seed)
    return env


def normalized(env, **options):
    return VecNormalize(env, **{"clip_obs": 1.5, "epsilon": 0.05} | options)


def trained(algorithm, policy, env, **options):
    """A few steps fill the statistics. The weights are then shaken, so that every one of them matters."""
    name = algorithm.__name__
    if name in ("PPO", "RecurrentPPO", "MaskablePPO"):
        options = {"n_steps": 4, "batch_size": 4 * ROWS, "n_epochs": 1} | options
    elif name == "TRPO":
        options = {"n_steps": 4, "batch_size": 4 * ROWS, "cg_max_steps": 1, "n_critic_updates": 1} | options
    elif name not in ("A2C", "ARS"):
        options = {"buffer_size": 60, "learning_starts": 100} | options
    model = algorithm(policy, env, seed=0, device="cpu", **options)
    if name != "ARS":
        model.learn(4 * ROWS)
    shake(model.policy)
    return model


def shake(module):
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.state_dict().items():
        if weight.is_floating_point():
            fan_in = weight[0].numel() if weight.dim() > 1 else 25
            weight += torch.randn(weight.shape, generator=generator) / fan_in**0.5
            if name.endswith("var"):
                weight.abs_()


def save(model, folder, name="model", statistics="vecnormalize.pkl"):
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / f"{name}.zip")
    if statistics and model.get_vec_normalize_env() is not None:
        (folder / statistics).parent.mkdir(exist_ok=True)
        model.get_vec_normalize_env().save(folder / statistics)
    return folder / f"{name}.zip"


def eager_agent(policy, seed=None):
    return Agent(EagerRunner(policy, Placement()), seed)


def assert_acts_as(agent, model, steps=12, fed_from=None):
    """Runs the model in its own wrappers, and the agent on what the bare environments emit.

    `fed_from` is the wrapper whose observations the agent gets, if not the bare ones.
    """
    env, statistics = model.get_env(), model.get_vec_normalize_env()
    if statistics is not None:
        statistics.training = False
    recorded = _Recorder(fed_from or env.unwrapped)
    obs, state, done, seen = env.reset(), None, np.ones(ROWS, bool), []
    for _ in range(steps):
        expected, state = model.predict(obs, state, done, deterministic=True)
        agent.reset(done)
        np.testing.assert_allclose(agent.act(recorded.obs), expected, rtol=1e-4, atol=1e-4)
        seen.append(expected)
        obs, _, done, _ = env.step(expected)
    recorded.stop()
    assert len(np.unique(seen)) > 1, "a constant action would hide a fault"


class _Recorder:
    """Keeps a copy of the latest observation of one layer of a VecEnv."""

    def __init__(self, env):
        self.env, reset, step_wait = env, env.reset, env.step_wait
        env.reset = lambda: self._keep(reset())
        env.step_wait = lambda: (lambda obs, *rest: (self._keep(obs), *rest))(*step_wait())

    def _keep(self, obs):
        self.obs = {key: part.copy() for key, part in obs.items()} if isinstance(obs, dict) else obs.copy()
        return obs

    def stop(self):
        del self.env.reset, self.env.step_wait


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, contents, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def edit(path, weights=None, **fields):
    """Rewrite a saved model. `weights` changes its state_dict in place; each of `fields` is pickled into `data`."""
    contents = members(path)
    data = json.loads(contents["data"])
    for name, value in fields.items():
        data[name] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    contents["data"] = json.dumps(data)
    if weights is not None:
        state, buffer = torch.load(io.BytesIO(contents["policy.pth"])), io.BytesIO()
        weights(state)
        torch.save(state, buffer)
        contents["policy.pth"] = buffer.getvalue()
    return write_zip(path, contents)
