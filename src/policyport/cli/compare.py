"""`policyport compare`"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from policyport.cli.console import JsonFlag, show, show_json, show_table

if TYPE_CHECKING:
    from policyport.bench.gate import Comparison


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The results to hold the new ones against.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The results after the change.")],
    threshold: Annotated[float, typer.Option(metavar="PERCENT", help="The smallest slowdown that fails.")] = 10.0,
    any_machine: Annotated[bool, typer.Option("--any-machine", help="Compare across different hardware.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fail if a row became significantly slower, or ran before and now fails."""
    from policyport.bench.gate import compare
    from policyport.bench.reading import load_results

    comparison = compare(load_results(old), load_results(new), threshold, any_machine)
    if as_json:
        changes = [change.case._asdict() | change._asdict() for change in comparison.changes]
        rows = [{name: value for name, value in change.items() if name != "case"} for change in changes]
        show_json({"passed": comparison.passed, "rows": rows, "notes": comparison.notes})
    else:
        _show(comparison)
    raise typer.Exit(0 if comparison.passed else 1)


def _show(comparison: "Comparison") -> None:
    from policyport.report.figures import ABSENT, duration

    regressions = comparison.regressions
    rows = [
        [
            str(change.case),
            duration(change.old_us),
            duration(change.new_us),
            ABSENT if change.ratio is None else f"{change.ratio - 1:+.1%}",
            (change.verdict.upper() if change in regressions else change.verdict)
            + (f": {change.reason}" if change.reason else ""),
        ]
        for change in sorted(comparison.changes, key=lambda change: change in regressions)
    ]
    show_table(["row", "old p50", "new p50", "at equal pace", "verdict"], rows)
    counts = Counter(change.verdict for change in comparison.changes)
    show()
    for note in comparison.notes:
        show(note)
    if counts["unsure"]:
        show("An unsure row looks slower, but within its noise. More --processes would settle it.")
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    show(f"{'Passed' if comparison.passed else 'Failed'}: {tally}.")
