"""The whole path in one call: export, check, time and report."""

from collections.abc import Sequence
from pathlib import Path

from policyport.api.bench import Interrupted, Run
from policyport.bench.results import Results
from policyport.bench.sweep import Sweep
from policyport.bench.writing import require_writable
from policyport.contract.bundle import StrPath
from policyport.contract.progress import Progress, silent
from policyport.report.formats import write_report

RESULTS, REPORT, BUNDLES = "results.json", "report.html", "bundles"


def run_suite(sources: Sequence[StrPath], folder: StrPath, sweep: Sweep, progress: Progress = silent) -> Results:
    """With no sources, every family. One that fails is a row with its reason, and does not stop the rest."""
    folder = Path(folder)
    require_writable(folder / REPORT)
    try:
        results = Run(sweep, folder / RESULTS, progress).execute(sources, folder / BUNDLES, as_suite=True)
    except Interrupted as interrupted:
        if interrupted.results is not None:
            write_report([interrupted.results], folder / REPORT)
        raise
    progress("Writing the report")
    write_report([results], folder / REPORT)
    return results
