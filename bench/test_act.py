"""`agent.act` for every family on every backend, under pytest-benchmark. Run it with `make bench-families`."""

from itertools import cycle

import pytest

import policyport
from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.contract.errors import BackendUnavailable
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES
from policyport.runtime.backends import BACKENDS


def pytest_generate_tests(metafunc):
    devices, batches = (metafunc.config.getoption(name).split(",") for name in ("device", "batch"))
    pairs = [
        (name, device)
        for device in devices
        for name, backend in BACKENDS.items()
        if device.partition(":")[0] in backend.modules
    ]
    metafunc.parametrize(("backend", "device"), pairs)
    metafunc.parametrize("batch", map(int, batches))


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """Otherwise the torch backends would set and restore the count around every call."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="module", params=FAMILIES)
def bundle(request, tmp_path_factory):
    return policyport.export_policy(example_policy(request.param), tmp_path_factory.mktemp(request.param)).bundle


@pytest.mark.benchmark(max_time=0.1, warmup=True, warmup_iterations=20)
def test_act(benchmark, bundle, backend, device, batch):
    try:
        report = policyport.check_bundle(bundle.path, backends=[backend], device=device)
    except BackendUnavailable as error:
        pytest.skip(str(error))
    assert report.passed, report.summary()

    agent = policyport.load_agent(bundle.path, backend, device, seed=0)
    inputs = cycle([act_arguments(agent.spec, ports) for ports in varied_inputs(agent.spec, batch)])
    benchmark.group = bundle.name
    benchmark.extra_info.update(
        policy=bundle.name, backend=backend, device=device, batch=batch, provider=agent.runner.provider, checked=True
    )
    benchmark(lambda: agent.act(*next(inputs)))
