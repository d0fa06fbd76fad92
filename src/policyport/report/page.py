"""The report as one HTML file. It holds no script and fetches nothing."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from policyport.bench.results import Row
from policyport.report import charts, figures, tables
from policyport.report.advice import slow_call_us
from policyport.report.view import Site
from policyport.runtime.backends import BACKENDS

# With more policies than this, the page opens on a table of them, and each one's details are folded.
_FEW_POLICIES = 2


def load_arguments(row: Row) -> str | None:
    """How `load_agent` is asked for this row. None for a row of someone's own pytest benchmark."""
    if row.backend not in ("auto", *BACKENDS):
        return None
    device = f', device="{row.device}"' if row.device != "cpu" else ""
    return f'backend="{row.backend}"{device}' + (f", threads={row.threads}" if row.threads > 1 else "")


def html(sites: Sequence[Site]) -> str:
    environment = Environment(
        loader=PackageLoader("policyport.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, tables=tables, duration=figures.duration)
    environment.globals.update(load_arguments=load_arguments, slow_call_us=slow_call_us)
    formats = (figures.amount, figures.counted, figures.duration, figures.share, figures.times, charts.colour)
    environment.filters.update({format.__name__: format for format in formats})
    return environment.get_template("page.html").render(sites=sites, few=_FEW_POLICIES)
