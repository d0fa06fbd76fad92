"""Made-up results, whose right reading is known."""

import numpy as np

from policyport.bench.histogram import count_times
from policyport.bench.machine import Machine
from policyport.bench.results import Case, Method, Parity, Results, Row
from policyport.bench.summary import summarize
from policyport.bench.timing import Sample

LAPTOP = Machine(cpu="Example CPU", cores=4, architecture="x86_64", system="Linux", versions={"python": "3.11.7"})
SERVER = LAPTOP.model_copy(update={"cores": 16, "gpus": ("Example GPU",)})

# Microseconds for a call, and for each observation in it.
COSTS = {
    ("eager", "cpu"): (50, 0.5),
    ("torchscript", "cpu"): (20, 0.5),
    ("onnx", "cpu"): (5, 0.4),
    ("native", "cpu"): (0.5, 0.3),
    ("eager", "cuda"): (150, 0.004),
    ("cudagraph", "cuda"): (20, 0.004),
}


def timed(p50_us, policy="walker", backend="onnx", device="cpu", batch=1, threads=1, rate_hz=None, **how):
    """A row as the harness would write it. `paces` are the machine's slowness in each process.

    With `busy_factor`, each process also has blocks at half the pace, where calls take that many times as long.
    """
    busy_factor = how.pop("busy_factor", None)
    paces, random = how.pop("paces", (1, 1, 1)), np.random.default_rng(how.pop("seed", 0))
    samples = []
    for pace, luck in zip(paces, random.lognormal(0, how.pop("spread", 0.01), len(paces)), strict=True):
        times = 1000 * p50_us * pace * luck * random.lognormal(0, 0.03, 1000)
        times[::40] *= random.uniform(1.2, 3, 25)
        total = int(times.sum())
        sample = Sample([9000, 5000, 4000], 40, load_ns=10**7, provider="example", peak_memory_mb=80)
        sample.histogram.update(count_times(times))
        sample.blocks_ns, sample.yardsticks_ns = [np.median(times)] * 5, [2000 * pace] * 5
        if busy_factor:
            sample.blocks_ns += [np.median(times) * busy_factor] * 5
            sample.yardsticks_ns += [4000 * pace] * 5
        sample.in_calls_ns = sample.wall_ns = sample.cpu_ns = total
        sample.on_device_ns = 500 * p50_us if device != "cpu" else None
        samples.append(sample)
    row = summarize(Case(policy, backend, device, batch, threads, rate_hz), samples, checked=True, file_bytes=4096)
    return row.model_copy(update=how)


def absent(status, reason="The worker crashed.", policy="walker", backend="onnx", batch=1):
    return Row(policy=policy, backend=backend, device="cpu", batch=batch, threads=1, status=status, reason=reason)


def results(*rows, machine=LAPTOP, **fields):
    checks = dict.fromkeys((row.policy, row.backend, row.device) for row in rows if row.checked)
    parity = [
        Parity(policy=policy, backend=backend, device=device, passed=True, largest_error=2e-7, tolerance_used=0.04)
        for policy, backend, device in checks
    ]
    method = Method(processes=3, seconds=0.1)
    return Results(
        machine=machine, started="2030-01-01T00:00:00+00:00", method=method, parity=parity, rows=rows, **fields
    )


def sweep(names, machine=LAPTOP, batches=(1, 16, 256, 4096)):
    """Each policy does half as much work again as the one before, in cycles of twelve."""
    rows = [
        timed(call + each * batch * 1.5 ** (index % 12), name, backend, device, batch, paces=(1, 1))
        for index, name in enumerate(names)
        for (backend, device), (call, each) in COSTS.items()
        if device == "cpu" or machine.gpus
        for batch in batches
    ]
    return results(*rows, machine=machine)
