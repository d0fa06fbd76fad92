"""The regression gate: has anything become slower, beyond what noise explains?

A shared machine changes pace by a third for seconds at a time. So each block of calls is timed beside a fixed
workload, the yardstick, and rows are compared in that unit. The spread between processes gives the test its scale.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from scipy.special import stdtr

from policyport.bench.results import EVERY_BACKEND, Case, Results, Row
from policyport.contract.errors import InputError

# The chance that any row of a comparison is called significant by luck.
SIGNIFICANCE = 0.05

# Three processes can agree by luck, so their spread is pooled with a usual one, worth this many degrees of freedom.
_PRIOR_DEGREES = 4
# Standard deviations of a log time from one process to the next: in yardsticks, and by the clock.
_USUAL_SPREAD, _USUAL_CLOCK_SPREAD = 0.02, 0.1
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
    assert old.p50_us and new.p50_us
    shift = by_clock = math.log(new.p50_us / old.p50_us)
    if use_yardstick and old.yardstick_ns and new.yardstick_ns:
        shift -= math.log(new.yardstick_ns / old.yardstick_ns)
        groups, usual = [[repeat.yardsticks for repeat in row.repeats] for row in (old, new)], _USUAL_SPREAD
    else:
        groups, usual = [[repeat.p50_us for repeat in row.repeats] for row in (old, new)], _USUAL_CLOCK_SPREAD
    p_value = min(1.0, tests * _p_value(shift, groups, usual))
    # Work that waits on memory or a GPU does not follow the yardstick, so the clock must show the change too.
    confirmed = any(math.copysign(1, shift) * seen > threshold / 2 for seen in (by_clock, _quiet_shift(old, new)))
    verdict: Verdict = "same"
    if abs(shift) > threshold and p_value < SIGNIFICANCE and confirmed:
        verdict = "slower" if shift > 0 else "faster"
    elif shift > threshold:
        verdict = "unsure"
    return Change(old.case, verdict, old.p50_us, new.p50_us, math.exp(shift), p_value)


def _p_value(shift: float, groups: Sequence[Sequence[float]], usual_spread: float) -> float:
    """Student's two-sample test on log times, with a moderated variance."""
    logs = [[math.log(value) for value in group] or [0.0] for group in groups]
    degrees = _PRIOR_DEGREES + sum(len(group) - 1 for group in logs)
    squares = _PRIOR_DEGREES * usual_spread**2 + sum((x - fmean(group)) ** 2 for group in logs for x in group)
    error = math.sqrt(squares / degrees * sum(1 / len(group) for group in logs))
    return float(stdtr(degrees, -abs(shift) / error))


def _quiet_shift(old: Row, new: Row) -> float:
    """The change between the two runs' least disturbed moments."""
    if not (old.repeats and new.repeats):
        return 0.0
    return math.log(min(repeat.quiet_us for repeat in new.repeats) / min(repeat.quiet_us for repeat in old.repeats))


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
