"""Checkpoints with recordings of their own library's actions. `make record-libraries` writes `recorded/`."""

import shutil
from pathlib import Path

import numpy as np
import torch
import yaml

from policyport.models.weights import upstream_names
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
        action = agent.act((recording["obs"] if obs is None else obs)[step], **reward)
        actions.append(np.column_stack(action) if isinstance(action, tuple) else action)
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


def upstream_weights(policy):
    """A family's weights under the names that its library gives them."""
    weights = policy.network.state_dict()
    return {theirs: weights[ours] for ours, theirs in upstream_names(policy.network).items()}


def assert_same_scores(policy, original, steps=6):
    """Over an episode, each with its own state."""
    torch.manual_seed(0)
    ports = [{x.name: torch.from_numpy(x.zeros(3)) for x in each.input_ports()} for each in (policy, original)]
    for _ in range(steps):
        drawn = {
            name: (255 * torch.rand(x.shape)).to(x.dtype) if x.dtype == torch.uint8 else torch.randn(x.shape)
            for name, x in ports[0].items()
            if name != "state"
        }
        made = [each.eval()(own | drawn) for each, own in zip((policy, original), ports, strict=True)]
        torch.testing.assert_close(made[0]["scores"], made[1]["scores"])
        for own, results in zip(ports, made, strict=True):
            own |= {"state": results["next_state"]} if "state" in own else {}
