"""The saved file: its versions, its bytes, and a program that runs it without this package."""

import subprocess
import sys

import onnx
import pytest

import policyport
from policyport.contract.errors import ExportError
from tests.export.deployed import DAMAGES, ROOT, mixed_ports, replay

PYTHON_PROGRAM = [sys.executable, ROOT / "export/python/replay.py"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowered") / "bundle"
    return policyport.export_policy(mixed_ports(sample=True, mask=True), folder, opset=15, target="onnxruntime-1.11")


def test_a_lowered_file_is_valid_checked_and_described(exported):
    model = onnx.load(exported.bundle.path / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert exported.report.passed
    assert (model.opset_import[0].version, model.ir_version) == (15, 8)
    assert exported.bundle.manifest.onnx.model_dump() == {"opset": 15, "ir_version": 8, "target": "onnxruntime-1.11"}
    assert [value.name for value in model.graph.value_info if value.name == "scores"] == ["scores"]


def test_another_process_and_folder_give_the_same_bytes(exported, tmp_path):
    code = """
import sys
from policyport.export import onnx, program
from tests.export.deployed import mixed_ports
policy = mixed_ports(sample=True, mask=True).deployed()
model = onnx.from_program(program.capture(policy.step, policy.spec()))
sys.stdout.buffer.write(onnx.finish(model, policy.spec(), 15))
"""
    environment = {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "4711", "OMP_NUM_THREADS": "1"}
    made = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert made.stdout == exported.bundle.read("policy.onnx")
    assert made.stderr == b""
    assert str(ROOT).encode() not in made.stdout


def test_a_float64_port_is_refused_by_name(tmp_path):
    with pytest.raises(ExportError, match=r"unity has no float64, and the port 'obs\.joints'"):
        policyport.export_policy(mixed_ports(), tmp_path / "bundle", target="unity")
    assert not list(tmp_path.iterdir())


def test_the_python_program_replays_a_bundle(exported):
    result = replay(PYTHON_PROGRAM, [exported.bundle.path])
    assert (result.returncode, result.stderr) == (0, "")
    assert "passed" in result.stdout


@pytest.mark.parametrize(("damage", "status", "words"), DAMAGES)
def test_the_python_program_fails_a_damaged_bundle(exported, tmp_path, damage, status, words):
    result = replay(PYTHON_PROGRAM, [damage(exported.bundle.path, tmp_path / "damaged")])
    assert result.returncode == status
    assert words in result.stdout + result.stderr
