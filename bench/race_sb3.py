"""A 64-64 PPO policy behind VecNormalize, at batch 1: our agent, Stable-Baselines3's predict, and its export guide.

Each contender takes the raw observation and gives the ready action. They must agree before they are timed.
"""

import io
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from racing import markdown_table, race
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import policyport
from policyport.runtime.onnx import open_session

OBSERVATIONS, ACTIONS = 17, 6


class Shapes(gymnasium.Env):
    """HalfCheetah's spaces. The race needs no dynamics."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBSERVATIONS,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (ACTIONS,), np.float32)


class Deterministic(torch.nn.Module):
    """What the guide exports: the policy's whole forward, which gives the action, value and log-probability."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, obs):
        return self.policy(obs, deterministic=True)


def guide_agent(model, normalizer):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, OBSERVATIONS),)
        torch.onnx.export(Deterministic(model.policy), example, file, input_names=["input"], dynamo=False)
    session, statistics = open_session(file.getvalue()), normalizer.obs_rms
    mean, std = (x.astype(np.float32) for x in (statistics.mean, np.sqrt(statistics.var + normalizer.epsilon)))

    def act(obs):
        normalised = ((obs - mean) / std).clip(-normalizer.clip_obs, normalizer.clip_obs)
        return session.run(None, {"input": normalised[None]})[0][0].clip(-1, 1)

    return act


def main():
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    normalizer = VecNormalize(DummyVecEnv([Shapes]), training=False)
    normalizer.obs_rms.update(random.normal(1, 3, (1000, OBSERVATIONS)))
    model = PPO("MlpPolicy", normalizer, seed=0, device="cpu")
    model.policy.action_net.weight.data *= 100  # It starts near zero, where any two policies agree.
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.zip"))
        normalizer.save(Path(folder, "vecnormalize.pkl"))
        policyport.export_policy(policyport.import_policy(Path(folder, "model.zip")), Path(folder, "bundle"))
        agents = {name: policyport.load_agent(Path(folder, "bundle"), name) for name in ("onnx", "native")}
    contenders = {
        "`predict`": lambda obs: model.predict(normalizer.normalize_obs(obs), deterministic=True)[0],
        "the guide's ONNX file": guide_agent(model, normalizer),
        **{f"`agent.act`, {name}": agent.act for name, agent in agents.items()},
    }
    inputs = [(obs,) for obs in random.normal(1, 3, (64, OBSERVATIONS)).astype(np.float32)]
    expected, *others = ([act(*arguments) for arguments in inputs] for act in contenders.values())
    for actions in others:
        np.testing.assert_allclose(actions, expected, atol=1e-5)

    times = race(contenders, inputs, rounds=200)
    predict, guide = list(times.values())[:2]
    rows = [(name, f"{us:.2f}", f"{guide / us:.2f}x", f"{predict / us:.1f}x") for name, us in times.items()]
    print(markdown_table(["Call", "µs", "Against the guide", "Against `predict`"], rows))


if __name__ == "__main__":
    main()
