"""The timed loops. Every figure that policyport reports about a call is taken here."""

import math
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, repeat
from statistics import median

import numpy as np

from policyport.bench.histogram import count_times
from policyport.bench.inputs import Arguments
from policyport.runtime.agent import Agent

# Short enough that backends take turns many times within one spell of noise.
BLOCK_S = 0.004
# A thread pool takes longer to wake, and to fall asleep again.
THREADED_BLOCK_S = 0.04
PACED_BLOCK_S = 0.5
FIRST_CALLS = 3
MIN_CALLS = 3
# TorchScript optimises a graph, and allocators grow, during the first calls.
_WARM_UP_CALLS, _WARM_UP_S = 20, 0.1
# Another process has had the core and its caches since the last block, so this share of one goes untimed.
_REWARM_SHARE = 0.1
_SETTLE_POLL_S, _SETTLE_POLLS = 0.005, 50

_YARDSTICK_INPUT = np.linspace(-1, 1, 64, dtype=np.float32)
_YARDSTICK_WEIGHTS = np.outer(_YARDSTICK_INPUT, _YARDSTICK_INPUT)


@dataclass
class Sample:
    """What one process measured of one row."""

    first_calls_ns: list[int]
    timer_ns: float
    histogram: Counter[int] = field(default_factory=Counter)
    # The median call of each block, and the yardstick's time around it.
    blocks_ns: list[float] = field(default_factory=list)
    yardsticks_ns: list[float] = field(default_factory=list)
    in_calls_ns: int = 0
    wall_ns: int = 0
    cpu_ns: int = 0
    missed_deadlines: int = 0
    on_device_ns: float | None = None
    peak_memory_mb: float | None = None
    load_ns: int = 0
    provider: str = ""

    @property
    def calls(self) -> int:
        return self.histogram.total()


def time_calls(act: Callable[..., object], inputs: Iterator[Arguments], seconds: float) -> "array[int]":
    """The nanoseconds of each call, back to back until the time or the inputs run out. At least one is made."""
    times, clock = array("q"), time.perf_counter_ns
    deadline = clock() + int(seconds * 1e9)
    for arguments in inputs:
        start = clock()
        act(*arguments)
        end = clock()
        times.append(end - start)
        if end >= deadline:
            break
    return times


def time_paced_calls(
    act: Callable[..., object], inputs: Iterator[Arguments], rate_hz: float
) -> tuple["array[int]", int]:
    """One call on each tick, asleep in between. Also counts the calls that ended after the next tick was due."""
    times, clock, missed = array("q"), time.perf_counter_ns, 0
    period = round(1e9 / rate_hz)
    tick = clock() + period
    for arguments in inputs:
        time.sleep(max(0, tick - clock()) / 1e9)
        start = clock()
        act(*arguments)
        end = clock()
        times.append(end - start)
        overrun = (end - tick) // period
        missed += overrun > 0
        tick += period * (overrun + 1)
    return times, missed


def timer_cost_ns() -> float:
    clock = time.perf_counter_ns
    return median(-clock() + clock() for _ in range(1001))


def _yardstick_step() -> None:
    np.tanh(_YARDSTICK_WEIGHTS @ _YARDSTICK_INPUT + _YARDSTICK_INPUT).clip(-0.5, 0.5).copy()


def yardstick_ns() -> float:
    """A fixed mix of interpreter and arithmetic work: how fast the machine is at this moment.

    Saved results are compared by it, so the work must never change.
    """
    return median(time_calls(_yardstick_step, repeat((), 31), 1.0))


def _wait_for_idle_threads() -> None:
    """Pools spin for a while after their last task, and would take cores from the backend whose turn is next."""
    for _ in range(_SETTLE_POLLS):
        before = time.process_time_ns()
        time.sleep(_SETTLE_POLL_S)
        if time.process_time_ns() - before < _SETTLE_POLL_S * 1e9 / 10:
            return


class Stopwatch:
    """Times one agent at one batch size, a block at a time. The agent keeps its memory throughout."""

    def __init__(self, agent: Agent, inputs: list[Arguments], seconds: float, rate_hz: float | None = None) -> None:
        self._agent, self._inputs, self._seconds, self._rate_hz = agent, cycle(inputs), seconds, rate_hz
        self._threaded = agent.runner.placement.threads > 1
        self._block_s = THREADED_BLOCK_S if self._threaded else BLOCK_S
        first = [time_calls(agent.act, self._inputs, 0)[0] for _ in range(FIRST_CALLS)]
        warm_up = time_calls(agent.act, islice(self._inputs, _WARM_UP_CALLS), min(_WARM_UP_S, seconds))
        self._call_ns = float(warm_up[-1])
        self.sample = Sample(first, timer_cost_ns())

    def run_block(self) -> bool:
        """True once the row has had its time."""
        sample, before = self.sample, yardstick_ns()
        if self._call_ns < self._block_s * 1e9:
            time_calls(self._agent.act, self._inputs, self._block_s * _REWARM_SHARE)
        wall, cpu = time.perf_counter_ns(), time.process_time_ns()
        times = np.asarray(self._timed_block())
        sample.cpu_ns += time.process_time_ns() - cpu
        sample.wall_ns += time.perf_counter_ns() - wall
        sample.yardsticks_ns.append(math.sqrt(before * yardstick_ns()))
        self._call_ns = float(np.median(times))
        sample.blocks_ns.append(self._call_ns)
        sample.histogram.update(count_times(times))
        sample.in_calls_ns += int(times.sum())
        if self._threaded:
            _wait_for_idle_threads()
        return sample.wall_ns >= self._seconds * 1e9 and sample.calls >= MIN_CALLS

    def _timed_block(self) -> "array[int]":
        if self._rate_hz is None:
            return time_calls(self._agent.act, self._inputs, self._block_s)
        ticks = math.ceil(min(PACED_BLOCK_S, self._seconds) * self._rate_hz)
        times, missed = time_paced_calls(self._agent.act, islice(self._inputs, ticks), self._rate_hz)
        self.sample.missed_deadlines += missed
        return times
