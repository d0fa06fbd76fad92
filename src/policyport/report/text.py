"""Reports as Markdown, as CSV, and in the format of github-action-benchmark."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from policyport.bench.results import Row
from policyport.report.figures import one_line
from policyport.report.tables import METHOD, Table, advice_table, case_table, method_facts, omissions
from policyport.report.view import Site

_MARKUP = re.compile(
    r"""[\\`*\[\]#|~$@]
    | (?<![^\W_])_ | _(?![^\W_])  # Inside a word it marks nothing up, and family names are full of it.
    | :(?=//|[a-z_]+:) | (?<=www)\.  # Bare links and emoji.
    | ^[-+]""",
    re.VERBOSE,
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_UNTABULAR = {"p50_interval_us", "first_calls_us", "repeats", "histogram"}


def _inert(text: str) -> str:
    if text == "-":
        return text
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def _markdown_table(table: Table) -> str:
    rule = ["--:" if numeric else "---" for numeric in table.numeric]
    lines = [table.header, rule, *([_inert(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if table.rows else ""


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_inert(line)}" for line in lines)


def _markdown_blocks(sites: Sequence[Site]) -> Iterator[str]:
    yield "# What to deploy"
    for site in sites:
        yield from (f"## {_inert(site.title)}", _markdown_table(advice_table(site)), _bullets(site.cautions))
    yield "# All rows"
    for site in sites:
        yield from (f"## {_inert(site.title)}", _markdown_table(case_table(site)), _bullets(omissions(site.rows)))
    yield from ("# Method", *METHOD)
    for site in sites:
        yield f"## {_inert(site.title)}"
        for run in site.runs:
            yield _markdown_table(Table(["run", ""], [list(fact) for fact in method_facts(run).items()], [False] * 2))


def markdown(sites: Sequence[Site]) -> str:
    return "\n\n".join(filter(None, _markdown_blocks(sites))) + "\n"


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def spreadsheet(sites: Sequence[Site]) -> str:
    """Every row, those without figures too, under the names of results.json."""
    names = [name for name in Row.model_fields if name not in _UNTABULAR]
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow([*names, "p50_low_us", "p50_high_us", "first_call_us", "machine"])
    for site in sites:
        for row in site.rows:
            extra = [*(row.p50_interval_us or (None, None)), next(iter(row.first_calls_us), None), site.title]
            writer.writerow(map(_cell, [*(getattr(row, name) for name in names), *extra]))
    return out.getvalue()


def action_benchmark(sites: Sequence[Site]) -> str:
    """The input of github-action-benchmark's `customSmallerIsBetter` tool."""
    entries = []
    for site in sites:
        for row in (row for row in site.rows if row.p50_us is not None):
            name = f"{row.case} ({site.title})" if len(sites) > 1 else str(row.case)
            entry = {"name": name, "unit": "us", "value": row.p50_us, "extra": f"p50 on {site.title}"}
            if row.p50_interval_us:
                entry["range"] = f"± {(row.p50_interval_us[1] - row.p50_interval_us[0]) / 2:.3g}"
            entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"
