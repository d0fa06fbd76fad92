"""Every family, exported and reloaded, on every backend."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.export.passes import move_to_device_pass

import policyport
from policyport.contract.actions import StepOptions
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.runtime.backends import BACKENDS, load_runner
from policyport.runtime.runner import Placement
from tests.models.cases import CASES, VECTOR, Case, eager, roll, scrambled

CPU_BACKENDS = [name for name, backend in BACKENDS.items() if "cpu" in backend.modules]


def export(policy, switches, folder):
    outputs = policy.network.extra_outputs() if "outputs" in switches else ()
    policy = policy.with_options(StepOptions(sample="sample" in switches, mask="mask" in switches, outputs=outputs))
    return policy, policyport.export_policy(policy, folder).bundle


def assert_tracks(policy, bundle, backend):
    runner = load_runner(bundle, backend, Placement())
    # Exporting traces a batch of 2. Many steps with resets, since one step hides stale state.
    for batch in (1, 5):
        ours, theirs = (roll(policy, run, 12, batch) for run in (eager(policy), runner.run))
        for (_, expected), (_, found) in zip(ours, theirs, strict=True):
            assert found.keys() == expected.keys()
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, rtol=2e-4, atol=2e-4, err_msg=name, strict=True)


@pytest.fixture(scope="module", params=CASES, ids=str)
def exported(request, tmp_path_factory):
    return export(request.param.build(), request.param.switches, tmp_path_factory.mktemp("family") / "bundle")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_tracks_eager_over_episodes(exported, backend):
    assert_tracks(*exported, backend)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_saved_files_follow_their_loader_to_another_device(exported):
    policy, bundle = exported
    ports = [torch.from_numpy(port.zeros(3)).to("meta") for port in policy.input_ports()]
    program = move_to_device_pass(torch.export.load(bundle.path / "policy.pt2"), "meta")
    assert all(value.is_meta for value in program.module()(*ports))
    # TorchScript cannot load there. `map_location` moves its constant tensors, but none that it makes as it runs.
    for node in torch.jit.load(bundle.path / "policy.pt").graph.nodes():
        made, given = ({value.type().kind() for value in values} for values in (node.outputs(), node.inputs()))
        if node.kind() == "prim::Constant":
            assert "DeviceObjType" not in made, node
        elif "TensorType" in made and node.kind().startswith("aten::"):
            has_tensors = any("Tensor" in str(value.type()) for value in node.inputs())
            assert has_tensors or "DeviceObjType" in given, node


@pytest.mark.parametrize("nested", [False, True])
def test_a_hybrid_action_comes_shaped_as_its_space(nested, tmp_path):
    boxes = [spaces.Box(0, 5, (2, 2)), spaces.Box(-1, 1, ())]
    space = spaces.Tuple([spaces.Discrete(2), *([spaces.Tuple(boxes)] if nested else boxes)])
    policy = Case("pdqn", VECTOR, space, {}).build()
    policyport.export_policy(policy, tmp_path / "bundle")
    obs = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    expected = eager(policy)({"obs": obs})["action_params"]
    for backend in ("onnx", "native"):
        agent = policyport.load_agent(tmp_path / "bundle", backend)
        singles, (_, *params) = [agent.act(row) for row in obs], agent.act(obs)
        assert all(space.contains(action) for action in singles)
        np.testing.assert_allclose([spaces.flatten(space, action)[2:] for action in singles], expected, atol=1e-5)
        np.testing.assert_allclose((params[0] if nested else params)[0], expected[:, :4].reshape(3, 2, 2), atol=1e-5)


def test_the_cases_cover_the_catalogue():
    assert {case.family for case in CASES} == FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("switched", [False, True], ids=["greedy", "every_port"])
@pytest.mark.parametrize("family", FAMILIES)
def test_default_sizes(family, switched, tmp_path):
    policy = scrambled(example_policy(family)).eval()
    switches = ["outputs"] + ["sample"] * bool(policy.action_space) + ["mask"] * bool(policy.spec().choices)
    policy, bundle = export(policy, switches * switched, tmp_path / "bundle")
    for backend in CPU_BACKENDS:
        assert_tracks(policy, bundle, backend)
