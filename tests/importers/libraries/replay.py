"""Checkpoints with recordings of their own library's actions. `make record-libraries` writes `recorded/`."""

import shutil
from pathlib import Path

import numpy as np
import torch
import yaml

from policyport.runtime.agent import Agent
from policyport.runtime.eager import EagerRunner
from policyport.runtime.runner import Placement

RECORDED = Path(__file__).parent / "recorded"
PUBLISHED = Path(__file__).parents[4] / "shared" / "policies"


def eager_agent(policy):
    return Agent(EagerRunner(policy, Placement()), None)


def replay(agent, folder, obs=None):
    """The agent's actions, and the recorded ones."""
    recording, actions = dict(np.load(folder / "expected.npz")), []
    for step, first in enumerate(recording["first"]):
        agent.reset(first)
        reward = {"reward": recording["reward"][step]} if "reward" in recording else {}
        actions.append(agent.act((recording["obs"] if obs is None else obs)[step], **reward))
    return np.array(actions), recording["action"]


def assert_replays(agent, folder, tolerance=2e-5):
    made, expected = replay(agent, folder)
    assert made.shape == expected.shape
    np.testing.assert_allclose(made, expected, rtol=tolerance, atol=tolerance)


class Run:
    """A copy of a recorded run, to change."""

    def __init__(self, name, parent):
        self.folder = Path(shutil.copytree(RECORDED / name, parent / name))
        self.config = next(self.folder.rglob("*.yaml"), None)
        self.checkpoint = next(self.folder.rglob("*.pt*"), None)

    def set(self, key, value):
        settings = place = yaml.safe_load(self.config.read_text())
        *parents, last = key.split(".")
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = value
        self.config.write_text(yaml.safe_dump(settings))
        return self

    def change_weights(self, change):
        saved = torch.load(self.checkpoint, weights_only=False)
        torch.save(change(saved) or saved, self.checkpoint)
        return self
