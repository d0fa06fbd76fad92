"""Where the marks of the page's charts lie, in percent of the plot, so that a chart fits any screen."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from policyport.bench.histogram import microseconds, percentile_us
from policyport.bench.results import Row
from policyport.report.advice import Advice, best, grouped, p50, throughput
from policyport.report.figures import amount, duration, times
from policyport.report.tables import placed, series
from policyport.report.view import PolicyView, Site

# Told apart by the colour-blind too, on light and on dark.
COLOURS = {
    "eager": "#8a8f98",
    "torchscript": "#e69f00",
    "pt2": "#cc79a7",
    "onnx": "#2b8ad6",
    "native": "#009e73",
    "cudagraph": "#e4572e",
    "tensorrt": "#9a9a00",
}
_OTHER_COLOUR = "#7c6ce0"
_MOST_TICKS, _RIDGE_COLUMNS = 6, 160
# One stall in a million calls must not squeeze the rest into a corner.
_LAST_PERCENTILE = 99.9


def colour(backend: str) -> str:
    return COLOURS.get(backend, _OTHER_COLOUR)


class Tick(NamedTuple):
    at: float
    label: str


class LogAxis:
    def __init__(self, values: Iterable[float], label: Callable[[float], str], margin: float = 0.05) -> None:
        logs = [math.log10(value) for value in values]
        spare = max(0.35 - (max(logs) - min(logs)) / 2, margin * (max(logs) - min(logs)))
        self._low, self._high, self._label = min(logs) - spare, max(logs) + spare, label

    def at(self, value: float) -> float:
        return round(100 * (math.log10(value) - self._low) / (self._high - self._low), 2)

    def ticks(self, values: Iterable[float] | None = None) -> list[Tick]:
        """Round values, unless some are given, thinned until their labels fit a narrow screen."""
        if values is None:
            decades = range(math.floor(self._low), math.ceil(self._high) + 1)
            span = self._high - self._low
            steps = (1, 2, 5) if span <= 1.4 else (1, 3) if span <= 2.2 else (1,)
            values = (step * 10.0**decade for decade in decades for step in steps)
        ticks: list[Tick] = []
        for value in values:
            at = self.at(value)
            if 2 <= at <= 98 and (not ticks or at - ticks[-1].at >= 80 / _MOST_TICKS):
                ticks.append(Tick(at, self._label(value)))
        return ticks


def contenders(policy: PolicyView) -> list[Row]:
    """Each backend and device at its best thread count, in the setting that the latency advice is for."""
    if policy.advice is None:
        return []
    chosen = policy.advice.latency
    alike = (row for row in policy.ran if (row.batch, row.rate_hz) == (chosen.batch, chosen.rate_hz))
    return sorted(map(best, grouped(alike, series).values()), key=p50)


def all_contenders(site: Site) -> list[Row]:
    return [row for policy in site.policies for row in contenders(policy)]


def one_of_each(rows: Iterable[Row]) -> list[Row]:
    """What a legend lists."""
    return sorted((group[0] for group in grouped(rows, series).values()), key=lambda row: row.device != "cpu")


class Ridge(NamedTuple):
    row: Row
    # An SVG path in a box of 100 by 100.
    outline: str


class Distributions(NamedTuple):
    axis: LogAxis
    ridges: list[Ridge]


def distributions(policy: PolicyView) -> Distributions | None:
    paced = grouped((row for row in policy.ran if row.rate_hz), lambda row: (row.rate_hz, row.backend, row.device))
    rows = contenders(policy)
    if not rows:
        return None
    if rows[0].rate_hz is None:
        rows += [min(group, key=lambda row: (row.batch, p50(row))) for group in paced.values()]
    ends = [percentile_us(row.histogram, end) for row in rows if row.histogram for end in (0, _LAST_PERCENTILE)]
    axis = LogAxis([*map(p50, rows), *ends], duration)
    return Distributions(axis, [Ridge(row, _outline(row, axis)) for row in rows])


def _outline(row: Row, axis: LogAxis) -> str:
    """Heights are square roots of counts, which keeps a tail of one call in a hundred in sight."""
    columns = Counter[int]()
    for index, count in row.histogram.items():
        columns[int(axis.at(microseconds(index + 0.5)) / 100 * _RIDGE_COLUMNS)] += count
    width, tallest = 100 / _RIDGE_COLUMNS, max(columns.values(), default=1)
    return "".join(
        f"M{column * width:g} 100v-{max(3, round(100 * math.sqrt(count / tallest)))}h{width:g}V100z"
        for column, count in sorted(columns.items())
        if 0 <= column < _RIDGE_COLUMNS
    )


class Point(NamedTuple):
    x: float
    # From the top.
    y: float
    title: str


class Line(NamedTuple):
    backend: str
    on_gpu: bool
    label: str
    points: list[Point]


class LineChart(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]
    # A level to draw across, from the top.
    rule: float | None = None


def _batch_axis(batches: Sequence[int]) -> tuple[LogAxis, list[Tick]]:
    axis = LogAxis(batches, lambda batch: f"{batch:g}")
    return axis, axis.ticks(sorted(set(batches)))


def throughput_chart(policy: PolicyView) -> LineChart | None:
    rows = [row for row in policy.ran if row.rate_hz is None]
    if len({row.batch for row in rows}) < 2:
        return None
    rows = [max(same, key=throughput) for same in grouped(rows, lambda row: (series(row), row.batch)).values()]
    (x, x_ticks), y = _batch_axis([row.batch for row in rows]), LogAxis(map(throughput, rows), amount)
    lines = []
    for label, group in grouped(rows, series).items():
        points = [
            Point(
                x.at(row.batch),
                100 - y.at(throughput(row)),
                f"{placed(row)}, batch {row.batch}: {amount(throughput(row))} steps/s",
            )
            for row in sorted(group, key=lambda row: row.batch)
        ]
        lines.append(Line(group[0].backend, group[0].device != "cpu", label, points))
    return LineChart(x_ticks, y.ticks(), lines)


def gpu_chart(advice: Advice | None) -> LineChart | None:
    if advice is None or not advice.gpu_gains:
        return None
    (x, x_ticks), y = _batch_axis(list(advice.gpu_gains)), LogAxis([1, *advice.gpu_gains.values()], times, 0.1)
    points = [
        Point(x.at(batch), 100 - y.at(gain), f"batch {batch}: the GPU runs at {times(gain)} the speed of the CPU")
        for batch, gain in advice.gpu_gains.items()
    ]
    return LineChart(x_ticks, y.ticks(), [Line("cudagraph", False, "GPU over CPU", points)], rule=100 - y.at(1))
