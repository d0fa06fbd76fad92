"""Runs a sweep. Each pass visits every policy in fresh processes; within a visit, backends take turns."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from policyport.bench import station
from policyport.bench.results import Case, Row, Status
from policyport.bench.summary import summarize
from policyport.bench.sweep import Sweep
from policyport.bench.timing import Sample
from policyport.bench.worker import Worker, WorkerFailed, WorkerGone
from policyport.contract.errors import BackendUnavailable, PolicyportError
from policyport.contract.progress import Progress, silent
from policyport.runtime.backends import BACKENDS
from policyport.runtime.runner import Placement

# Why a row has no figures.
Ending = tuple[Status, str]

_BATCHING_GAIN = 4


@dataclass(frozen=True)
class Entrant:
    """One backend on one device. With a `refusal`, its rows get that status and reason, and it is never run."""

    backend: str
    device: str = "cpu"
    checked: bool = False
    file_bytes: int | None = None
    refusal: Ending | None = None


@dataclass(frozen=True)
class Subject:
    """A policy to time. `loader` is called in the workers, so it must pickle."""

    name: str
    loader: station.Loader
    entrants: tuple[Entrant, ...]


@dataclass
class _Tally:
    entrant: Entrant
    samples: list[Sample] = field(default_factory=list)
    # Set once the row is skipped or has failed. It is not tried again.
    ending: Ending | None = None

    def row(self, case: Case) -> Row:
        if self.ending is None:
            return summarize(case, self.samples, self.entrant.checked, self.entrant.file_bytes)
        return Row(**case._asdict(), status=self.ending[0], reason=self.ending[1], checked=self.entrant.checked)


class _Crew:
    """The workers of one visit, or of one pass if they are reused."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._workers: dict[tuple[str, str], Worker] = {}

    def worker(self, entrant: Entrant) -> Worker:
        backend, key = BACKENDS.get(entrant.backend), self._key(entrant)
        if key not in self._workers or not self._workers[key].alive:
            module = backend and backend.modules.get(entrant.device.partition(":")[0])
            preload = (station.__name__, *([f"policyport.runtime.{module}"] if module else []))
            idling = 2 / self._sweep.rate_hz if self._sweep.rate_hz else 0
            self._workers[key] = Worker(self._sweep.timeout_s + idling, preload)
        return self._workers[key]

    def dismiss(self, keeping: Sequence[Entrant] = ()) -> None:
        for key in self._workers.keys() - set(map(self._key, keeping)):
            self._workers.pop(key).close()

    def _key(self, entrant: Entrant) -> tuple[str, str]:
        """A backend has a process to itself, so that its memory is its own. Reused torch backends share one."""
        on_torch = entrant.backend in BACKENDS and BACKENDS[entrant.backend].needs_torch
        return "torch" if on_torch and self._sweep.reuse_workers else entrant.backend, entrant.device


