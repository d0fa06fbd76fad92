import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from policyport.testing import assert_parity
from tests.parity.planting import doctored, edited_onnx
from tests.parity.policies import POLICIES

# A name that would break a table, a tag and an entity.
AWKWARD = "b|<img src=x>&*"
WITHOUT_TORCH = """
import sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "onnxscript", "gymnasium", "scipy", "safetensors"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
from policyport.cli.main import main
main(sys.argv[1:])
"""


def relu_for_tanh(model):
    for node in model.graph.node:
        node.op_type = "Relu" if node.op_type == "Tanh" else node.op_type


@pytest.fixture(scope="module")
def folder(bundle_of, tmp_path_factory):
    """A sound bundle and a faulty one."""
    folder, sound = tmp_path_factory.mktemp("bundles"), bundle_of("clipped")
    shutil.copytree(sound, folder / "a")
    doctored(sound, folder / AWKWARD, {"policy.onnx": edited_onnx(sound, relu_for_tanh)})
    return folder


def test_every_backend_but_pt2_runs_and_the_report_says_so(folder, check, monkeypatch):
    monkeypatch.setattr("torch.export.load", None)
    status, out, _ = check(folder / "a", "--json")
    run = json.loads(out)
    verdicts = {verdict["backend"]: verdict for verdict in run["reports"][0]["verdicts"]}

    assert (status, run["passed"]) == (0, True)
    assert verdicts.pop("pt2")["reason"].startswith("not run")
    assert {name: x["status"] for name, x in verdicts.items()} == dict.fromkeys(
        ("eager", "torchscript", "onnx", "native"), "passed"
    )
    assert verdicts["onnx"]["batch_sizes"] == [1, 2, 4, 127]


def test_a_file_of_a_bundle_is_checked_alone(folder, check):
    assert check(folder / AWKWARD / "policy.pt")[0] == 0
    assert check(folder / AWKWARD / "policy.onnx")[0] == 1
    assert check(folder / "a" / "policy.pt2")[0] == 2
    assert check(folder / "a" / "policy.pt2", "--backend", "pt2")[0] == 0


def test_a_folder_of_bundles_gives_junit_and_markdown(folder, check, tmp_path):
    junit, markdown = tmp_path / "new" / "junit.xml", tmp_path / "summary.md"
    status, out, _ = check(folder, "--backend", "onnx,torchscript", "--junit", junit, "--markdown", markdown)
    root, rows = ElementTree.parse(junit).getroot(), markdown.read_text().splitlines()[4:]

    assert (status, out.splitlines()[-1]) == (1, "1 of 2 passed")
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == ("4", "1", "0")
    (failed,) = root.findall(".//failure/..")
    assert (failed.get("classname"), failed.get("name")) == (str(folder / AWKWARD), "onnx")
    assert "the activation is relu, and should be tanh" in failed[0].text
    assert [row.replace("\\|", "").count("|") for row in rows] == [5] * 4
    assert r"b\|\<img src=x\>\&\* | onnx | **failed** |" in rows[2]


def test_jobs_give_the_same_verdicts_and_one_bad_path_does_not_stop_the_rest(folder, check, tmp_path):
    arguments = (folder, tmp_path / "absent", "--backend", "onnx", "--replay", folder / "a" / "vectors.npz", "--json")
    (status, serial, error), (parallel_status, parallel, _) = check(*arguments), check(*arguments, "--jobs", 2)

    def outcome(out):
        run = json.loads(out)
        return [(x["path"], x["verdicts"][0]["reason"]) for x in run["reports"]], run["unchecked"]

    assert status == parallel_status == 2
    assert outcome(serial) == outcome(parallel)
    assert [reason is None for _, reason in outcome(serial)[0]] == [True, False]
    assert "absent does not exist" in error


def test_a_machine_without_torch_replays_the_vectors(folder, tmp_path):
    for name in ("a", AWKWARD):
        shutil.copytree(folder / name, tmp_path / "robot" / name, ignore=shutil.ignore_patterns("*.pt", "*.pt2"))
    command = [sys.executable, "-c", WITHOUT_TORCH, "check", tmp_path / "robot", "--json", "--failures", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 1, done.stderr
    for report, status in zip(json.loads(done.stdout)["reports"], ("passed", "failed"), strict=True):
        assert report["reference"] == "the steps recorded in vectors.npz"
        ran = {x["backend"]: x["status"] for x in report["verdicts"] if x["status"] != "skipped"}
        assert ran == {"onnx": status, "native": status}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend", "onxx"], "Unknown backend 'onxx'"),
        (["--device", "gpu"], "Unknown device"),
        (["--device", "cuda:99", "--backend", "eager"], "cuda:99 is not available"),
        (["--jsn"], "--jsn is unknown"),
        (["--obs", "absent.npy"], "absent.npy: No such file"),
        (["--episodes", "0"], "1 to 10000 episodes"),
        (["--port", "obs"], "OURS=THEIRS"),
        (["--replay", __file__], "is not an .npy or .npz file"),
        (["--replay", "x.npz", "--env", "CartPole-v1"], "--replay runs only"),
        (["--against", "absent.zip"], "absent.zip"),
    ],
)
def test_bad_options_exit_2_with_one_message(arguments, words, folder, check):
    status, out, error = check(folder / "a", *arguments)
    assert (status, out, error.count("error:")) == (2, "", 1)
    assert words in error


def test_a_changed_missing_or_lone_file_is_refused(folder, check, tmp_path):
    copy = shutil.copytree(folder / "a", tmp_path / "copy")
    shutil.copy(folder / AWKWARD / "policy.onnx", copy)
    status, _, error = check(copy)
    assert (status, "does not match its hash" in error) == (2, True)
    assert check(copy / "policy.onnx", "--against", folder / "a")[0] == 1

    lone = (copy / "policy.onnx").rename(tmp_path / "lone.onnx")
    for path, words in ((copy, "is missing policy.onnx"), (lone, "--against SOURCE")):
        status, _, error = check(path)
        assert (status, words in error) == (2, True)
    assert check(lone, "--replay", copy / "vectors.npz")[0] == 1


def test_a_bundle_is_checked_against_the_policy_that_it_was_exported_from_with_options(bundle_of, tmp_path):
    bundle, build = bundle_of("masked_lstm"), POLICIES["masked_lstm"]
    assert assert_parity(bundle, against=build(mask=False), backends="onnx").verdicts[0].choices.masked
    with pytest.raises(AssertionError, match="another checkpoint"):
        assert_parity(bundle, against=build(seed=1), backends="onnx", failures=tmp_path)
