"""The regression gate: has anything become slower, beyond what noise explains?

A shared machine changes pace by half for seconds at a time. So each block of calls is timed beside a fixed
workload, the yardstick, and rows are compared at equal pace. The spread between processes gives the test its scale.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr

from policyport.bench.results import EVERY_BACKEND, Case, Results, Row
from policyport.contract.errors import InputError

# The chance that any row of a comparison is called significant by luck.
SIGNIFICANCE = 0.05

# Three processes can agree by luck, so their spread is pooled with a usual one, worth this many degrees of freedom.
_PRIOR_DEGREES = 4
# Standard deviations of a log time from one process to the next: at equal pace, and by the clock.
_USUAL_SPREAD, _USUAL_CLOCK_SPREAD = 0.04, 0.1
# A call's time goes as this power of the yardstick's, give or take the second figure. Under a busy neighbour,
# interpreter-bound calls showed about 1 and wide layers 0.3. Work on a GPU may not follow it at all.
_CPU_SENSITIVITY, _GPU_SENSITIVITY = (0.8, 0.2), (0.5, 0.5)
# The same margin, where the row's own processes measured the power.
_MEASURED_DOUBT = 0.16
# A change in one of these moves the yardstick itself.
_YARDSTICK_SOFTWARE = ("python", "numpy")

Verdict = Literal["slower", "fails", "unsure", "faster", "same", "skipped", "gone", "new"]


class Change(NamedTuple):
    case: Case
    verdict: Verdict
    old_us: float | None = None
    new_us: float | None = None
    # New time over old, corrected for the machine's pace.
    ratio: float | None = None
    # One-sided, and multiplied by the number of rows compared.
    p_value: float | None = None
    reason: str | None = None


class Comparison(NamedTuple):
    changes: list[Change]
    notes: list[str]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict in ("slower", "fails")]

    @property
    def passed(self) -> bool:
        return not self.regressions


def compare(old: Results, new: Results, threshold_percent: float = 10.0, any_machine: bool = False) -> Comparison:
    """Fails on a slowdown that is both significant and above the threshold, and on a row that ran and now fails."""
    if not 0 <= threshold_percent < math.inf:
        raise InputError(f"The threshold is {threshold_percent}. Use a percentage of zero or more, such as 10.")
    same_machine = old.machine.hardware == new.machine.hardware
    if not (same_machine or any_machine):
        raise InputError(
            f"These results come from different machines ({old.machine.hardware}; {new.machine.hardware}), so their "
            "times say nothing about the code. Take both on one machine, or pass --any-machine."
        )
    before, after = old.machine.versions, new.machine.versions
    use_yardstick = same_machine and all(before.get(name) == after.get(name) for name in _YARDSTICK_SOFTWARE)
    new_rows = {row.case: row for row in new.rows}
    whole_failures = {row.policy: row for row in new.failed if row.backend == EVERY_BACKEND}
    pairs = [(row, new_rows.get(row.case) or whole_failures.get(row.policy)) for row in old.rows if row.status == "ok"]
    if not any(later and later.status != "skipped" for _, later in pairs):
        raise InputError(
            "No row that ran in the old results was tried in the new ones, so there is nothing to compare. "
            "Take both with the same policies and options."
        )
    tests = sum(later is not None and later.status == "ok" for _, later in pairs)
    changes = [_change(*pair, math.log1p(threshold_percent / 100), tests, use_yardstick) for pair in pairs]
    ran_before = {change.case for change in changes}
    changes += [Change(r.case, "new", new_us=r.p50_us) for r in new.rows if r.p50_us and r.case not in ran_before]
    return Comparison(changes, _notes(old, new, use_yardstick))


def _change(old: Row, new: Row | None, threshold: float, tests: int, use_yardstick: bool) -> Change:
    if new is None:
        return Change(old.case, "gone", old.p50_us)
    if new.status != "ok":
        return Change(old.case, "fails" if new.status == "failed" else "skipped", old.p50_us, reason=new.reason)
    shift, p_value = _shift(old, new, use_yardstick)
    verdict: Verdict = "same"
    if abs(shift) > threshold and p_value * tests < SIGNIFICANCE:
        verdict = "slower" if shift > 0 else "faster"
    elif shift > threshold:
        verdict = "unsure"
    return Change(old.case, verdict, old.p50_us, new.p50_us, math.exp(shift), min(1.0, p_value * tests))


def _shift(old: Row, new: Row, use_yardstick: bool) -> tuple[float, float]:
    """The change in log time and its one-sided p-value: Student's two-sample test across processes.

    Each process's time is first brought to the best pace seen. The further that is, the less the process counts.
    """
    use_yardstick = use_yardstick and bool(old.repeats and new.repeats)
    spread = _USUAL_SPREAD if use_yardstick else _USUAL_CLOCK_SPREAD
    sensitivity, doubt = _CPU_SENSITIVITY if old.device == "cpu" else _GPU_SENSITIVITY
    if measured := [repeat.sensitivity for repeat in (*old.repeats, *new.repeats) if repeat.sensitivity is not None]:
        sensitivity, doubt = float(np.median(measured)), _MEASURED_DOUBT
    best_pace = min((repeat.yardstick_ns for repeat in (*old.repeats, *new.repeats)), default=1)
    means, mean_lags, squares, degrees, scale = [], [], _PRIOR_DEGREES * spread**2, _PRIOR_DEGREES, 0.0
    for row in (old, new):
        assert row.p50_us is not None
        times = np.log([row.p50_us * repeat.quiet_ratio for repeat in row.repeats] or [row.p50_us])
        lags = np.log([repeat.yardstick_ns / best_pace for repeat in row.repeats]) if use_yardstick else 0 * times
        times -= sensitivity * lags
        weights = 1 / (1 + (doubt * (lags - lags.min()) / spread) ** 2)
        means.append(np.average(times, weights=weights))
        mean_lags.append(np.average(lags, weights=weights))
        squares += weights @ (times - means[-1]) ** 2
        degrees += len(times) - 1
        scale += 1 / weights.sum()
    shift = float(means[1] - means[0])
    error = math.sqrt(squares / degrees * scale + (doubt * (mean_lags[1] - mean_lags[0])) ** 2)
    # With one process a side, the usual spread is all there is. Student's tails would then hide even a doubling.
    statistic = -abs(shift) / error
    return shift, float(stdtr(degrees, statistic) if degrees > _PRIOR_DEGREES else ndtr(statistic))


def _notes(old: Results, new: Results, use_yardstick: bool) -> list[str]:
    before, after = old.machine.versions, new.machine.versions
    moved = sorted(name for name in before.keys() & after.keys() if before[name] != after[name])
    notes = [f"{name} went from {before[name]} to {after[name]}." for name in moved]
    if not use_yardstick:
        notes.append("The machine, Python or NumPy differs, so times are compared by the clock, which is noisier.")
    if old.method.harness.split()[:1] != new.method.harness.split()[:1] or old.method.tf32 != new.method.tf32:
        notes.append("The two runs were taken by different harnesses, or differ in TF32.")
    return notes + [
        f"The {name} run was stopped early." for name, run in (("old", old), ("new", new)) if not run.complete
    ]
