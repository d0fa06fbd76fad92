import json

import numpy as np
import pytest

from policyport.bench.gate import compare
from policyport.bench.writing import save_results
from policyport.contract.errors import InputError
from tests.bench.command import run
from tests.bench.samples import LAPTOP, SERVER, absent, results, timed


def verdict(old, new, **options):
    comparison = compare(results(old), results(new), **options)
    found = comparison.changes[0].verdict
    assert comparison.passed == (found not in ("slower", "fails"))
    return found


@pytest.mark.parametrize(("new_us", "expected"), [(100, "same"), (107, "same"), (125, "slower"), (70, "faster")])
def test_only_a_slowdown_above_the_threshold_fails(new_us, expected):
    assert verdict(timed(100), timed(new_us, seed=1)) == expected


def test_the_threshold_can_be_set():
    assert verdict(timed(100), timed(125, seed=1), threshold_percent=30) == "same"
    assert verdict(timed(100), timed(108, seed=1), threshold_percent=5) == "slower"


def test_a_large_slowdown_within_the_noise_passes():
    assert verdict(timed(100, spread=0.5, seed=3), timed(125, spread=0.5, seed=3)) == "unsure"


def test_a_busy_machine_neither_raises_an_alarm_nor_hides_a_slowdown():
    assert verdict(timed(100), timed(100, paces=(1.5, 1.5, 1.5), seed=1)) == "same"
    assert verdict(timed(100, paces=(1.5, 1, 1.5)), timed(125, seed=1)) == "slower"


def test_a_row_is_corrected_by_as_much_as_it_was_seen_to_follow_the_machines_pace():
    def busy(p50_us):
        return timed(p50_us / 2, paces=(2, 2, 2), seed=1)

    unmoved, doubled = timed(100, busy_factor=1), timed(100, busy_factor=2)
    assert [repeat.sensitivity for repeat in (unmoved.repeats[0], doubled.repeats[0])] == [0, 1]
    assert verdict(busy(100), unmoved) == verdict(doubled, busy(200)) == "same"
    assert verdict(unmoved, busy(200)) == "slower"


def test_gpu_work_that_ignores_the_machines_pace_raises_no_alarm():
    assert verdict(timed(100 / 1.5, device="cuda", paces=(1.5, 1.5, 1.5)), timed(100, device="cuda")) == "unsure"


def test_rows_from_one_process_fail_only_on_a_large_slowdown():
    def lone(p50_us):
        return timed(p50_us, repeats=())

    assert [verdict(lone(100), lone(new)) for new in (125, 200)] == ["unsure", "slower"]


def test_a_doubling_shows_among_many_rows_from_one_process():
    row = timed(100, repeats=())
    rows = [row.model_copy(update={"policy": f"p{n}"}) for n in range(150)]
    assert not compare(results(row, *rows), results(row.model_copy(update={"p50_us": 2 * row.p50_us}), *rows)).passed


def test_many_rows_raise_no_more_false_alarms_than_one():
    seeds, random = iter(range(10**6)), np.random.default_rng(0)

    def take():
        rows = (timed(100, f"p{n}", spread=0.05, seed=next(seeds), paces=random.choice([1, 1.5], 3)) for n in range(40))
        return results(*rows)

    assert sum(not compare(take(), take()).passed for _ in range(20)) <= 1


def test_a_row_that_ran_and_now_fails_is_a_regression():
    assert verdict(timed(100), absent("failed")) == "fails"
    assert verdict(timed(100), absent("failed", backend="all")) == "fails"


def test_rows_that_come_go_or_always_failed_do_not_fail_the_gate():
    old = results(timed(1), timed(1, "dropped"), timed(1, "skipped"), absent("failed", policy="broken"))
    new = results(timed(1), timed(1, "added"), absent("skipped", policy="skipped"), absent("failed", policy="broken"))
    comparison = compare(old, new)
    assert comparison.passed
    assert [change.verdict for change in comparison.changes] == ["same", "gone", "skipped", "new"]


def test_results_with_no_row_in_common_are_refused():
    with pytest.raises(InputError, match="nothing to compare"):
        compare(results(timed(1)), results(timed(1, "other")))


def test_a_new_numpy_cannot_hide_behind_the_yardstick():
    upgraded = LAPTOP.model_copy(update={"versions": LAPTOP.versions | {"numpy": "9"}})
    assert not compare(results(timed(100)), results(timed(100, paces=(2, 2, 2)), machine=upgraded)).passed


def test_the_command_exits_0_1_or_2(tmp_path):
    files = {"old": results(timed(100)), "slow": results(timed(150)), "server": results(timed(100), machine=SERVER)}
    for name, content in files.items():
        save_results(content, tmp_path / name)
    old, slow, server = (tmp_path / name for name in files)
    assert run("compare", old, old).status == 0
    failed = run("compare", old, slow)
    assert (failed.status, "SLOWER" in failed.out, "+50.0%" in failed.out) == (1, True, True)
    assert json.loads(run("compare", old, slow, "--json").out)["rows"][0]["verdict"] == "slower"
    refused = run("compare", old, server)
    assert (refused.status, "different machines" in refused.err) == (2, True)
    assert run("compare", old, server, "--any-machine").status == 0
    assert run("compare", old, slow, "--threshold", "nan").status == 2