class Harness:
    """`rows` is good at any moment, so an interrupted run keeps what it has."""

    def __init__(self, sweep: Sweep, progress: Progress = silent) -> None:
        self._sweep, self._progress, self._crew = sweep, progress, _Crew(sweep)
        self._tallies: dict[Case, _Tally] = {}

    def run(self, subjects: Sequence[Subject]) -> Generator[None, None, None]:
        """Yields after each batch size, when nothing is being timed. Close it to stop early.

        Passes are the outer loop: a spell of noise then falls on one process of a row, not on all of them.
        """
        passes = self._sweep.processes
        try:
            # A worker that stood by in vain must not be importing while others are timed.
            self._crew.dismiss(keeping=[x for first in subjects[:1] for x in first.entrants if not x.refusal])
            for number in range(1, passes + 1):
                for index, subject in enumerate(subjects, 1):
                    yield from self._visit(subject, f"pass {number}/{passes}, policy {index}/{len(subjects)}")
                    if not self._sweep.reuse_workers:
                        self._crew.dismiss()
                self._crew.dismiss()
        finally:
            self._crew.dismiss()

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """Starts the first pass's workers, which then import their backends while the caller prepares subjects."""
        device = self._sweep.devices[0]
        usual = [name for name, backend in BACKENDS.items() if device in backend.modules and name != "pt2"]
        try:
            for backend in self._sweep.backends or usual:
                self._crew.worker(Entrant(backend, device))
            yield
        finally:
            self._crew.dismiss()

    def rows(self) -> list[Row]:
        return [tally.row(case) for case, tally in self._tallies.items() if tally.samples or tally.ending]

    def _visit(self, subject: Subject, place: str) -> Iterator[None]:
        for device in self._sweep.devices:
            entrants = [entrant for entrant in subject.entrants if entrant.device == device]
            for placement in self._sweep.placements(device):
                loaded: dict[str, Worker] = {}
                for batch in self._sweep.batches:
                    cases = self._running([self._enter(subject, entrant, placement, batch) for entrant in entrants])
                    if cases:
                        self._progress(f"Timing {subject.name} {cases[0].setting} ({place})")
                    # A backend that loses its worker to another one's crash starts again in a new worker.
                    while cases:
                        self._load(subject, placement, cases, loaded)
                        finished = self._race([case for case in cases if case.backend in loaded], loaded)
                        cases = [case for case in self._running(cases) if case not in finished]
                    yield
                for worker in set(loaded.values()):
                    with suppress(WorkerFailed, WorkerGone):
                        worker.call(station.unload)

    def _enter(self, subject: Subject, entrant: Entrant, placement: Placement, batch: int) -> Case:
        case = Case(subject.name, entrant.backend, entrant.device, batch, placement.threads, self._sweep.rate_hz)
        if case not in self._tallies:
            self._tallies[case] = _Tally(entrant, ending=entrant.refusal or self._foreseen_ending(case))
        return case

    def _foreseen_ending(self, case: Case) -> Ending | None:
        """Judged from the batch before: its failure stands, and on a CPU time grows about in step with the batch."""
        smaller = [batch for batch in self._sweep.batches if batch < case.batch]
        if not smaller:
            return None
        before, limit = self._tallies[case._replace(batch=smaller[-1])], self._sweep.max_call_s
        if before.ending or case.device != "cpu":
            return before.ending
        # One observation is mostly overhead, so it says little of a batch.
        growth = case.batch / smaller[-1] / (_BATCHING_GAIN if smaller[-1] == 1 else 1)
        if min(before.samples[0].blocks_ns) / 1e9 * growth <= limit:
            return None
        return "skipped", f"A call would take over {limit:g} s. Raise --max-call to time it anyway."

    def _load(self, subject: Subject, placement: Placement, cases: list[Case], loaded: dict[str, Worker]) -> None:
        """Workers start side by side, and nothing is timed until all of them are idle."""
        missing = [case for case in cases if case.backend not in loaded or not loaded[case.backend].alive]
        workers = {case: self._crew.worker(self._tallies[case].entrant) for case in missing}
        for case in missing:
            with self._recording_failure(case):
                workers[case].wait_until_ready()
        for case in self._running(missing):
            with self._recording_failure(case):
                workers[case].call(station.load, subject.loader, case.backend, placement)
                loaded[case.backend] = workers[case]

    def _race(self, cases: list[Case], loaded: dict[str, Worker]) -> set[Case]:
        """The backends take turns, a block each, until all have had their time. Returns those that finished."""
        sweep, finished = self._sweep, set()
        for case in self._running(cases):
            with self._recording_failure(case):
                loaded[case.backend].call(station.start, case.backend, case.batch, sweep.seconds, sweep.rate_hz)
        waiting = deque(self._running(cases))
        while waiting:
            case = waiting.popleft()
            with self._recording_failure(case):
                worker = loaded[case.backend]
                if worker.call(station.run_block, case.backend):
                    sample = worker.call(station.finish, case.backend, case.batch, sweep.seconds)
                    self._tallies[case].samples.append(sample)
                    finished.add(case)
                else:
                    waiting.append(case)
        return finished

    def _running(self, cases: list[Case]) -> list[Case]:
        return [case for case in cases if self._tallies[case].ending is None]

    @contextmanager
    def _recording_failure(self, case: Case) -> Iterator[None]:
        try:
            yield
        except WorkerGone:
            pass  # Not this row's fault.
        except BackendUnavailable as error:
            self._tallies[case].ending = "skipped", str(error)
        except PolicyportError as error:
            self._tallies[case].ending = "failed", str(error)
            self._progress(f"Failed: {case}: {error}")
