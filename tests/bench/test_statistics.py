import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from policyport.bench.histogram import count_times, percentile_us, pool, tail_us
from tests.bench.samples import timed

TIMES = st.lists(st.integers(1, 10**11), min_size=1, max_size=200)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TIMES, TIMES, st.floats(1, 100))
def test_a_pooled_percentile_is_within_a_bin_of_the_exact_one(first, second, percent):
    found = percentile_us(pool([count_times(first), count_times(second)]), percent) * 1000
    low, high = (
        np.percentile(first + second, min(100, percent + nudge), method="inverted_cdf") for nudge in (-1e-9, 1e-9)
    )
    assert low / 1.011 <= found <= high * 1.011


@pytest.mark.parametrize(("percent", "needed"), [(90, 100), (99, 1000), (99.9, 10_000)])
def test_a_tail_percentile_needs_ten_calls_beyond_it(percent, needed):
    assert tail_us(count_times([500] * (needed - 1)), percent) is None
    assert tail_us(count_times([500] * needed), percent) == pytest.approx(0.5, rel=0.011)


def test_the_interval_is_students_across_processes():
    row = timed(100, paces=(0.9, 1, 1.04, 1.1), spread=0)
    logs = np.log([repeat.p50_us for repeat in row.repeats])
    expected = np.exp(stats.t.interval(0.95, 3, np.log(row.p50_us), stats.sem(logs)))
    assert row.p50_interval_us == pytest.approx(expected, rel=1e-3)


def test_processes_that_disagree_flag_the_row():
    assert timed(100).noise is None
    assert "differ" in timed(100, paces=(1, 1, 1.5)).noise
