import pytest

from policyport.report.advice import advise
from policyport.report.figures import amount, duration, times
from policyport.report.view import gather
from tests.bench.samples import LAPTOP, SERVER, absent, results, sweep, timed


def test_latency_throughput_and_the_gpus_break_even_follow_the_costs():
    advice = advise(sweep(["walker"], SERVER).rows)
    assert advice.latency.case[1:4] == ("native", "cpu", 1)
    assert advice.speedup == pytest.approx(50.5 / 0.8, rel=0.05)
    assert advice.throughput.case[1:4] == ("cudagraph", "cuda", 4096)
    # 0.5 + 0.3 b = 20 + 0.004 b at b = 66.
    assert advice.gpu_wins_from == 256


@pytest.mark.parametrize(("gpu_us", "wins_from"), [((5, 5, 5), 1), ((5, 20, 5), 4), ((5, 5, 20), None)])
def test_the_gpu_wins_only_from_where_it_stays_ahead(gpu_us, wins_from):
    rows = [timed(us, device="cuda", batch=batch) for batch, us in zip((1, 2, 4), gpu_us, strict=True)]
    assert advise(rows + [timed(10, batch=batch) for batch in (1, 2, 4)]).gpu_wins_from == wins_from


def test_more_threads_must_earn_their_place():
    assert advise([timed(10), timed(9.6, threads=4)]).latency.threads == 1
    assert advise([timed(10), timed(7, threads=4)]).latency.threads == 4


def test_a_deadline_is_held_against_the_tail():
    rows = [timed(10, backend="spiky", p99_us=900), timed(50), timed(90, batch=8, p99_us=190), timed(400, batch=256)]
    advice = advise(rows, deadline_us=200)
    assert (advice.latency.backend, advice.meets_deadline, advice.throughput.batch) == ("onnx", True, 8)
    hopeless = advise(rows, deadline_us=5)
    assert (hopeless.meets_deadline, hopeless.throughput) == (False, None)


def test_a_paced_loop_prefers_the_backend_that_misses_no_deadline():
    rows = [timed(10, backend="spiky", rate_hz=50, missed_deadlines=300), timed(50, rate_hz=50)]
    advice = advise(rows)
    assert (advice.latency.backend, advice.paced[0].backend, advice.throughput) == ("onnx", "onnx", None)


def test_an_unchecked_or_failed_row_is_not_recommended():
    assert advise([timed(1, backend="native", checked=False), timed(10)]).latency.backend == "onnx"
    assert advise([absent("failed"), absent("skipped", backend="pt2")]) is None


def test_runs_merge_by_machine_and_no_row_is_dropped():
    first, again = results(timed(10)), results(timed(20))
    sites = gather([first, results(timed(5), machine=SERVER), results(timed(1, "hopper")), again, first])
    assert [(site.machine, len(site.rows)) for site in sites] == [(LAPTOP, 2), (SERVER, 1), (LAPTOP, 1)]
    assert len({site.title for site in sites}) == 3


def test_figures_keep_three_digits_across_units():
    assert [duration(us) for us in (0.2134, 99.96, 999.6, 2.5e6, None)] == ["0.213 µs", "100 µs", "1 ms", "2.5 s", "-"]
    assert [amount(1234567), times(9.96), times(0.25), times(1234)] == ["1.23 M", "10x", "0.25x", "1,234x"]
