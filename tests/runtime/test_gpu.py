"""What only a CUDA device can show. The agent's own tests run on it too."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import policyport
from policyport.contract import spaces
from policyport.contract.bundle import Bundle
from policyport.contract.errors import BackendUnavailable, NonFiniteOutput
from policyport.contract.ports import example_inputs
from policyport.models.blocks.layers import ToFloat
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.runtime.backends import load_runner
from policyport.runtime.runner import Placement
from tests.parity.policies import POLICIES, chain, unbounded

pytestmark = pytest.mark.gpu

BACKENDS = ["eager", "torchscript", "pt2", "cudagraph"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough for tensor cores to be chosen."""
    features = [nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))]
    policy = chain("wide", unbounded(512), spaces.Box(shape=(8,)), [ToFloat()], 512, features=features)
    return policyport.export_policy(policy, tmp_path_factory.mktemp("wide")).bundle.path


def test_the_default_on_a_gpu_is_the_cuda_graph(bundle_of):
    agent = policyport.load_agent(bundle_of("clipped"), device="cuda")
    assert (agent.backend, agent.device) == ("cudagraph", "cuda")
    assert torch.cuda.get_device_name() in agent.runner.provider


@pytest.mark.parametrize("name", [*POLICIES, "adder", "gridworld", "sampled"])
def test_the_check_passes_on_the_device(bundle_of, name):
    report = policyport.check_bundle(bundle_of(name), backends=BACKENDS, device="cuda")
    assert [verdict.status for verdict in report.verdicts] == ["passed"] * len(BACKENDS), report.summary()


@pytest.mark.parametrize("backend", BACKENDS)
def test_tf32_is_used_only_when_asked_for(wide, backend, random):
    obs = random.normal(size=(256, 512)).astype(np.float32)
    expected = policyport.load_agent(wide, "eager").act(obs)

    def error(**options):
        return np.abs(policyport.load_agent(wide, backend, "cuda", **options).act(obs) - expected).max()

    torch.set_float32_matmul_precision("high")  # As training scripts do.
    try:
        assert error() < 5e-5
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    if torch.cuda.get_device_capability() >= (8, 0):
        assert error(tf32=True) > 2e-4


def test_a_graph_acts_the_same_from_any_stream_and_thread(bundle_of):
    agent, obs = policyport.load_agent(bundle_of("adder"), device="cuda"), np.ones(1, np.float32)
    actions = [agent.act(obs)]
    with torch.cuda.stream(torch.cuda.Stream()):
        actions.append(agent.act(obs, 0.0))
        agent.reset()
    with ThreadPoolExecutor(1) as pool:
        actions += [pool.submit(agent.act, obs, 0.0).result(), agent.act(obs, 0.0)]
    assert np.ravel(actions).tolist() == [4, 8, 4, 8]


def test_no_replay_sees_an_earlier_observation(bundle_of):
    agent, total = policyport.load_agent(bundle_of("adder"), device="cuda"), 0
    for step in range(5000):
        total += 4 * (step % 7) + (step > 0) * (step % 3)
        assert agent.act(np.float32([step % 7]), float(step % 3)) == total


def test_a_nan_in_memory_on_the_device_stops_the_step(bundle_of):
    agent = policyport.load_agent(bundle_of("masked_lstm"), device="cuda")
    obs, mask = np.zeros(4, np.float32), np.ones(5, bool)
    agent.act(obs, mask=mask)
    agent._binding.write_state(np.full_like(agent.state, np.nan))
    with pytest.raises(NonFiniteOutput):
        agent.act(obs, mask=mask)


def test_changing_the_batch_size_frees_the_old_graph(wide):
    agent = policyport.load_agent(wide, device="cuda")

    def used_after(rounds):
        for batch in [1, 300, 64] * rounds:
            agent.act(np.zeros((batch, 512), np.float32))
        gc.collect()
        return torch.cuda.memory_allocated()

    assert used_after(1) >= used_after(12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_on_device_times_come_one_per_call(bundle_of, backend):
    runner = load_runner(Bundle(bundle_of("goal_gru")), backend, Placement("cuda"))
    seconds = runner.device_seconds(example_inputs(runner.spec.inputs, 4), 5)
    assert len(seconds) == 5 and min(seconds) > 0


def test_a_policy_on_the_gpu_stays_there_and_exports_for_any_device(tmp_path):
    policy, obs = POLICIES["clipped"]().cuda().train(), np.ones(6, np.float32)
    policyport.export_policy(policy, tmp_path)
    assert policy.training and all(weight.is_cuda for weight in policy.parameters())
    expected = policy({"obs": torch.ones(1, 6, device="cuda")})["action"][0].numpy(force=True)
    np.testing.assert_allclose(policyport.load_agent(tmp_path, "onnx").act(obs), expected, atol=1e-5)


def test_a_device_that_is_not_there_is_refused(bundle_of):
    with pytest.raises(BackendUnavailable, match="is not available"):
        policyport.load_agent(bundle_of("clipped"), device=f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
def test_onnx_runtimes_gpu_providers_pass_the_check(bundle_of, backend):
    try:
        policyport.load_agent(bundle_of("goal_gru"), backend, "cuda")
    except BackendUnavailable as error:
        pytest.skip(str(error))
    assert policyport.check_bundle(bundle_of("goal_gru"), backends=[backend], device="cuda").passed


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_check_on_the_device(family, tmp_path):
    policyport.export_policy(example_policy(family), tmp_path)
    report = policyport.check_bundle(tmp_path, backends=BACKENDS, device="cuda")
    assert report.passed, report.summary()
