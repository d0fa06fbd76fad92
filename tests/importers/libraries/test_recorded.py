"""Every recorded checkpoint against its own library's inference."""

import numpy as np
import pytest

from policyport import export_policy, import_policy, load_agent
from policyport.contract import spaces
from policyport.models.step.blueprint import dump_policy, load_policy
from tests.importers.libraries.replay import RECORDED, assert_replays, eager_agent

NAMES = sorted(path.name for path in RECORDED.iterdir())
# Between them, these hold every layer that only these importers use.
QUICK = ("rsl_rl-6.1-squashed", "rl_games-1.6.5-lstm-joined")


def imported(name):
    """A hybrid policy does not record its action space."""
    boxes = [spaces.Box.between(low, 2, (1,)) for low in (0, -1, -5)]
    hybrid = spaces.Tuple(spaces=(spaces.Discrete(n=3), *boxes)) if name.endswith("pdqn") else None
    return import_policy(RECORDED / name, action_space=hybrid)


@pytest.mark.parametrize("name", NAMES)
def test_a_run_acts_as_its_library_does_and_can_be_rebuilt(name):
    assert len(np.unique(np.load(RECORDED / name / "expected.npz")["action"])) > 1
    assert_replays(eager_agent(load_policy(*dump_policy(imported(name)))), RECORDED / name)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in NAMES])
def test_the_exported_files_do_too(name, tmp_path):
    export_policy(imported(name), tmp_path)
    for backend in ("onnx", "torchscript", "auto"):
        assert_replays(load_agent(tmp_path, backend=backend), RECORDED / name)
