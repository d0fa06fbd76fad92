"""`export` and `inspect` as a user calls them."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

import policyport
from policyport.cli.main import main

WEIGHTS = Path(__file__).parents[2] / "models" / "cartpole.safetensors"
EXAMPLE = ["actor_critic_separate", "--env", "CartPole-v1", "--weights", WEIGHTS]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return call


def test_the_example_exports_and_balances_the_pole(run):
    status, printed, progress = run("export", *EXAMPLE, "--name", "pole", "--outputs", "value", "-o", "out")
    assert status == 0 and "pole: passed" in printed and "untrained" not in printed and "Writing ONNX" in progress

    agent, env = policyport.load_agent("out"), gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    for _ in range(500):
        obs, _, fell, _, _ = env.step(agent.act(obs))
        assert not fell
    assert set(agent.outputs) == {"action", "value"}

    status, printed, _ = run("export", "out", "--opset", 15, "--mask", "-o", "out", "--json")
    found = json.loads(printed)
    assert status == 0 and found["check"]["passed"] and found["onnx"]["opset"] == 15
    assert [port["name"] for port in found["step"]["inputs"]] == ["obs", "mask"]
    assert [port["name"] for port in found["step"]["outputs"]] == ["action", "value"]
    assert "opset 15, IR version 8" in run("inspect", "out")[1]


def test_inspect_shows_where_each_setting_came_from(run):
    status, printed, _ = run("inspect", "c51", "--env", "CartPole-v1", "--atom-num", 21)
    assert status == 0 and "atom_num = 21  (given)" in printed and "untrained" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.zip"], "no file or folder"),
        (["c52"], "policyport families"),
        (["c51", "--atoms", "3"], "atom_num"),
        (["c51", "--env", "Nowhere-v0"], "Nowhere"),
        (["c51", "--env", "Pendulum-v1"], "Discrete"),
        (["c51", "--outputs", "nothing"], "Choose from"),
        (["c51", "--opset", "9"], "15"),
        (["c51", "--target", "toaster"], "unity"),
        (["c51", "--seed", "x"], "seed"),
        (["c51", "--weights", WEIGHTS], "--env"),
        (["td3", "--observation-space", "{type: box, shape: [3]}", "--weights", WEIGHTS], "--action-space"),
        (["c51", "--env", "CartPole-v1", "--weights", WEIGHTS], "actor_critic_separate"),
        (["c51", "--env", "CartPole-v1", "--weights", "absent.pt"], "absent.pt"),
        ([WEIGHTS, "--weights", WEIGHTS], "family"),
    ],
)
def test_bad_input_is_one_message_and_no_folder(run, arguments, message):
    status, printed, errors = run("export", *arguments, "-o", "out")
    assert (status, printed) == (2, "") and not Path("out").exists()
    assert errors.count("error: ") == 1 and message in errors.partition("error: ")[2]


def test_a_runs_folder_is_never_mistaken_for_the_family_of_its_name(run):
    Path("c51").mkdir()
    status, _, errors = run("export", "c51", "-o", "out")
    assert status == 2 and "./c51" in errors


def test_help_imports_nothing_heavy():
    program = (
        "import sys, policyport.cli.main; print(*{'torch', 'numpy', 'pydantic', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_the_program_ends_with_its_output_whole_and_nothing_but_progress_on_stderr(tmp_path):
    command = [sys.executable, "-m", "policyport", "export", *EXAMPLE, "-o", tmp_path / "out", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)
    assert [line for line in done.stderr.splitlines() if not line.startswith("[")] == []
    assert subprocess.run([*command[:3], "check", tmp_path / "absent"], capture_output=True).returncode == 2
