"""Exports each example policy, and plays its ONNX file in its environment."""

import tempfile
from pathlib import Path

import numpy as np
import tasks

import policyport
from policyport.api.sources import resolve_policy

EXAMPLES = {"cartpole": "actor_critic_separate", "pendulum": "td3", "blind_cartpole": "actor_critic_recurrent"}


def export(name, folder):
    env = getattr(tasks, name)()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    policy = resolve_policy(EXAMPLES[name], weights=Path(__file__).with_name(f"{name}.safetensors"), **spaces)
    policyport.export_policy(policy, folder)
    return policyport.load_agent(folder, backend="onnx")


def returns(name, agent, episodes, forgets=False):
    """With `forgets`, the agent's memory is cleared before every step."""
    env, totals = getattr(tasks, name)(), np.zeros(episodes)
    for episode in range(episodes):
        obs, done = env.reset(seed=1000 + episode)[0], False
        agent.reset()
        while not done:
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            totals[episode] += reward
            done = terminated or truncated
            if forgets:
                agent.reset()
    return totals


def show(label, totals):
    print(f"{label:32} mean {totals.mean():7.1f}   std {totals.std():6.1f}   worst {totals.min():7.1f}")


if __name__ == "__main__":
    for name in EXAMPLES:
        with tempfile.TemporaryDirectory() as folder:
            agent = export(name, Path(folder) / name)
            show(name, returns(name, agent, 100))
            if name == "blind_cartpole":
                show(f"{name}, memory cleared", returns(name, agent, 100, forgets=True))
