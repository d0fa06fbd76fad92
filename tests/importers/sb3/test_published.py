"""Policies that other people trained, against recordings of Stable-Baselines3's `predict`."""

from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import policyport
from tests.importers.sb3.runs import eager_agent

POLICIES = Path(__file__).parents[4] / "shared" / "policies"
RECORDED = sorted(path.parent.name for path in POLICIES.glob("sb3-*/expected.npz"))

pytestmark = pytest.mark.skipif(not RECORDED, reason="The published policies are not beside the checkout")


def assert_replays(step, shapes, recording):
    """`step` maps the input arrays, in the order of `shapes`, to the output arrays."""
    state = np.zeros((3, *shapes.get("state", (0,))), np.float32)
    for index, (first, expected) in enumerate(zip(recording["first"], recording["action"], strict=True)):
        state = np.where(first[:, None], np.float32(0), state)
        action, *rest = step([state if name == "state" else recording[name][index].astype("f") for name in shapes])
        state = rest[0] if rest else state
        np.testing.assert_allclose(action, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", RECORDED)
def test_the_files_alone_give_the_recorded_actions(name, tmp_path):
    policyport.export_policy(policyport.import_policy(POLICIES / name), tmp_path)
    recording = dict(np.load(POLICIES / name / "expected.npz"))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx", providers=["CPUExecutionProvider"])
    shapes = {port.name: port.shape[1:] for port in session.get_inputs()}
    assert_replays(lambda inputs: session.run(None, dict(zip(shapes, inputs, strict=True))), shapes, recording)
    script = torch.jit.load(tmp_path / "policy.pt")
    assert_replays(lambda inputs: [y.numpy() for y in script(*map(torch.from_numpy, inputs))], shapes, recording)


def test_the_2020_layout_swings_the_pendulum_up():
    agent, env = (
        eager_agent(policyport.import_policy(POLICIES / "sb3-sac-pendulum-2020")),
        gymnasium.make("Pendulum-v1"),
    )
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        for _ in range(200):
            obs, *_ = env.step(agent.act(obs))
        assert obs[0] > 0.95, "the cosine of the angle from upright"


def test_a_policy_class_from_another_library_is_refused_with_the_live_route():
    with pytest.raises(policyport.InputError, match=r"FeedForward32Policy.*import_policy\(model\)"):
        policyport.import_policy(POLICIES / "sb3-ppo-custom-policy")
