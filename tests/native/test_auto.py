"""When the default backend takes native code, and when it leaves it."""

import logging
import shutil
import subprocess
import sys

import pytest

import policyport
from policyport.contract.errors import BackendUnavailable
from policyport.native.lowering.operators import OPERATORS
from policyport.runtime import auto


@pytest.fixture
def path(bundle_of):
    return bundle_of("clipped").path


@pytest.fixture
def reason_for_onnx(caplog):
    def load(path):
        with caplog.at_level(logging.INFO, "policyport"):
            assert policyport.load_agent(path).backend == "onnx"
        return caplog.text

    return load


def test_a_second_load_imports_no_other_runtime(path, cache_folder):
    assert policyport.load_agent(path).backend == "native"
    script = (
        "import sys, policyport; agent = policyport.load_agent(sys.argv[1]); agent.act([0] * 6);"
        "print(agent.backend, *{'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).split() == ["native"]


def test_compiling_never_imports_torch(path, cache_folder):
    script = "import sys, policyport; policyport.load_agent(sys.argv[1], 'native'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_an_unsupported_operator_is_named(path, cache_folder, monkeypatch, reason_for_onnx):
    monkeypatch.delitem(OPERATORS, "Tanh")
    assert "Tanh" in reason_for_onnx(path)
    with pytest.raises(BackendUnavailable, match="Tanh"):
        policyport.load_agent(path, "native")


def test_miscompiled_code_is_not_used_and_fails_the_check(path, miscompile, reason_for_onnx):
    assert "should be" in reason_for_onnx(path)
    assert not policyport.check_bundle(path, backends=["native"]).passed


def test_slower_code_is_not_used(path, cache_folder, monkeypatch, reason_for_onnx):
    monkeypatch.setattr(auto, "_fastest_steps", lambda runners, inputs: [2.0, 1.0])
    assert "2.00 times as slow" in reason_for_onnx(path)


def test_a_file_without_recorded_steps_stays_on_onnx_runtime(path, tmp_path, reason_for_onnx):
    lone = shutil.copy(path / "policy.onnx", tmp_path)
    assert "vectors.npz" in reason_for_onnx(lone)
    assert policyport.load_agent(lone, "native").backend == "native"
