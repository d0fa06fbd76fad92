"""The headline as a picture, for a README or a slide: every backend's time on every policy."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from policyport.report.advice import p50
from policyport.report.charts import colour, contenders
from policyport.report.figures import duration, one_line, times
from policyport.report.view import Site

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.hashsalt": "policyport",
    "axes.edgecolor": "#c8ccd2",
}
_WIDTH_IN, _ROW_IN, _FRAME_IN, _MOST_HEIGHT_IN, _DPI = 8.5, 0.21, 1.5, 300, 140
_NAME_CHARACTERS = 36


def picture(sites: Sequence[Site], format: str) -> bytes:
    heights = [_FRAME_IN + _ROW_IN * len(site.policies) for site in sites]
    out = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(_WIDTH_IN, min(sum(heights), _MOST_HEIGHT_IN)), layout="constrained")
        panels = figure.subplots(len(sites), squeeze=False, height_ratios=heights)[:, 0]
        for panel, site in zip(panels, sites, strict=True):
            _draw(panel, site)
        figure.savefig(out, format=format, dpi=_DPI, metadata={"Date": None} if format == "svg" else None)
    return out.getvalue()


def _draw(panel: Axes, site: Site) -> None:
    advised = [(policy, policy.advice) for policy in site.policies if policy.advice]
    advised.sort(key=lambda pair: p50(pair[1].latency))
    marks: dict[tuple[str, str], list[tuple[float, int]]] = {}
    for level, (policy, advice) in enumerate(advised):
        rows = contenders(policy)
        panel.plot([p50(rows[0]), p50(rows[-1])], [level, level], color="#d5d9de", linewidth=1.5, zorder=1)
        for row in rows:
            marks.setdefault((row.backend, row.device), []).append((p50(row), level))
        gain = f", {times(advice.speedup)} eager" if advice.speedup else ""
        text = f"{duration(advice.latency.p50_us)}{gain}"
        panel.text(1.01, level, text, transform=panel.get_yaxis_transform(), va="center", color="#3c424a")
    for (backend, device), points in marks.items():
        label, marker = (backend, "o") if device == "cpu" else (f"{backend} on {device}", "D")
        values, levels = zip(*points, strict=True)
        panel.scatter(values, levels, s=26, color=colour(backend), marker=marker, label=one_line(label), zorder=2)

    names = [one_line(policy.name)[:_NAME_CHARACTERS] for policy, _ in advised]
    batches = "/".join(map(str, sorted({advice.latency.batch for _, advice in advised})))
    panel.set_yticks(range(len(names)), names)
    panel.set(xscale="log" if marks else "linear", ylim=(len(names) - 0.3, -0.7))
    panel.set_xlabel(f"Median time of agent.act at batch {batches}, NumPy in to NumPy out. Less is better.")
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: duration(value)))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.grid(axis="x", color="#e8eaed")
    panel.set_axisbelow(True)
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.set_title(
        textwrap.fill(one_line(site.title), 90), loc="left", fontsize=9, color="#5b636e", pad=22 + 12 * (len(marks) > 5)
    )
    if marks:
        panel.legend(
            loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=5, frameon=False, borderaxespad=0, handletextpad=0
        )
