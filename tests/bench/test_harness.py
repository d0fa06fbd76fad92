"""The harness on runners of known cost. Their clock is a fake one, so every figure is exact."""

import itertools

import pytest

from policyport.bench.harness import Entrant, Harness, Subject
from policyport.bench.sweep import plan_sweep
from tests.bench.fakes import FakeClock, Fakes, measure

# The width of a histogram bin.
BIN = 0.012


def by_backend(rows):
    return {row.backend: row for row in rows}


@pytest.fixture(scope="module")
def rows():
    return by_backend(measure(["fixed", "tail", "second", "idling"], processes=2, seconds=0.6))


def test_a_fixed_cost_is_found_with_the_timer_cost_beside_it(rows):
    row = rows["fixed"]
    assert [row.p50_us, row.p90_us, row.p99_us, row.p999_us] == pytest.approx([100] * 4, rel=BIN)
    assert row.throughput_per_s == pytest.approx(10_000, rel=1e-3)
    assert row.timer_us == FakeClock.READ_NS / 1000
    assert row.p50_interval_us[0] <= row.p50_us <= row.p50_interval_us[1]
    assert (row.status, row.noise, row.missed_deadlines, row.on_device_p50_us) == ("ok", None, None, None)


def test_a_slow_tail_shows_in_the_high_percentiles_and_the_throughput_only(rows):
    row = rows["tail"]
    assert [row.p50_us, row.p90_us, row.p999_us] == pytest.approx([100, 100, 1000], rel=BIN)
    assert row.throughput_per_s == pytest.approx(1e6 / 109, rel=0.02)


def test_a_slow_second_call_stands_apart(rows):
    row = rows["second"]
    assert row.first_calls_us == pytest.approx((100, 50_000, 100), rel=1e-3)
    assert row.throughput_per_s == pytest.approx(10_000, rel=1e-3)


def test_each_backend_and_repeat_has_a_fresh_process(rows):
    assert len({process for row in rows.values() for process in row.provider.split(" or ")}) == 8
    assert all(len(row.repeats) == 2 and row.peak_memory_mb > 10 for row in rows.values())


def test_pacing_finds_the_cost_of_idling_and_missed_deadlines(rows):
    paced = by_backend(measure(["idling", "overrun"], rate_hz=50, seconds=4))
    assert (rows["idling"].p50_us, paced["idling"].p50_us) == pytest.approx((100, 300), rel=BIN)
    assert paced["idling"].missed_deadlines == 0
    assert paced["idling"].cpu_over_wall == pytest.approx(300 / 20_000, rel=0.05)
    assert paced["idling"].p90_us is not None
    assert paced["idling"].p99_us is None
    assert paced["overrun"].missed_deadlines / paced["overrun"].calls == pytest.approx(0.1, abs=0.01)


def test_backends_take_turns(tmp_path):
    measure(["fixed", "tail"], Fakes(turns=tmp_path / "turns"), seconds=0.04)
    assert len(list(itertools.groupby((tmp_path / "turns").read_text()))) >= 20


def test_a_reused_worker_serves_every_policy_of_a_pass():
    first, second = measure(["fixed"], policies=["a", "b"], reuse_workers=True, processes=2, seconds=0.01)
    assert first.provider == second.provider
    assert first.provider.count("process") == 2


def test_a_batch_that_would_take_too_long_is_skipped():
    rows = measure(["linear"], batches=[1, 16, 256, 4096], max_call_s=0.01, seconds=0.01)
    assert [row.status for row in rows] == ["ok", "ok", "skipped", "skipped"]
    assert rows[1].p50_us == pytest.approx(1600, rel=BIN)
    assert rows[1].throughput_per_s == pytest.approx(10_000, rel=1e-3)
    assert "--max-call" in rows[3].reason


def test_a_gpu_row_keeps_its_on_device_time_apart():
    (row,) = measure(["fixed"], device="cuda", threads=[1, 2], seconds=0.01)
    assert (row.p50_us, row.on_device_p50_us) == pytest.approx((100, 25), rel=BIN)


def test_a_worker_that_dies_costs_its_own_row_only():
    reasons = {"crash": "Segmentation", "killed": "memory", "greedy": "memory", "raises": "no kernel", "absent": "GPU"}
    rows = by_backend(measure([*reasons, "fixed"], seconds=0.02))
    assert rows.pop("fixed").p50_us == pytest.approx(100, rel=BIN)
    for backend, row in rows.items():
        assert row.status == ("skipped" if backend == "absent" else "failed")
        assert reasons[backend] in row.reason
        assert row.p50_us is None


def test_a_worker_that_hangs_is_a_failed_row():
    (row,) = measure(["hang"], timeout_s=1, seconds=0.02)
    assert row.status == "failed"
    assert "hung" in row.reason


def test_backends_that_shared_a_crashed_worker_are_timed_again():
    loader = Fakes(playing=(("eager", "fixed"), ("torchscript", "crash"), ("pt2", "fixed")))
    rows = measure(["eager", "torchscript", "pt2"], loader, reuse_workers=True, seconds=0.02)
    assert [row.status for row in rows] == ["ok", "failed", "ok"]
    assert [len(row.repeats) for row in rows] == [1, 0, 1]


def test_stopping_early_keeps_the_rows_so_far():
    harness = Harness(plan_sweep(batches=[1, 2], threads=[1], seconds=0.01))
    steps = harness.run([Subject("fake", Fakes(), (Entrant("fixed"),))])
    next(steps)
    steps.close()
    assert [(row.batch, row.status, row.p50_interval_us) for row in harness.rows()] == [(1, "ok", None)]
