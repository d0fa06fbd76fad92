"""From the samples of several processes to one row."""

import math
from statistics import median, stdev
from typing import Any

import numpy as np
from scipy.special import stdtrit

from policyport.bench.histogram import Histogram, percentile_us, pool, tail_us
from policyport.bench.results import Case, Repeat, Row
from policyport.bench.timing import Sample
from policyport.contract.ports import Array

# A row is noisy when its processes' medians differ by more than this,
_NOISY_SPREAD = 0.2
# or when a loop that never sleeps got less than this share of a core.
_NOISY_CPU_SHARE = 0.85
# A block is busy when its yardstick took this many times the process's best. Too few of them say nothing.
_BUSY_PACE, _FEWEST_BUSY_BLOCKS = 1.35, 5


def tails(histogram: Histogram) -> dict[str, Any]:
    percents = {"p90_us": 90, "p99_us": 99, "p999_us": 99.9}
    return {name: _rounded(tail_us(histogram, percent)) for name, percent in percents.items()}


def summarize(case: Case, samples: list[Sample], checked: bool, file_bytes: int | None) -> Row:
    histogram = pool(sample.histogram for sample in samples)
    p50 = percentile_us(histogram, 50)
    repeats = tuple(_repeat(sample, p50) for sample in samples)
    medians = [repeat.p50_us for repeat in repeats]
    cpu_share = sum(sample.cpu_ns for sample in samples) / sum(sample.wall_ns for sample in samples)
    on_device = [sample.on_device_ns / 1e3 for sample in samples if sample.on_device_ns]
    first_calls = zip(*(sample.first_calls_ns for sample in samples), strict=True)
    return Row(
        **case._asdict(),
        **tails(histogram),
        status="ok",
        checked=checked,
        provider=" or ".join(dict.fromkeys(sample.provider for sample in samples)),
        p50_us=_rounded(p50),
        p50_interval_us=_interval(p50, medians),
        throughput_per_s=_rounded(median(case.batch * sample.calls * 1e9 / sample.in_calls_ns for sample in samples)),
        on_device_p50_us=_rounded(median(on_device)) if on_device else None,
        calls=sum(histogram.values()),
        timer_us=_rounded(median(sample.timer_ns for sample in samples) / 1e3),
        missed_deadlines=sum(sample.missed_deadlines for sample in samples) if case.rate_hz else None,
        cpu_over_wall=_rounded(cpu_share),
        load_ms=_rounded(median(sample.load_ns for sample in samples) / 1e6),
        first_calls_us=tuple(_rounded(median(times) / 1e3) for times in first_calls),
        peak_memory_mb=_rounded(max(sample.peak_memory_mb or 0 for sample in samples) or None),
        file_bytes=file_bytes,
        noise=_noise(case, medians, cpu_share),
        repeats=repeats,
        histogram=histogram,
    )


def _repeat(sample: Sample, row_p50_us: float) -> Repeat:
    """Disturbance only ever adds time, so the least disturbed block is the fastest."""
    return Repeat(
        p50_us=_rounded(percentile_us(sample.histogram, 50)),
        quiet_ratio=_rounded(min(sample.blocks_ns) / 1e3 / row_p50_us),
        yardstick_ns=_rounded(min(sample.yardsticks_ns)),
        sensitivity=_rounded(_sensitivity(np.array(sample.blocks_ns), np.array(sample.yardsticks_ns))),
    )


def _sensitivity(blocks: Array, yardsticks: Array) -> float | None:
    """Low percentiles, because the gate applies this to the fastest block of a process that was busy throughout."""
    busy = yardsticks > _BUSY_PACE * yardsticks.min()
    if busy.sum() < _FEWEST_BUSY_BLOCKS:
        return None
    slower, pace = (
        np.percentile(blocks[busy], 10) / blocks.min(),
        np.percentile(yardsticks[busy], 25) / yardsticks.min(),
    )
    return math.log(slower, pace)


def _interval(p50: float, medians: list[float]) -> tuple[float, float] | None:
    """Student's 95% interval on a log scale. Calls within a process are not independent; processes are."""
    count = len(medians)
    if count < 2:
        return None
    factor = math.exp(min(20, stdtrit(count - 1, 0.975) * stdev(map(math.log, medians)) / math.sqrt(count)))
    return _rounded(p50 / factor), _rounded(p50 * factor)


def _noise(case: Case, medians: list[float], cpu_share: float) -> str | None:
    if case.rate_hz is None and case.device == "cpu" and cpu_share < _NOISY_CPU_SHARE:
        return f"the worker had a core for only {cpu_share:.0%} of the time"
    spread = max(medians) / min(medians) - 1
    return f"its processes' medians differ by {spread:.0%}" if spread > _NOISY_SPREAD else None


def _rounded(value: Any) -> Any:
    return None if value is None else float(f"{value:.5g}")
