"""What a bundle holds, and how it reaches its folder."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import policyport
from policyport.contract.bundle import Bundle
from policyport.contract.errors import CheckFailed, InputError
from policyport.export import folder as folders
from policyport.export import torchscript
from tests.parity.policies import POLICIES

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

ROOT = Path(__file__).parents[2]
FILES = {"manifest.json", "vectors.npz", "weights.safetensors", *(f"policy.{x}" for x in ("onnx", "pt", "pt2", "json"))}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return policyport.export_policy(POLICIES["goal_gru"](), tmp_path_factory.mktemp("bundle") / "new" / "gru")


@pytest.fixture
def copied(exported, tmp_path):
    return Path(shutil.copytree(exported.bundle.path, tmp_path / "gru"))


def test_every_format_is_written_and_checked(exported):
    assert set(contents(exported.bundle.path)) == FILES
    passed = {verdict.backend for verdict in exported.report.verdicts if verdict.passed}
    assert passed >= {"eager", "torchscript", "pt2", "onnx"}


def test_each_file_runs_on_its_own_runtime_alone_with_the_same_ports(exported):
    folder, random = exported.bundle.path, np.random.default_rng(0)
    sizes = {"obs.goal": 3, "obs.position": 3, "state": 16}
    ports = {name: random.normal(size=(7, size)).astype(np.float32) for name, size in sizes.items()}
    tensors = {name: torch.from_numpy(value) for name, value in ports.items()}
    made = POLICIES["goal_gru"]()(tensors)
    expected = (made["action"].detach(), made["next_state"].detach())

    session = onnxruntime.InferenceSession(folder / "policy.onnx", providers=["CPUExecutionProvider"])
    assert [(x.name, x.shape) for x in session.get_inputs()] == [(name, ["batch", n]) for name, n in sizes.items()]
    assert [x.name for x in session.get_outputs()] == ["action", "next_state"]
    torch.testing.assert_close(tuple(map(torch.from_numpy, session.run(None, ports))), expected)
    torch.testing.assert_close(torch.jit.load(folder / "policy.pt")(*tensors.values()), expected)
    torch.testing.assert_close(torch.export.load(folder / "policy.pt2").module()(*tensors.values()), expected)


def test_the_onnx_file_is_valid_and_old_enough_for_onnx_runtime_1_16(exported):
    model = onnx.load(exported.bundle.path / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version <= 9 and [entry.version for entry in model.opset_import] == [18]


def test_no_file_holds_a_local_path(exported):
    for name, data in contents(exported.bundle.path).items():
        parts = [data]
        if zipfile.is_zipfile(io.BytesIO(data)):
            archive = zipfile.ZipFile(io.BytesIO(data))
            parts += map(archive.read, archive.namelist())
        for place in (ROOT, sys.prefix, exported.bundle.path.parents[1], Path(policyport.__file__).parent):
            assert not any(os.fsencode(place) in part for part in parts), (name, place)


def test_the_callers_policy_keeps_its_weights_and_modes(tmp_path):
    policy = POLICIES["clipped"]().train()
    policy.network.trunk.eval()
    modes = [part.training for part in policy.modules()]
    weights = {name: value.clone() for name, value in policy.state_dict().items()}
    policyport.export_policy(policy, tmp_path, sample=True)
    assert [part.training for part in policy.modules()] == modes and not policy.options.sample
    assert all(weight.requires_grad for weight in policy.parameters())
    torch.testing.assert_close(policy.state_dict(), weights, rtol=0, atol=0)


def test_a_torch_without_torchscript_still_gets_the_other_formats(tmp_path, monkeypatch):
    for name in ("script", "trace", "freeze", "save", "load"):
        monkeypatch.delattr(torch.jit, name)
    bundle, report = policyport.export_policy(POLICIES["clipped"](), tmp_path)
    assert report.passed and set(bundle.formats) == {"eager", "onnx", "pt2"}


def test_a_file_that_fails_its_check_is_not_kept(copied, monkeypatch):
    before, write = contents(copied), torchscript.to_torchscript
    other = POLICIES["clipped"](seed=1).deployed()
    monkeypatch.setattr(torchscript, "to_torchscript", lambda step, spec, may_trace: write(other.step, spec))
    with pytest.raises(CheckFailed, match=r"torchscript +failed"):
        policyport.export_policy(POLICIES["clipped"](), copied)
    assert contents(copied) == before and list(copied.parent.iterdir()) == [copied]


def test_nan_weights_are_named_and_leave_no_folder(tmp_path):
    policy = POLICIES["clipped"]()
    policy.network.scores.bias.data[0] = np.nan
    with pytest.raises(InputError, match=r"scores\.bias holds NaN"):
        policyport.export_policy(policy, tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())


def test_a_killed_export_leaves_the_earlier_bundle_whole(copied):
    before = contents(copied)
    program = (
        "import os, sys, pathlib; from policyport.export.folder import staged\n"
        "with staged(pathlib.Path(sys.argv[1]), {'policy.onnx': b'new'}): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, copied]).returncode == -signal.SIGKILL
    assert contents(copied) == before


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_bundle_is_replaced_whole(copied, monkeypatch, in_one_step):
    if not in_one_step:
        monkeypatch.setattr(folders, "_exchange", lambda first, second: False)
    with folders.staged(copied, {"policy.onnx": b"new"}):
        assert set(contents(copied)) == FILES
    assert contents(copied) == {"policy.onnx": b"new"} and list(copied.parent.iterdir()) == [copied]


@pytest.mark.parametrize("beside_a_bundle", [True, False])
def test_someones_other_files_are_never_replaced(copied, tmp_path, beside_a_bundle):
    folder = copied if beside_a_bundle else tmp_path
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        policyport.export_policy(POLICIES["clipped"](), folder)
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", sorted(FILES - {"manifest.json"}))
def test_a_changed_file_is_refused(copied, name):
    with (copied / name).open("ab") as file:
        file.write(b"\0")
    for path in (copied, copied / "policy.onnx"):
        with pytest.raises(InputError, match=f"{name} does not match its hash"):
            policyport.load_agent(path, "onnx")


def test_a_deployment_may_leave_behind_the_files_that_it_does_not_run(copied):
    for name in FILES - {"manifest.json", "policy.onnx"}:
        (copied / name).unlink()
    assert policyport.load_agent(copied).act({"goal": [0, 0, 0], "position": [0, 0, 0]}).shape == (2,)
    with pytest.raises(InputError, match=r"policy\.pt is missing"):
        policyport.load_agent(copied, "torchscript")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:200], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "format version 99"),
        (lambda text: json.dumps(json.loads(text) | {"files": {"../secret": "0"}}), "outside the bundle"),
    ],
)
def test_a_bad_manifest_is_refused(copied, change, message):
    manifest = copied / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(InputError, match=message):
        Bundle(copied)


def test_a_manifest_saved_again_on_windows_reads_the_same(exported, copied):
    manifest = copied / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Bundle(copied).manifest == exported.bundle.manifest
