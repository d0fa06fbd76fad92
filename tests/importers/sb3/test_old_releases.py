"""Zips from past releases, made by those releases. `make test-sb3-releases` installs them and runs this."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import policyport
from tests.importers.sb3.runs import eager_agent

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build"
RELEASES = sorted(BUILD.glob("sb3/*/.installed"))


@pytest.mark.slow
@pytest.mark.parametrize("release", [marker.parent for marker in RELEASES], ids=lambda release: release.name)
def test_zips_of_a_past_release_act_as_its_predict(release, tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{BUILD / 'sb3-gym'}"}
    subprocess.run([sys.executable, HERE / "old_release.py", tmp_path], env=environment, check=True)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) > 10
    for folder in folders:
        recording = dict(np.load(folder / "expected.npz"))
        expected = recording.pop("action")
        action = eager_agent(policyport.import_policy(folder)).act(recording.get("obs", recording))
        np.testing.assert_allclose(action, expected, rtol=1e-4, atol=1e-4, err_msg=folder.name)
