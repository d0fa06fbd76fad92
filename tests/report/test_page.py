"""The page as headless Chromium lays it out, wide and narrow."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from policyport.report import page
from policyport.report.view import gather
from tests.bench.samples import SERVER, absent, results, sweep, timed

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"
WIDTHS, HEIGHT = (360, 800, 1230, 1440), 800
HOSTILE = '<img src=x onerror="alert(1)"></td>{{ 7*7 }}&amp;' + "x" * 150

# Runs beside the frames, since the page itself allows no script.
PROBE = """
const box = element => element.getBoundingClientRect();
const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
function look(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const first = page.querySelector('.choice');
  const opening = {pick: first.textContent, bottom: box(first).bottom, open: all('details[open]').length};
  all('details').forEach(details => details.open = true);
  const centre = element => (box(element).left + box(element).right) / 2;
  const strip = page.querySelector('.strip');
  return {
    ...opening,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    names: all('summary .name').map(name => name.textContent),
    active: all('script, img, iframe, object, [src]').length,
    fetched: frame.contentWindow.performance.getEntriesByType('resource').length,
    deadLinks: all('a').filter(link => !page.getElementById(link.getAttribute('href').slice(1))).length,
    charts: ['.distributions path', '.throughput polyline', '.crossover polyline'].map(
      selector => all(selector).filter(shape => box(shape).width > 0 && box(shape).height > 0).length),
    clashes: all('.scale span + span').filter(label => touch(box(label), box(label.previousElementSibling))).length,
    ticks: Object.fromEntries(all('thead .scale span').slice(0, 4).map(label => [label.textContent, centre(label)])),
    marks: strip && Object.fromEntries([...strip.querySelectorAll('.mark')].map(mark => [mark.title, centre(mark)])),
    text: page.body.innerText,
  };
}
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll('iframe')].map(look));
"""


def reports():
    many = sweep([f"actor_critic_family_{number}" for number in range(30)], SERVER, batches=(1, 4096))
    odd = [timed(1, HOSTILE), timed(10, HOSTILE, "eager"), timed(100, "b", checked=False), timed(9, "c", rate_hz=50)]
    return {
        "one": [sweep(["walker"], SERVER)],
        "many": [many, results(absent("failed", "Out of memory.", "broken", "all"), machine=SERVER)],
        "odd": [results(*odd, absent("failed", HOSTILE, "d"), complete=False), results(*odd[:1], machine=SERVER)],
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    folder, pages = tmp_path_factory.mktemp("page"), {name: page.html(gather(runs)) for name, runs in reports().items()}
    views = [(name, width) for name in pages for width in WIDTHS]
    frames = (
        f'<iframe width={width} height={HEIGHT} srcdoc="{html.escape(pages[name])}"></iframe>' for name, width in views
    )
    (folder / "frames.html").write_text(
        f"<!doctype html><meta charset=utf-8><script>{PROBE}</script>{''.join(frames)}", "utf-8"
    )
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder}", (folder / "frames.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    return dict(zip(views, json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])), strict=True))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["one", "many", "odd"])
def test_the_page_fits_its_screen_and_needs_nothing_else(seen, name, width):
    view = seen[name, width]
    faults = {fault: view[fault] for fault in ("overflow", "clashes", "active", "fetched", "deadLinks")}
    assert not any(faults.values()), faults


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("name", "policies", "unfolded"), [("one", 1, 1), ("many", 30, 0)])
def test_the_page_opens_with_what_to_deploy_and_draws_every_chart(seen, name, policies, unfolded, width):
    view = seen[name, width]
    assert (view["pick"], view["open"]) == ("native", unfolded)
    assert view["bottom"] < HEIGHT
    assert view["charts"] == [6 * policies, 6 * policies, policies]


@pytest.mark.parametrize("width", WIDTHS)
def test_marks_stand_over_their_values(seen, width):
    view = seen["odd", width]
    marks = {title.partition(":")[0]: place for title, place in view["marks"].items()}
    assert (marks["onnx"], marks["eager"]) == pytest.approx((view["ticks"]["1 µs"], view["ticks"]["10 µs"]), abs=3)


def test_names_stay_text_and_doubts_are_stated(seen):
    view = seen["odd", 1440]
    assert view["names"] == [HOSTILE, "b", "c", "d", HOSTILE]
    for words in ("stopped early", "Unchecked", "Failed", "50 Hz", "Example GPU", "largest error", "Student's t"):
        assert words in view["text"]
    assert "Out of memory." in seen["many", 1440]["text"]
