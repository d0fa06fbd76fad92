"""Holds the harness against known costs on the real clock, and against a plain loop on a real agent.

Run it with `make prove-harness`. It exits 1 if a figure is off.
"""

import sys
import tempfile
import time
from statistics import median

import numpy as np
from racing import markdown_table

import policyport
from policyport.api.bench import benchmark
from policyport.bench.sweep import plan_sweep
from tests.bench.fakes import Fakes, measure
from tests.parity.policies import clipped

BACKENDS = ("eager", "torchscript", "onnx")


def known_costs():
    """Each line is a name, the truth, the harness's figure, and the share by which they may differ."""
    clock = Fakes(real_clock=True)
    fixed, tail, second, idling = measure(["fixed", "tail", "second", "idling"], clock, processes=3, seconds=0.5)
    (paced,) = measure(["idling"], clock, rate_hz=50, seconds=2)
    (late,) = measure(["overrun"], clock, rate_hz=50, seconds=2)
    yield "Fixed 100 µs: p50", 100, fixed.p50_us, 0.03
    yield "Fixed 100 µs: steps per second", 10_000, fixed.throughput_per_s, 0.1
    yield "1% of calls take 1 ms: p50", 100, tail.p50_us, 0.03
    yield "1% of calls take 1 ms: p99.9", 1000, tail.p999_us, 0.1
    yield "1% of calls take 1 ms: steps per second", 1e6 / 109, tail.throughput_per_s, 0.1
    yield "Second call takes 50 ms: second call", 50_000, second.first_calls_us[1], 0.1
    yield "Second call takes 50 ms: steps per second", 10_000, second.throughput_per_s, 0.1
    yield "300 µs after idling: p50, back to back", 100, idling.p50_us, 0.03
    yield "300 µs after idling: p50 at 50 Hz", 300, paced.p50_us, 0.1
    yield "Every tenth call takes 30 ms: missed at 50 Hz, %", 10, 100 * late.missed_deadlines / late.calls, 0.2


def plain_loop_us(agent):
    """Shares no code with the harness: one reading of the clock for each 200 calls."""
    observations = list(np.random.default_rng(0).standard_normal((200, 6), np.float32))
    rounds, end = [], time.perf_counter() + 1.5
    while (start := time.perf_counter()) < end:
        for obs in observations:
            agent.act(obs)
        rounds.append((time.perf_counter() - start) / len(observations))
    return median(rounds) * 1e6


def real_agents():
    with tempfile.TemporaryDirectory() as folder:
        policyport.export_policy(clipped(), folder)
        for row in benchmark([folder], plan_sweep(backends=BACKENDS, batches=[1], threads=[1], processes=3)).rows:
            loop = plain_loop_us(policyport.load_agent(folder, row.backend))
            yield f"A real agent on {row.backend}: p50 against a plain loop", loop, row.p50_us, 0.2


def main():
    lines = [*known_costs(), *real_agents()]
    rows = [
        [name, f"{truth:,.1f}", f"{found:,.1f}", f"{allowed:.0%}", "yes" if abs(found / truth - 1) <= allowed else "NO"]
        for name, truth, found, allowed in lines
    ]
    print(markdown_table(["Case", "Known", "Measured", "Allowed", "Within"], rows))
    return int(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
