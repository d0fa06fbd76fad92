"""What to time, and for how long."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from policyport.bench.machine import usable_cores
from policyport.contract.errors import InputError
from policyport.runtime.backends import BACKENDS
from policyport.runtime.runner import Placement

MAX_BATCH = 4096
# The limit on a call at batch sizes that nobody named.
DEFAULT_MAX_CALL_S = 0.25


@dataclass(frozen=True)
class Sweep:
    # None is every backend that has a file to run, but for pt2.
    backends: tuple[str, ...] | None
    devices: tuple[str, ...]
    batches: tuple[int, ...]
    threads: tuple[int, ...]
    rate_hz: float | None
    processes: int
    # For each row, in each process.
    seconds: float
    reuse_workers: bool
    tf32: bool
    # How long a worker may take over one request before it counts as hung.
    timeout_s: float
    # A batch is skipped on the CPU once a call would take longer than this.
    max_call_s: float
    # Timing stops this long after the run began.
    time_limit_s: float
    # How many policies are exported and checked side by side. Nothing is ever timed side by side.
    jobs: int

    def placements(self, device: str) -> list[Placement]:
        """A GPU is driven by one thread, so it is timed at the lowest count only."""
        if device == "cpu":
            return [Placement(device, threads) for threads in self.threads]
        return [Placement(device, self.threads[0], self.tf32)]


def plan_sweep(
    *,
    quick: bool = False,
    backends: Iterable[str] = (),
    devices: Iterable[str] = (),
    batches: Iterable[int] = (),
    threads: Iterable[int] = (),
    rate_hz: float | None = None,
    processes: int | None = None,
    seconds: float | None = None,
    reuse_workers: bool = False,
    tf32: bool = False,
    timeout_s: float = 300.0,
    max_call_s: float | None = None,
    time_limit_s: float | None = None,
    jobs: int = 1,
) -> Sweep:
    """Fill in what was not named, and refuse what makes no sense."""
    narrow, named_batches = quick or rate_hz is not None, sorted(set(batches))
    usual_seconds = (0.1 if quick else 0.25) if rate_hz is None else (0.5 if quick else 4.0)
    usual_max_call_s = math.inf if named_batches else DEFAULT_MAX_CALL_S
    sweep = Sweep(
        backends=_distinct(name.lower() for name in backends) or None,
        devices=_distinct(name.lower() for name in devices) or ("cpu",),
        batches=tuple(named_batches) or ((1,) if narrow else (1, 16, 256, MAX_BATCH)),
        threads=tuple(sorted(set(threads) or {1, 1 if narrow else min(usable_cores(), 4)})),
        rate_hz=rate_hz,
        processes=(3 if quick else 5) if processes is None else processes,
        seconds=usual_seconds if seconds is None else seconds,
        reuse_workers=quick or reuse_workers,
        tf32=tf32,
        timeout_s=timeout_s,
        max_call_s=usual_max_call_s if max_call_s is None else max_call_s,
        time_limit_s=math.inf if time_limit_s is None else time_limit_s,
        jobs=jobs,
    )
    _check(sweep)
    return sweep


def _distinct[T](values: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _check(sweep: Sweep) -> None:
    known = ("auto", *BACKENDS)
    for backend in sweep.backends or ():
        if backend not in known:
            raise InputError(f"Unknown backend {backend!r}. Use one of: {', '.join(known)}.")
    for device in sweep.devices:
        for threads in sweep.threads:
            Placement(device, threads)
    if sweep.tf32 and sweep.devices == ("cpu",):
        raise InputError("TF32 exists only on a GPU. Add --device cuda, or drop --tf32.")
    for batch in sweep.batches:
        _require_between("The batch size", batch, 1, MAX_BATCH)
    if sweep.rate_hz is not None:
        _require_between("The rate, in calls a second,", sweep.rate_hz, 0.1, 100_000)
    _require_between("The number of processes", sweep.processes, 1, 100)
    _require_between("The time for each row, in seconds,", sweep.seconds, 0.001, 3600)
    _require_between("The timeout, in seconds,", sweep.timeout_s, 0.1, 86_400)
    _require_between("The longest call, in seconds,", sweep.max_call_s, 1e-6, math.inf)
    _require_between("The time limit, in seconds,", sweep.time_limit_s, 1, math.inf)
    _require_between("The number of jobs", sweep.jobs, 1, 64)


def _require_between(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        allowed = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{what} is {value}. Use a value {allowed}.")
