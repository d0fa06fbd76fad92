import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import policyport
from policyport.contract.bundle import Bundle
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.runtime import onnx_cuda
from policyport.runtime.agent import Agent
from policyport.runtime.onnx import OnnxRunner
from policyport.runtime.runner import Placement

OBS = np.zeros(6, np.float32)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.mark.parametrize("backend", ["onnx", "native", "auto"])
def test_running_the_onnx_file_never_imports_torch(bundle_of, backend):
    program = (
        "import sys, policyport; agent = policyport.load_agent(sys.argv[1], sys.argv[2]); agent.act([0] * 6);"
        "print(agent.backend, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, bundle_of("clipped"), backend], text=True)
    used, imported = printed.split()
    assert used in ("onnx", "native") and backend in ("auto", used) and imported == "False"


@pytest.mark.parametrize(("name", "backend"), [("policy.onnx", "onnx"), ("policy.pt", "auto"), ("policy.pt2", "pt2")])
def test_a_model_file_runs_without_its_bundle(bundle_of, tmp_path, name, backend):
    alone = shutil.copy(bundle_of("clipped") / name, tmp_path / name.replace("policy", "walker").upper())
    expected = policyport.load_agent(bundle_of("clipped"), "eager").act(OBS)
    np.testing.assert_allclose(policyport.load_agent(alone, backend).act(OBS), expected, atol=1e-5)


def test_a_pt2_archive_loads_only_when_named(bundle_of, tmp_path):
    with pytest.raises(InputError, match="can run code"):
        policyport.load_agent(shutil.copy(bundle_of("clipped") / "policy.pt2", tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tflite"}, "Unknown backend"),
        ({"device": "gpu"}, "Unknown device"),
        ({"threads": 0}, "threads is 0"),
        ({"backend": "cudagraph"}, "cannot run .* on cpu"),
        ({"backend": "native", "device": "cuda"}, "cannot run .* on cuda"),
    ],
)
def test_a_senseless_placement_is_refused(bundle_of, options, message):
    with pytest.raises(InputError, match=message):
        policyport.load_agent(bundle_of("clipped"), **options)


@without_gpu
@pytest.mark.parametrize("backend", ["auto", "eager", "torchscript", "pt2", "onnx", "cudagraph", "tensorrt"])
def test_a_missing_gpu_is_an_error_and_never_the_cpu(bundle_of, backend, monkeypatch, capsys):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with pytest.raises(BackendUnavailable, match=r"CUDA|Tensorrt"):
        policyport.load_agent(bundle_of("clipped"), backend, "cuda")
    assert capsys.readouterr().out == ""


def test_tensorrt_is_refused_while_it_would_use_tf32(bundle_of, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with pytest.raises(BackendUnavailable, match="NVIDIA_TF32_OVERRIDE=0"):
        policyport.load_agent(bundle_of("clipped"), "tensorrt", "cuda")


def test_two_onnx_runtimes_that_overwrote_each_other_are_named(bundle_of, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(onnx_cuda.metadata, "distributions", lambda name: [name])
    with pytest.raises(BackendUnavailable, match="pip uninstall onnxruntime onnxruntime-gpu"):
        policyport.load_agent(bundle_of("clipped"), "onnx", "cuda")


def test_the_binding_for_onnx_runtimes_gpu_providers_carries_memory(bundle_of):
    """Its buffers are on the CPU here, which runs all of its logic."""

    class OnDevice(OnnxRunner):
        def bind(self, batch):
            return onnx_cuda.DeviceBinding(self, batch, onnxruntime.OrtValue.ortvalue_from_numpy)

    agent = Agent(OnDevice(Bundle(bundle_of("adder")).read("policy.onnx"), Placement()))
    obs, reward = np.ones((2, 1), np.float32), [10, 20]
    assert agent.act(obs).tolist() == [[4], [4]]
    with pytest.raises(ValueError, match="NaN or infinite"):
        agent.act(obs * 3e38, reward)
    agent.reset([True, False])
    assert agent.act(obs, reward).tolist() == [[4], [28]]
    assert agent.act(obs, reward).tolist() == [[18], [52]]


@pytest.mark.parametrize("backend", ["eager", "torchscript", "pt2"])
def test_torchs_own_settings_are_left_as_they_were(bundle_of, backend):
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    policyport.load_agent(bundle_of("clipped"), backend, threads=threads + 1).act(OBS)
    assert torch.get_num_threads() == threads and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), random_state)
