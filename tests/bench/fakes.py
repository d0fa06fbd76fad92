"""Runners whose cost is known, on a real clock or on one that moves only when told to."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from policyport.bench import timing
from policyport.bench.harness import Entrant, Harness, Subject
from policyport.bench.station import load_saved
from policyport.bench.sweep import plan_sweep
from policyport.contract import spaces
from policyport.contract.errors import BackendUnavailable
from policyport.contract.ports import Port, StepSpec
from policyport.runtime.agent import Agent
from policyport.runtime.runner import Runner
from policyport.runtime.shortcut import Shortcut

SPEC = StepSpec(
    inputs=(Port(name="obs", dtype="float32", shape=(4,)),),
    outputs=(Port(name="action", dtype="float32", shape=(2,)),),
    observation_space=spaces.Box(shape=(4,)),
)
IDLE_US = 5000


class FakeClock:
    """Stands in for the `time` module. Reading it takes READ_NS."""

    READ_NS = 40

    def __init__(self):
        self.now = self.busy = 0

    def perf_counter_ns(self):
        self.spend(self.READ_NS)
        return self.now

    def process_time_ns(self):
        return self.busy

    def sleep(self, seconds):
        self.now += round(seconds * 1e9)

    def spend(self, nanoseconds):
        self.now += nanoseconds
        self.busy += nanoseconds


# Each gives a call's microseconds from its number, the microseconds since the last call, and the batch size.
COSTS = {
    "fixed": lambda call, idle, batch: 100,
    "tail": lambda call, idle, batch: 1000 if call % 100 == 99 else 100,
    "second": lambda call, idle, batch: 50_000 if call == 1 else 100,
    "idling": lambda call, idle, batch: 300 if idle > IDLE_US else 100,
    "overrun": lambda call, idle, batch: 30_000 if call % 10 == 9 else 100,
    "linear": lambda call, idle, batch: 100 * batch,
}


def _misbehave(backend):
    if backend == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if backend == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if backend == "hang":
        time.sleep(600)
    if backend == "greedy":
        np.empty(1 << 60, np.uint8)
    if backend == "raises":
        raise RuntimeError("no kernel")


class _Act(Shortcut):
    """Serves `agent.act` directly, so that the agent's own work is no part of the cost."""

    def __init__(self, act):
        self.act = act

    def follow(self, binding, batched, action):
        raise AssertionError("every call is served by `act`")


class ScriptedRunner(Runner):
    def __init__(self, backend, placement, act, spec=SPEC):
        super().__init__(backend, spec, placement, f"process {os.getpid()}")
        self._act = act

    def run(self, inputs):
        raise AssertionError("the harness times agent.act")

    scores = run

    def shortcut(self, hooks):
        return _Act(self._act)

    def device_seconds(self, inputs, calls):
        return [25e-6] * calls if self.placement.on_gpu else None


@dataclass(frozen=True)
class Fakes:
    """A loader. A backend's name is its cost or its fault, unless `playing` gives it another's."""

    real_clock: bool = False
    playing: tuple[tuple[str, str], ...] = ()
    # Each call appends its backend's initial to this file.
    turns: Path | None = None

    def __call__(self, backend, placement):
        role = dict(self.playing).get(backend, backend)
        if role == "absent":
            raise BackendUnavailable("This backend needs a GPU.")
        if not self.real_clock and not isinstance(timing.time, FakeClock):
            timing.time = FakeClock()
        clock, calls, ended = timing.time, 0, 0

        def act(obs):
            nonlocal calls, ended
            start = clock.perf_counter_ns() if self.real_clock else clock.now
            if role not in COSTS and calls == 50:
                _misbehave(role)
            if self.turns:
                with self.turns.open("a") as log:
                    log.write(backend[0])
            cost = COSTS.get(role, COSTS["fixed"])(calls, (start - ended) / 1000, obs.size // 4)
            calls, ended = calls + 1, start + 1000 * cost
            if self.real_clock:
                while clock.perf_counter_ns() < ended:
                    pass
            else:
                clock.spend(1000 * cost)

        return ScriptedRunner(backend, placement, act)


@dataclass(frozen=True)
class Stretched:
    """A loader of a real bundle. Each call on the `slowed` backend then spins for a `share` of its own time."""

    bundle: Path
    slowed: str | None
    share: float

    def __call__(self, backend, placement):
        runner, clock = load_saved(self.bundle, backend, placement), time.perf_counter_ns
        real_act, factor = Agent(runner).act, 1 + self.share * (backend == self.slowed)

        def act(obs):
            start = clock()
            real_act(obs)
            end = start + (clock() - start) * factor
            while clock() < end:
                pass

        return ScriptedRunner(backend, placement, act, runner.spec)


def measure(backends, loader=None, policies=("fake",), device="cpu", **options):
    """The rows of a whole run through real workers."""
    harness = Harness(plan_sweep(**{"batches": [1], "threads": [1], "processes": 1, "devices": [device]} | options))
    entrants = tuple(Entrant(backend, device, checked=True) for backend in backends)
    for _ in harness.run([Subject(name, loader or Fakes(), entrants) for name in policies]):
        pass
    return harness.rows()
