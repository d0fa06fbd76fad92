"""What to deploy: the choices that one policy's rows support."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from policyport.bench.histogram import percentile_us
from policyport.bench.results import Row

# More threads, or a GPU, must win by this much to be worth their cost.
WORTHWHILE_GAIN = 1.1


@dataclass(frozen=True)
class Advice:
    # The quickest call at the smallest batch, and eager mode on the CPU at that batch.
    latency: Row
    baseline: Row | None
    # None if no row meets the deadline.
    throughput: Row | None
    # The steadiest row at each control rate.
    paced: tuple[Row, ...]
    # The best CPU time over the best GPU time, at each batch size that has both.
    gpu_gains: dict[int, float]
    deadline_us: float | None

    @property
    def speedup(self) -> float | None:
        return p50(self.baseline) / p50(self.latency) if self.baseline else None

    @property
    def gpu_wins_from(self) -> int | None:
        """The smallest batch from which the GPU stays ahead."""
        lost = max((batch for batch, gain in self.gpu_gains.items() if gain <= 1), default=0)
        return min((batch for batch in self.gpu_gains if batch > lost), default=None)

    @property
    def meets_deadline(self) -> bool | None:
        return None if self.deadline_us is None else slow_call_us(self.latency) <= self.deadline_us


def p50(row: Row) -> float:
    assert row.p50_us is not None
    return row.p50_us


def throughput(row: Row) -> float:
    assert row.throughput_per_s is not None
    return row.throughput_per_s


def slow_call_us(row: Row) -> float:
    """What a deadline is held against: p99, or the slowest call of a sample too small for that."""
    return row.p99_us or (percentile_us(row.histogram, 100) if row.histogram else p50(row))


def grouped[K](rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups: dict[K, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def best(rows: Sequence[Row], cost: Callable[[Row], float] = p50) -> Row:
    """Among the rows close to the least cost, the one that asks the least of the machine."""
    limit = min(map(cost, rows)) * WORTHWHILE_GAIN
    close = (row for row in rows if cost(row) <= limit)
    return min(close, key=lambda row: (row.device != "cpu", row.threads, cost(row)))


def advise(rows: Sequence[Row], deadline_us: float | None = None) -> Advice | None:
    """None if nothing ran. An unchecked row is never preferred to a checked one."""
    ran = [row for row in rows if row.status == "ok"]
    ran = [row for row in ran if row.checked] or ran
    if not ran:
        return None

    def in_time(rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if deadline_us is None or slow_call_us(row) <= deadline_us]

    unpaced = [row for row in ran if row.rate_hz is None]
    paced = grouped((row for row in ran if row.rate_hz), lambda row: row.rate_hz or 0)
    smallest = _smallest_batch(unpaced or ran)
    latency = best(in_time(smallest) or smallest) if unpaced else _steadiest(in_time(smallest) or smallest)
    eager = [row for row in smallest if (row.backend, row.device, row.rate_hz) == ("eager", "cpu", latency.rate_hz)]
    return Advice(
        latency=latency,
        baseline=min(eager, key=p50, default=None),
        throughput=best(in_time(unpaced), lambda row: 1 / throughput(row)) if in_time(unpaced) else None,
        paced=tuple(_steadiest(_smallest_batch(paced[rate])) for rate in sorted(paced)),
        gpu_gains=_gpu_gains(unpaced),
        deadline_us=deadline_us,
    )


def _smallest_batch(rows: Sequence[Row]) -> list[Row]:
    return grouped(rows, lambda row: row.batch)[min(row.batch for row in rows)]


def _steadiest(rows: Sequence[Row]) -> Row:
    """A stray miss is the machine's doing, so shares of missed deadlines are compared in whole percent."""
    by_misses = grouped(rows, lambda row: 100 * (row.missed_deadlines or 0) // (row.calls or 1))
    return best(by_misses[min(by_misses)])


def _gpu_gains(rows: Sequence[Row]) -> dict[int, float]:
    gains = {}
    for batch, group in sorted(grouped(rows, lambda row: row.batch).items()):
        on_cpu = grouped(group, lambda row: row.device == "cpu")
        if len(on_cpu) == 2:
            gains[batch] = min(map(p50, on_cpu[True])) / min(map(p50, on_cpu[False]))
    return gains
