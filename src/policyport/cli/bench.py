"""`policyport bench`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from policyport.cli.console import JsonFlag
from policyport.cli.sweeping import run_and_show, takes_sweep

if TYPE_CHECKING:
    from policyport.bench.sweep import Sweep


@takes_sweep
def command(
    sources: Annotated[list[str], typer.Argument(metavar="PATH...", help="Bundles, model files or family names.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the results as JSON.")] = None,
    as_json: JsonFlag = False,
    *,
    sweep: "Sweep",
) -> None:
    """Check policies, then time them on every backend."""
    from policyport.api.bench import benchmark

    run_and_show(lambda progress: benchmark(sources, sweep, output, progress), [output] if output else [], as_json)
