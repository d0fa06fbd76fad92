"""The tables and sentences that the page, Markdown and the terminal share, as plain text."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import median, median_low
from typing import NamedTuple

from policyport.bench.results import EVERY_BACKEND, Parity, Results, Row
from policyport.report.advice import Advice, grouped, throughput
from policyport.report.figures import ABSENT, amount, counted, duration, listed, share, size, times
from policyport.report.view import PolicyView, Site


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # By column: figures are set flush right.
    numeric: list[bool]


class _Column[T](NamedTuple):
    title: str
    cell: Callable[[T], str]
    numeric: bool = True


def _table[T](columns: Sequence[_Column[T]], items: Iterable[T]) -> Table:
    """A column with nothing in it is left out."""
    items = list(items)
    cells = [(column, [column.cell(item) for item in items]) for column in columns]
    kept = [(column, texts) for column, texts in cells if column is columns[0] or set(texts) - {ABSENT, ""}]
    rows = [list(row) for row in zip(*(texts for _, texts in kept), strict=True)]
    return Table([column.title for column, _ in kept], rows, [column.numeric for column, _ in kept])


def series(row: Row) -> str:
    """`onnx`, or `cudagraph on cuda`."""
    return row.backend if row.device == "cpu" else f"{row.backend} on {row.device}"


def placed(row: Row) -> str:
    return series(row) + (f" on {row.threads} threads" if row.threads > 1 and row.device == "cpu" else "")


def cpu_threads(rows: Iterable[Row]) -> str:
    """What a GPU was held against: a break-even means little without it."""
    most = max(row.threads for row in rows if row.device == "cpu" and row.status == "ok")
    return "one thread" if most == 1 else f"up to {most} threads"


def headline(site: Site) -> str:
    """Many policies in a sentence or two. At least one of them ran."""
    advised = [policy.advice for policy in site.policies if policy.advice]
    winner, wins = Counter(series(advice.latency) for advice in advised).most_common(1)[0]
    text = f"The lowest latency comes from {winner} for {wins} of {counted(len(site.policies), 'policy', 'policies')}."
    if speedups := [advice.speedup for advice in advised if advice.speedup]:
        text += f" The median pick runs at {times(median(speedups))} the speed of eager mode."
    if compared := [advice for advice in advised if advice.gpu_gains]:
        batches = sorted(advice.gpu_wins_from for advice in compared if advice.gpu_wins_from)
        usually = f", typically from batch {median_low(batches)}" if batches else ""
        text += f" Against the CPU on {cpu_threads(site.rows)}, "
        text += f"the GPU wins for {len(batches)} of {len(compared)}{usually}."
    return text


def gpu_verdict(advice: Advice) -> str:
    if not advice.gpu_gains:
        return ABSENT
    return f"from batch {advice.gpu_wins_from}" if advice.gpu_wins_from else f"not up to batch {max(advice.gpu_gains)}"


def _flags(row: Row) -> str:
    return ", ".join(["unchecked"] * (not row.checked) + ["noisy"] * bool(row.noise))


def _interval(row: Row) -> str:
    return f"±{row.p50_interval_us[1] / row.p50_us - 1:.0%}" if row.p50_interval_us and row.p50_us else ABSENT


def _missed(row: Row) -> str:
    return ABSENT if row.missed_deadlines is None else f"{row.missed_deadlines} of {row.calls or '?'}"


_POLICY = _Column[Row]("policy", lambda row: row.policy, False)
_CASE: list[_Column[Row]] = [
    _Column("backend", lambda row: row.backend, False),
    _Column("device", lambda row: row.device, False),
    _Column("batch", lambda row: str(row.batch)),
    _Column("threads", lambda row: str(row.threads)),
    _Column("rate", lambda row: f"{row.rate_hz:g} Hz" if row.rate_hz else ABSENT),
]
_SPEED: list[_Column[Row]] = [
    _Column("p50", lambda row: duration(row.p50_us)),
    _Column("95% interval", _interval),
    _Column("p90", lambda row: duration(row.p90_us)),
    _Column("p99", lambda row: duration(row.p99_us)),
    _Column("p99.9", lambda row: duration(row.p999_us)),
    _Column("steps/s", lambda row: ABSENT if row.rate_hz else amount(row.throughput_per_s)),
    _Column("p50 on device", lambda row: duration(row.on_device_p50_us)),
    _Column("missed", _missed),
    _Column("CPU/wall", lambda row: share(row.cpu_over_wall) if row.rate_hz else ABSENT),
    _Column("note", _flags, False),
]
_COSTS: list[_Column[Row]] = [
    _Column("load", lambda row: duration(row.load_ms and row.load_ms * 1000)),
    _Column("first calls", lambda row: ", ".join(map(duration, row.first_calls_us))),
    _Column("peak memory", lambda row: size(row.peak_memory_mb and row.peak_memory_mb * 1e6)),
    _Column("file", lambda row: size(row.file_bytes)),
    _Column("provider", lambda row: row.provider or ABSENT, False),
]


def _in_order(policy: PolicyView) -> list[Row]:
    return sorted(policy.ran, key=lambda row: (row.rate_hz or 0, row.batch, row.p50_us or 0))


def case_table(site: Site) -> Table:
    return _table([_POLICY, *_CASE, *_SPEED], (row for policy in site.policies for row in _in_order(policy)))


def speed_table(policy: PolicyView) -> Table:
    return _table([*_CASE, *_SPEED], _in_order(policy))


def cost_table(policy: PolicyView) -> Table:
    """Each backend at its smallest batch and thread count: the first calls of a process are made there."""
    groups = grouped(policy.ran, lambda row: (row.backend, row.device)).values()
    rows = (min(group, key=lambda row: (row.threads, row.batch)) for group in groups)
    return _table([*_CASE[:2], *_COSTS], (row for row in rows if row.load_ms is not None))


def parity_table(policy: PolicyView) -> Table:
    columns: list[_Column[Parity]] = [
        _Column("backend", lambda entry: entry.backend, False),
        _Column("device", lambda entry: entry.device, False),
        _Column("check", lambda entry: "passed" if entry.passed else "FAILED", False),
        _Column("largest error", lambda entry: ABSENT if entry.largest_error is None else f"{entry.largest_error:.2g}"),
        _Column("of the bound", lambda entry: share(entry.tolerance_used)),
    ]
    return _table(columns, policy.parity)


def advice_table(site: Site) -> Table:
    def cell(text: Callable[[Advice], str]) -> Callable[[PolicyView], str]:
        return lambda policy: text(policy.advice) if policy.advice else ABSENT

    def deploy(policy: PolicyView) -> str:
        if policy.advice is None:
            return "nothing: it failed" if policy.failed else "nothing ran"
        row = policy.advice.latency
        return placed(row) + (f", batch {row.batch}" if row.batch > 1 else "") + " (unchecked)" * (not row.checked)

    def most_steps(advice: Advice) -> str:
        row = advice.throughput
        return f"{placed(row)}, batch {row.batch}" if row and row is not advice.latency else ABSENT

    verdicts = {None: ABSENT, True: "met", False: "MISSED"}
    columns: list[_Column[PolicyView]] = [
        _Column("policy", lambda policy: policy.name, False),
        _Column("deploy", deploy, False),
        _Column("p50", cell(lambda advice: duration(advice.latency.p50_us))),
        _Column("p99", cell(lambda advice: duration(advice.latency.p99_us))),
        _Column("vs eager", cell(lambda advice: times(advice.speedup))),
        _Column("deadline", cell(lambda advice: verdicts[advice.meets_deadline]), False),
        _Column(
            "most steps/s", cell(lambda advice: amount(throughput(advice.throughput) if advice.throughput else None))
        ),
        _Column("with", cell(most_steps), False),
        _Column("GPU wins", cell(gpu_verdict), False),
    ]
    return _table(columns, site.policies)


def omissions(rows: Iterable[Row], name_policies: bool = True) -> list[str]:
    """A sentence for each reason that rows have no figures, failures first."""
    absent = sorted((row for row in rows if row.status != "ok"), key=lambda row: (row.status, row.batch, row.threads))
    firsts = (group[0] for group in grouped(absent, lambda row: (row.policy, placed(row), row.reason)).values())
    lines = []
    for (status, reason, batch), group in grouped(firsts, lambda row: (row.status, row.reason, row.batch)).items():
        fewest_threads = (same[0] for same in grouped(group, series).values())
        backends = listed([placed(row) for row in fewest_threads if row.backend != EVERY_BACKEND], 8)
        what = [f"{backends} from batch {batch}" if backends and batch > 1 else backends]
        if name_policies:
            what.append(listed(list(dict.fromkeys(row.policy for row in group))))
        subject = " for ".join(filter(None, what))
        lines.append(f"{status.capitalize()}{f' ({subject})' if subject else ''}: {reason or 'no reason given'}")
    return lines


def method_facts(run: Results) -> dict[str, str]:
    """How and where one run was taken."""
    machine, method = run.machine, run.method
    timers = [row.timer_us for row in run.rows if row.timer_us is not None]
    facts = {
        "Started": run.started,
        "Processor": machine.processor,
        "GPU": ", ".join(machine.gpus),
        "Memory": machine.memory_gb and f"{machine.memory_gb:g} GB",
        "System": machine.platform,
        "Versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "Timed by": method.harness,
        "Each row": method.seconds
        and f"{method.seconds:g} s in each of {counted(method.processes, 'process', 'processes')}",
        "Workers": method.seconds
        and ("reused across policies" if method.reused_workers else "fresh for each policy and backend"),
        "Timer cost": timers and f"{duration(min(timers))} a call, not subtracted",
        "Load average": run.load_average is not None and f"{run.load_average:g} at the start",
        "TF32": machine.gpus and ("on" if method.tf32 else "off"),
    }
    return {name: str(text) for name, text in facts.items() if text}


METHOD = (
    "A time is one call of agent.act, host to host: NumPy in to NumPy out, with input checks, memory carried and "
    "inputs that change. On a GPU it includes both transfers; only “p50 on device” leaves them out.",
    "Every call is timed. Backends take turns in short blocks, and the run is repeated in fresh processes. "
    "The interval is Student's t across those processes. Load time and first calls stand apart.",
    "A percentile is given only if ten calls lie beyond it: p99 takes 1,000 calls. Steps per second count "
    "observations over the time spent in calls, slow calls included.",
    "More threads or a GPU are recommended only where they gain over 10%. A deadline is held against p99.",
)
