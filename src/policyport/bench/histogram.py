"""Call times in logarithmic bins, so that a million calls take no more room than a thousand."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

# Bin i holds the times from 2 ** (i / 64) ns up to the next bin: about 1% wide. Saved results depend on it.
BINS_PER_OCTAVE = 64
# A tail percentile is given only when this many calls lie beyond it.
TAIL_CALLS = 10

Histogram = Mapping[int, int]


def count_times(nanoseconds: ArrayLike) -> dict[int, int]:
    bins = np.floor(np.log2(np.maximum(nanoseconds, 1)) * BINS_PER_OCTAVE).astype(np.int64)
    found, counts = np.unique(bins, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def pool(histograms: Iterable[Histogram]) -> dict[int, int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return dict(sorted(total.items()))


def microseconds(position: float) -> float:
    return 2 ** (position / BINS_PER_OCTAVE) / 1000


def percentile_us(histogram: Histogram, percent: float) -> float:
    rank, below = sum(histogram.values()) * percent / 100, 0
    for index, count in sorted(histogram.items()):
        if below + count >= rank:
            return microseconds(index + (rank - below) / count)
        below += count
    return math.nan


def tail_us(histogram: Histogram, percent: float) -> float | None:
    """None where the sample cannot support it: p90 takes 100 calls, p99 1,000 and p99.9 10,000."""
    needed = round(TAIL_CALLS * 100 / (100 - percent))
    return percentile_us(histogram, percent) if sum(histogram.values()) >= needed else None
