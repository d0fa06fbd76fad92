"""`policyport suite`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from policyport.cli.console import JsonFlag
from policyport.cli.sweeping import run_and_show, takes_sweep

if TYPE_CHECKING:
    from policyport.bench.sweep import Sweep


@takes_sweep
def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for bundles, results and the report.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="Checkpoints or family names. Default: every family."),
    ] = None,
    as_json: JsonFlag = False,
    *,
    sweep: "Sweep",
) -> None:
    """Export, check, time and report, in one go."""
    from policyport.api.suite import REPORT, RESULTS, run_suite

    written = [output / RESULTS, output / REPORT]
    run_and_show(lambda progress: run_suite(sources or [], output, sweep, progress), written, as_json)
