"""What a timing worker holds between its parent's requests: a runner for each backend, and its stopwatch."""

import gc
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from policyport.bench.inputs import act_arguments, varied_inputs
from policyport.bench.machine import peak_memory_mb, reset_peak_memory
from policyport.bench.timing import Sample, Stopwatch
from policyport.contract.bundle import open_artifact
from policyport.contract.ports import example_inputs
from policyport.runtime.agent import Agent
from policyport.runtime.backends import load_runner
from policyport.runtime.runner import Placement, Runner

Loader = Callable[[str, Placement], Runner]

_ON_DEVICE_CALLS = 200


@dataclass
class _Loaded:
    runner: Runner
    load_ns: int


_loaded: dict[str, _Loaded] = {}
_stopwatches: dict[str, Stopwatch] = {}


def load_saved(path: Path, backend: str, placement: Placement) -> Runner:
    """The loader of a bundle or model file. It does what `load_agent` does."""
    return load_runner(open_artifact(path), backend, placement)


def load(loader: Loader, backend: str, placement: Placement) -> None:
    if torch := sys.modules.get("torch"):
        # As a deployment would. A runner that finds another count sets and restores it around every call.
        torch.set_num_threads(placement.threads)
    start = time.perf_counter_ns()
    runner = loader(backend, placement)
    _loaded[backend] = _Loaded(runner, time.perf_counter_ns() - start)


def start(backend: str, batch: int, seconds: float, rate_hz: float | None) -> None:
    runner = _loaded[backend].runner
    inputs = [act_arguments(runner.spec, ports) for ports in varied_inputs(runner.spec, batch)]
    _stopwatches[backend] = Stopwatch(Agent(runner, seed=0), inputs, seconds, rate_hz)


def run_block(backend: str) -> bool:
    return _stopwatches[backend].run_block()


def finish(backend: str, batch: int, seconds: float) -> Sample:
    loaded, sample = _loaded[backend], _stopwatches.pop(backend).sample
    runner = loaded.runner
    if runner.placement.on_gpu:
        calls = max(3, min(_ON_DEVICE_CALLS, int(seconds * 1e9 / median(sample.blocks_ns))))
        ports = example_inputs(runner.spec.inputs, batch) | varied_inputs(runner.spec, batch)[0]
        times = runner.device_seconds(ports, calls)
        sample.on_device_ns = median(times) * 1e9 if times else None
    return replace(sample, load_ns=loaded.load_ns, provider=runner.provider, peak_memory_mb=peak_memory_mb())


def unload() -> None:
    _stopwatches.clear()
    _loaded.clear()
    gc.collect()
    gc.freeze()  # What is left are libraries, which would make each later collection take a tenth of a second.
    reset_peak_memory()
