"""Benchmarking bundles, model files, checkpoints and families."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from policyport.api.subjects import Prepared, Workshop, identify_all, prepare_all
from policyport.bench.harness import Harness
from policyport.bench.machine import load_average, this_machine, usable_cores
from policyport.bench.results import EVERY_BACKEND, Method, Results, Row
from policyport.bench.sweep import Sweep
from policyport.bench.writing import require_writable, save_results
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.contract.progress import Progress, silent

_SAVE_EVERY_S = 5.0


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `results` holds the rows so far, which are saved; it is None if nothing had been timed."""

    def __init__(self, results: Results | None) -> None:
        super().__init__()
        self.results = results


def benchmark(
    sources: Sequence[StrPath], sweep: Sweep, output: StrPath | None = None, progress: Progress = silent
) -> Results:
    """Check and time each source. What is not a bundle or one of its files is exported to a temporary folder."""
    if not sources:
        raise InputError("Name a bundle, a model file or a family to time.")
    with tempfile.TemporaryDirectory(prefix="policyport-") as folder:
        return Run(sweep, output, progress).execute(sources, Path(folder), as_suite=False)


class Run:
    """One pass from sources to results. They are saved as they come, so even a killed run leaves its rows."""

    def __init__(self, sweep: Sweep, output: StrPath | None, progress: Progress) -> None:
        self._sweep, self._progress = sweep, progress
        self._output = None if output is None else Path(output)
        self._deadline = time.monotonic() + sweep.time_limit_s
        self._harness = Harness(sweep, progress)
        self._items: list[Prepared] = []
        self._started, self._load = datetime.now(UTC).isoformat(timespec="seconds"), load_average()
        self._machine = this_machine()

    def execute(self, sources: Sequence[StrPath], folder: Path, as_suite: bool) -> Results:
        """New bundles go in `folder`."""
        self._require_output(sources)
        try:
            with self._harness.standing_by():
                self._prepare(sources, folder, as_suite)
                return self._save(complete=self._time())
        except KeyboardInterrupt:
            timed = any(row.status == "ok" for row in self._harness.rows())
            raise Interrupted(self._save(complete=False) if timed else None) from None

    def _require_output(self, sources: Sequence[StrPath]) -> None:
        if self._output is None:
            return
        require_writable(self._output)
        if self._output.resolve() in {Path(source).resolve() for source in sources}:
            raise InputError(f"{self._output} is one of the files to time. Name another file for the results.")

    def _prepare(self, sources: Sequence[StrPath], folder: Path, as_suite: bool) -> None:
        with closing(Workshop(self._sweep, self._progress, as_suite)) as workshop:
            self._items = identify_all(list(map(str, sources)), workshop)
            prepare_all(self._items, folder, workshop)
        errors = [item.error for item in self._items if isinstance(item.error, InputError)]
        if len(errors) == len(self._items):
            raise errors[0]

    def _time(self) -> bool:
        """False if the time limit cut it short."""
        saved = time.monotonic()
        with closing(self._harness.run([item.subject for item in self._items if item.subject])) as steps:
            for _ in steps:
                if time.monotonic() > self._deadline:
                    self._progress("Stopped at the time limit")
                    return False
                if time.monotonic() > saved + _SAVE_EVERY_S:
                    self._save(complete=False)
                    saved = time.monotonic()
        return True

    def _save(self, complete: bool) -> Results:
        sweep, order = self._sweep, {item.found.name: index for index, item in enumerate(self._items)}
        rows = [*self._harness.rows(), *(self._failed_row(item) for item in self._items if item.error)]
        results = Results(
            machine=self._machine,
            started=self._started,
            complete=complete,
            load_average=self._load,
            method=Method(
                processes=sweep.processes, seconds=sweep.seconds, reused_workers=sweep.reuse_workers, tf32=sweep.tf32
            ),
            notes=self._notes(),
            parity=tuple(parity for item in self._items for parity in item.parity),
            rows=tuple(sorted(rows, key=lambda row: order[row.policy])),
        )
        if self._output is not None:
            save_results(results, self._output)
        return results

    def _failed_row(self, item: Prepared) -> Row:
        sweep = self._sweep
        return Row(
            policy=item.found.name,
            backend=EVERY_BACKEND,
            device=sweep.devices[0],
            batch=sweep.batches[0],
            threads=sweep.threads[0],
            rate_hz=sweep.rate_hz,
            status="failed",
            reason=str(item.error),
        )

    def _notes(self) -> tuple[str, ...]:
        notes, cores = [], usable_cores()
        if self._machine.gpus and self._sweep.devices == ("cpu",):
            notes.append("This machine has a GPU, which was not timed. Add --device cpu,cuda to time it.")
        if self._sweep.threads[-1] > cores:
            notes.append(f"Some rows use more threads than the {cores} that this machine can run at once.")
        if self._sweep.tf32:
            notes.append("GPU rows ran with TF32, which the check does not cover, so they are marked unchecked.")
        return tuple(notes)
