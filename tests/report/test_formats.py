import csv
import html
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from policyport.bench.writing import save_results
from policyport.report.tables import omissions
from policyport.report.text import markdown, spreadsheet
from policyport.report.view import gather
from tests.bench.command import run
from tests.bench.samples import SERVER, absent, results, sweep, timed

ROW = timed(10)


@pytest.fixture
def saved(tmp_path):
    save_results(results(ROW, timed(40, backend="eager"), absent("failed", policy="broken")), tmp_path / "r.json")
    return tmp_path / "r.json"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ab_*|`\\[]()<>&#!~-", "<b>", "&lt;", "http://x.y", "__"]), min_size=1).map("".join))
def test_a_name_stays_text_in_markdown(name):
    text = markdown(gather([results(ROW.model_copy(update={"policy": name, "checked": False}))]))
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    assert html.unescape(re.search("<td>(.*?)</td>", rendered)[1]) == name
    assert set(re.findall(r"<(\w+)", rendered)) == {
        "h1",
        "h2",
        "p",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"])
def test_a_name_is_no_formula_in_a_spreadsheet(name):
    (row,) = csv.DictReader(io.StringIO(spreadsheet(gather([results(absent("failed", name, name))]))))
    assert row["policy"] == row["reason"] == f"'{name}"


def test_the_csv_has_every_row_and_figure():
    name = 'a,"b"\nc'
    ran, failed = csv.DictReader(io.StringIO(spreadsheet(gather([results(timed(10, name), absent("failed"))]))))
    assert (ran["policy"], float(ran["p50_us"]), ran["p999_us"]) == (name, ROW.p50_us, "")
    assert (failed["status"], failed["p50_us"]) == ("failed", "")


def test_the_terminal_table_shows_a_name_without_obeying_it(tmp_path):
    save_results(results(timed(10, "\x1b[2J[bold]x")), tmp_path / "r.json")
    out = run("report", tmp_path / "r.json").out
    assert "\x1b" not in out
    assert "[bold]x" in out


def test_the_suffix_chooses_the_format(saved):
    outputs = {suffix: saved.with_name(f"out.{suffix}") for suffix in ("HTML", "md", "csv", "json", "png", "svg")}
    assert run("report", saved, *(part for path in outputs.values() for part in ("-o", path))).status == 0
    assert all("walker" in path.read_text() for suffix, path in outputs.items() if suffix != "png")
    assert Image.open(outputs["png"]).width > 1000
    first, _ = json.loads(outputs["json"].read_text())
    assert (first["name"], first["unit"], first["value"]) == (str(ROW.case), "us", ROW.p50_us)


@pytest.mark.parametrize("rows", [(), (absent("failed"),), (timed(1, r"$\bad$ 策略"),)])
@pytest.mark.parametrize("suffix", ["html", "md", "png"])
def test_odd_results_still_make_a_report(tmp_path, rows, suffix):
    save_results(results(*rows), tmp_path / "r.json")
    assert run("report", tmp_path / "r.json", "-o", tmp_path / f"r.{suffix}").status == 0


def test_json_says_what_to_deploy_on_each_machine(saved):
    save_results(sweep(["walker"], SERVER), saved.with_name("gpu.json"))
    walker, broken, on_gpu = json.loads(run("report", saved, saved.with_name("gpu.json"), "--json").out)
    assert (walker["latency"]["backend"], broken["latency"], on_gpu["gpu_wins_from_batch"]) == ("onnx", None, 256)


def test_a_report_overwrites_no_results_and_guesses_no_format(saved):
    before = saved.read_bytes()
    assert run("report", saved, "-o", saved).status == 2
    assert run("report", saved, "-o", saved.with_suffix(".pdf")).status == 2
    assert run("report", saved, "--deadline-ms", "0").status == 2
    assert saved.read_bytes() == before


def test_an_omission_names_where_it_starts():
    def slow(backend, batch, threads):
        return absent("skipped", "Too slow.", backend=backend, batch=batch).model_copy(update={"threads": threads})

    rows = [
        slow("eager", 16, 2),
        slow("eager", 256, 2),
        slow("eager", 256, 1),
        slow("pt2", 256, 1),
        slow("pt2", 256, 2),
    ]
    assert omissions([*rows, absent("failed", policy="hopper", backend="all")]) == [
        "Failed (hopper): The worker crashed.",
        "Skipped (eager on 2 threads from batch 16 for walker): Too slow.",
        "Skipped (eager, pt2 from batch 256 for walker): Too slow.",
    ]
