import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyport.bench.gate import compare
from policyport.bench.machine import this_machine
from policyport.bench.reading import load_results
from policyport.bench.writing import save_results
from policyport.contract.errors import InputError
from policyport.report.formats import write_report
from tests.bench.command import run
from tests.bench.samples import absent, results, timed

ROOT = Path(__file__).parents[2]
SAMPLE = results(timed(10, "größe"), timed(12, "größe", batch=4), absent("failed"))
TEXT = SAMPLE.model_dump_json()


def test_results_come_back_as_they_were_saved(tmp_path):
    save_results(SAMPLE, tmp_path / "new" / "results.json")
    assert load_results(tmp_path / "new") == SAMPLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_redirected_by_a_windows_shell_open(tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAMPLE.model_dump_json(indent=1), encoding, newline="\r\n")
    assert load_results(tmp_path / "r.json") == SAMPLE


@pytest.mark.parametrize("machine", [{}, "a robot", {"board": "orin", "gpus": None}, {"cpu": {"model": "m"}}])
def test_another_tools_file_needs_only_the_fixed_fields(tmp_path, machine):
    def write(name, p50_us, machine=machine):
        row = {"policy": "a\0b", "backend": "onnx", "device": "cpu", "batch": 1, "threads": 1, "status": "ok"}
        row |= {"p50_us": p50_us, "p99_us": None, "throughput_per_s": 1e6 / p50_us, "their_own": 1}
        rows = [row, row | {"backend": "native", "status": "failed", "reason": "no", "p50_us": 0}]
        (tmp_path / name).write_text(json.dumps({"format_version": 1, "machine": machine, "rows": rows, "by": "x"}))
        return tmp_path / name

    old = write("old", 10)
    assert run("report", old, "-o", tmp_path / "r.html", "-o", tmp_path / "r.json").status == 0
    assert [entry["value"] for entry in json.loads((tmp_path / "r.json").read_text())] == [10]
    others = (write("same", 10.5), write("slow", 20), write("elsewhere", 10, {"board": "pi"}))
    assert [run("compare", old, new).status for new in others] == [0, 1, 2]


def test_a_file_of_the_first_format_still_opens():
    stored = load_results(Path(__file__).parent / "results_v1.json")
    assert {row.status for row in stored.rows} == {"ok", "skipped"}
    assert compare(stored, stored).passed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        (TEXT[:300], "damaged"),
        ("[]", "no format_version"),
        ("[" * 100_000, "damaged"),
        (TEXT.replace('"format_version":1', '"format_version":2,"novel":1'), "Upgrade"),
        (TEXT.replace('"format_version":1', '"format_version":"2"'), "whole number"),
        (TEXT.replace('"batch":4', '"batch":1'), "two rows"),
        (TEXT.replace('"batch":4', '"batch":-4'), "rows.1.batch"),
        (TEXT.replace('"status":"failed"', '"status":"ok"'), "needs p50_us"),
        (TEXT.replace('"timer_us":0.04', '"timer_us":NaN'), "timer_us"),
        ('{"benchmarks": 3}', "damaged"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_or_newer_file_exits_2_with_the_cause(tmp_path, text, cause):
    (tmp_path / "r.json").write_bytes(text.encode())
    outcome = run("report", tmp_path / "r.json", "-o", tmp_path / "r.html")
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "r.html").exists()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data())
def test_any_value_in_a_row_is_refused_or_can_be_reported(tmp_path_factory, data):
    fields, path = json.loads(TEXT), tmp_path_factory.getbasetemp() / "changed.json"
    odd = st.sampled_from([None, 0, -1, 1e-8, 1e17, 10**17, "", "\ud800", [], {}, [0, 0], {"0": 1}, {"4095": 1}, True])
    for name in data.draw(st.sets(st.sampled_from(sorted(fields["rows"][0])), min_size=1, max_size=2)):
        fields["rows"][0][name] = data.draw(odd)
    path.write_text(json.dumps(fields))
    try:
        changed = load_results(path)
    except InputError:
        return
    write_report([changed], path.with_suffix(".html"))
    assert compare(SAMPLE, changed).changes


def run_pytest_benchmark(output, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--benchmark-json={output}", *arguments]
    # pytest-benchmark switches itself off in what looks like an xdist worker.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
    return load_results(output)


def test_anyones_pytest_benchmark_file_can_be_reported(tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_sum(benchmark):\n    benchmark(sum, range(1000))\n")
    found = run_pytest_benchmark(tmp_path / "b.json", tmp_path / "test_mine.py", "--benchmark-max-time=0.01")
    stats = json.loads((tmp_path / "b.json").read_text())["benchmarks"][0]["stats"]
    (row,) = found.rows
    assert (row.backend, row.checked) == ("test_sum", False)
    assert (row.p50_us, row.throughput_per_s) == pytest.approx((stats["median"] * 1e6, stats["ops"]))
    assert run("report", tmp_path / "b.json", "-o", tmp_path / "b.html").status == 0


def test_the_projects_own_suite_names_its_rows(tmp_path):
    found = run_pytest_benchmark(tmp_path / "b.json", "bench/test_act.py", "-k", "mlp_scorer and onnx", "--batch", "2")
    assert [row.case[:4] for row in found.rows] == [("mlp_scorer", "onnx", "cpu", 2)]
    assert found.machine.hardware == this_machine().hardware
