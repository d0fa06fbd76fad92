"""`policyport report`"""

from pathlib import Path
from typing import Annotated

import typer

from policyport.cli.console import JsonFlag, show_json, tell
from policyport.cli.sweeping import show_results


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="RESULTS...", help="Files from bench, suite or pytest-benchmark.")
    ],
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            help="A .html, .md or .csv report, a .png or .svg picture, or .json for github-action-benchmark. "
            "May be repeated. Without it, a table is printed.",
        ),
    ] = None,
    deadline_ms: Annotated[
        float | None, typer.Option("--deadline-ms", metavar="MS", help="Recommend only what answers in this time.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what to deploy, from saved results of one machine or several."""
    from policyport.bench.reading import load_results
    from policyport.report.formats import advice_json, require_report_path, write_report

    runs = [load_results(file) for file in files]
    for output in outputs or ():
        require_report_path(output)
    for output in outputs or ():
        write_report(runs, output, deadline_ms)
        tell(f"Wrote {output}")
    if as_json:
        show_json(advice_json(runs, deadline_ms))
    elif not outputs:
        show_results(runs, deadline_ms)
