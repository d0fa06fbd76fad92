"""Saves models with whichever Stable-Baselines3 is on the path, each with a recording of its `predict`.

test_old_releases.py runs this as a script: python old_release.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch

# What these releases and their gym still expect of NumPy.
vars(np).update(bool8=np.bool_, float=float, int=int, object=object)

import gym  # noqa: E402
import stable_baselines3 as sb3  # noqa: E402
from gym import spaces  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

VERSION = tuple(int(part) for part in sb3.__version__.split(".")[:2])
VECTOR, IMAGE = spaces.Box(-np.inf, np.inf, (5,), np.float32), spaces.Box(0, 255, (40, 38, 3), np.uint8)
TORQUES, CHOICES = spaces.Box(np.float32([-2, 0, -0.5]), np.float32([1, 3, 0.5])), spaces.Discrete(4)
GOALS = spaces.Dict({"observation": VECTOR, "desired_goal": TORQUES, "achieved_goal": TORQUES})
RANDOM = np.random.default_rng(0)


def draw(space):
    if isinstance(space, spaces.Dict):
        return {key: draw(part) for key, part in space.spaces.items()}
    if not isinstance(space, spaces.Box):
        return space.sample()
    if space.dtype == np.uint8:
        return (RANDOM.integers(256, size=space.shape) * RANDOM.random(3) ** 2).astype(np.uint8)
    return RANDOM.normal(1, 2, space.shape).astype(np.float32)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self):
        return draw(self.observation_space)

    def step(self, action):
        return self.reset(), 0.5, False, {}


def models():
    """Each as its name, spaces, whether it is normalised, and how to make it."""

    def make(algorithm, policy="MlpPolicy", options=None, **arguments):
        options = (options or {}) | ({"buffer_size": 50} if hasattr(algorithm, "load_replay_buffer") else {})
        return lambda env: algorithm(policy, env, device="cpu", policy_kwargs=arguments, **options)

    sde, small = {"use_sde": True}, {"features_extractor_kwargs": {"features_dim": 16}}
    noise_net = {"sde_net_arch": [6]} if VERSION < (1, 7) else {}
    yield "ppo", VECTOR, TORQUES, True, make(sb3.PPO)
    yield "ppo-shared", VECTOR, CHOICES, True, make(sb3.PPO, net_arch=[16, {"pi": [8], "vf": [4]}])
    yield "ppo-all-shared", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), False, make(sb3.PPO, net_arch=[8, 8])
    yield "a2c-gsde", VECTOR, TORQUES, True, make(sb3.A2C, options=sde, squash_output=True, **noise_net)
    yield "ppo-cnn", IMAGE, TORQUES, False, make(sb3.PPO, "CnnPolicy", **small)
    if VERSION < (1, 7):
        yield "ppo-cnn-normalised", IMAGE, TORQUES, True, make(sb3.PPO, "CnnPolicy", **small)
    yield "sac", VECTOR, TORQUES, True, make(sb3.SAC)
    yield "sac-gsde", VECTOR, TORQUES, False, make(sb3.SAC, options=sde, **noise_net)
    yield "sac-cnn", IMAGE, TORQUES, False, make(sb3.SAC, "CnnPolicy", **small)
    yield "td3", VECTOR, TORQUES, False, make(sb3.TD3)
    yield "td3-cnn", IMAGE, TORQUES, False, make(sb3.TD3, "CnnPolicy", **small)
    if VERSION >= (0, 8):
        yield "dqn", VECTOR, CHOICES, True, make(sb3.DQN)
        yield "dqn-cnn", IMAGE, CHOICES, False, make(sb3.DQN, "CnnPolicy", **small)
    if (0, 10) <= VERSION < (1, 1):
        her = {"model_class": sb3.SAC, "max_episode_length": 10, "buffer_size": 50, "online_sampling": True}
        yield "her", GOALS, TORQUES, True, lambda env: sb3.HER("MlpPolicy", env, **her)
    if VERSION >= (1, 1):
        yield "dict", GOALS, TORQUES, True, make(sb3.PPO, "MultiInputPolicy")
    if VERSION >= (1, 6):
        import sb3_contrib as contrib

        yield "ars", VECTOR, TORQUES, True, make(contrib.ARS)
        yield "ars-unsquashed", VECTOR, TORQUES, False, make(contrib.ARS, squash_output=False)
        yield "ars-linear", VECTOR, TORQUES, True, make(contrib.ARS, "LinearPolicy", squash_output=True)
        yield "tqc", VECTOR, TORQUES, True, make(contrib.TQC)
        yield "qrdqn", VECTOR, CHOICES, True, make(contrib.QRDQN)


def record(folder, observations, actions, normalizes, make):
    folder.mkdir()
    env = DummyVecEnv([lambda: Noise(observations, actions)])
    env = VecNormalize(env, clip_obs=1.5) if normalizes else env
    env.reset()
    for _ in range(20):
        env.step([actions.sample()])
    model = make(env)
    with torch.no_grad():
        for weight in getattr(model, "model", model).policy.parameters():
            weight += torch.randn(weight.shape) / (weight[0].numel() if weight.dim() > 1 else 25) ** 0.5
    model.save(str(folder / "model.zip"))
    if normalizes:
        env.save(str(folder / "vecnormalize.pkl"))
    raw = [draw(observations) for _ in range(16)]
    action = [model.predict(env.normalize_obs(obs) if normalizes else obs, deterministic=True)[0] for obs in raw]
    if folder.name == "her":
        raw = [np.concatenate([obs["observation"], obs["desired_goal"]]) for obs in raw]
    obs = {key: [each[key] for each in raw] for key in raw[0]} if isinstance(raw[0], dict) else {"obs": raw}
    np.savez(folder / "expected.npz", action=action, **obs)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, *rest in models():
        record(Path(sys.argv[1]) / name, *rest)
