"""Every family, exported and reloaded, on every backend."""

import numpy as np
import pytest

import policyport
from policyport.contract.actions import StepOptions
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.runtime.backends import BACKENDS, load_runner
from policyport.runtime.runner import Placement
from tests.models.cases import CASES, eager, roll, scrambled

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
