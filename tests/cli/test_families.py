import json
import subprocess
import sys

import pytest

from policyport.cli.main import main
from policyport.models.catalogue import FAMILIES


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["families", *arguments])
    return stop.value.code, *capsys.readouterr()


def test_lists_every_family_with_its_options(capsys):
    status, out, _ = run(capsys)
    assert status == 0 and all(f"{name}: " in out for name in FAMILIES)
    assert "atom_num=51" in out and "backbone.hidden_layers=[64,64]" in out


def test_json_names_actions_and_allowed_values(capsys):
    entries = {entry["name"]: entry for entry in json.loads(run(capsys, "--json")[1])}
    assert len(entries) == 31 and entries["recurrent_sac"]["actions"] == ["Box", "Discrete"]
    assert {"name": "rnn", "default": "LSTM", "choices": ["LSTM", "GRU"], "types": []} in entries["drqn"]["options"]


def test_one_family_shows_the_options_of_every_type(capsys):
    assert "representation.kernels" in run(capsys, "Dueling-DQN")[1]


def test_an_unknown_family_is_bad_input(capsys):
    status, out, err = run(capsys, "dqm")
    assert (status, out) == (2, "") and "Did you mean dqn" in err


def test_listing_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from policyport.cli.main import main; main(['families'])"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
