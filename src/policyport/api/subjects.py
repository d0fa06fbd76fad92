"""From the sources that a user named to subjects that can be timed: each exported, and checked on every backend."""

import gc
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from policyport.api import preparing
from policyport.api.preparing import Checked, Found
from policyport.bench import station
from policyport.bench.harness import Ending, Entrant, Subject
from policyport.bench.machine import peak_memory_mb
from policyport.bench.results import Parity
from policyport.bench.sweep import Sweep
from policyport.bench.worker import Worker, WorkerGone
from policyport.contract.bundle import Artifact, Bundle, open_artifact
from policyport.contract.errors import BackendUnavailable, InputError, PolicyportError
from policyport.contract.manifest import FORMAT_FILES, MANIFEST, WEIGHTS
from policyport.contract.progress import Progress, silent
from policyport.models.catalogue import FAMILIES
from policyport.runtime.backends import BACKENDS, backends_for

_PT2_NOT_RUN = "not run: loading a PT2 archive can run code. If you trust it, pass --backend pt2."
# torch keeps part of every export, so a worker that has grown past this makes way for a new one.
_RETIRE_AT_MB = 1000
# At Python's default, collecting garbage takes a fifth of a first export.
_ALLOCATIONS_PER_COLLECTION = 50_000


@dataclass
class Prepared:
    """One source's way to the start line. It ends with a `subject` or an `error`."""

    source: str
    found: Found
    subject: Subject | None = None
    error: PolicyportError | None = None
    parity: list[Parity] = field(default_factory=list)


class Workshop:
    """A worker for each thread that prepares sources, replaced when it dies.

    A suite keeps the bundles that it writes, so it times their PT2 archives, and one bad source does not stop it.
    """

    def __init__(self, sweep: Sweep, progress: Progress, as_suite: bool) -> None:
        self.sweep, self.progress, self.as_suite = sweep, progress, as_suite
        self._workers: dict[int, Worker] = {}
        self._stopped = False

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._stopped:
            raise WorkerGone("The run was stopped.")
        thread = threading.get_ident()
        if thread not in self._workers or not self._workers[thread].alive:
            self._workers[thread] = Worker(self.sweep.timeout_s, progress=self.progress)
            self._workers[thread].call(gc.set_threshold, _ALLOCATIONS_PER_COLLECTION)
        return self._workers[thread].call(function, *args, **kwargs)

    def each(self, task: Callable[[Prepared], None], items: Sequence[Prepared]) -> None:
        if self.sweep.jobs == 1:
            for item in items:
                task(item)
            return
        with ThreadPoolExecutor(self.sweep.jobs) as pool:
            try:
                list(pool.map(task, items))
            except BaseException:
                self._stopped, self.progress = True, silent
                for worker in list(self._workers.values()):
                    worker.stop()
                raise

    def retire_if_grown(self) -> None:
        worker = self._workers.get(threading.get_ident())
        with suppress(PolicyportError):
            if worker and (worker.call(peak_memory_mb) or 0) > _RETIRE_AT_MB:
                worker.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def identify_all(sources: Sequence[str], workshop: Workshop) -> list[Prepared]:
    """Bad input is found here, before the first long export. With no sources, every family."""
    if not sources:
        return [Prepared(name, Found(name, "family")) for name in FAMILIES]
    items = []
    for source in {os.path.realpath(x) if os.path.lexists(x) else x: x for x in sources}.values():
        item = Prepared(source, Found(Path(source).name or source, "checkpoint"))
        with _recording_error(item, strict=not workshop.as_suite or not os.path.lexists(source)):
            item.found = workshop.call(preparing.identify, source)
        items.append(item)
    for item, name in zip(items, _distinct_names(items), strict=True):
        item.found = item.found._replace(name=name)
    return items


def prepare_all(items: Sequence[Prepared], folder: Path, workshop: Workshop) -> None:
    """New bundles go in `folder`."""
    places = dict(zip((item.source for item in items), _folder_names(items), strict=True))

    def prepare(item: Prepared) -> None:
        with _recording_error(item, strict=not workshop.as_suite):
            _prepare(item, folder / places[item.source], workshop)
        if item.error:
            workshop.progress(f"Failed: {item.found.name}: {item.error}")
        workshop.retire_if_grown()

    workshop.each(prepare, [item for item in items if item.error is None])


@contextmanager
def _recording_error(item: Prepared, strict: bool) -> Iterator[None]:
    try:
        yield
    except PolicyportError as error:
        if strict and isinstance(error, InputError):
            raise
        item.error = error


def _prepare(item: Prepared, folder: Path, workshop: Workshop) -> None:
    (name, kind), sweep = item.found, workshop.sweep
    path, exported = Path(item.source).expanduser(), kind not in ("bundle", "file")
    known: dict[tuple[str, str], Checked] = {}
    if exported:
        workshop.progress(f"Exporting {name}")
        path, verdicts = folder, workshop.call(preparing.export, item.source, item.found, folder)
        known = {(checked.parity.backend, "cpu"): checked for checked in verdicts}
    artifact = open_artifact(path)
    bundle, trusts_pt2 = _bundle_of(artifact), bool(sweep.backends) or (exported and workshop.as_suite)

    def enter(backend: str, device: str) -> Entrant:
        if refusal := _refusal(artifact, backend, device, trusts_pt2):
            return Entrant(backend, device, refusal=refusal)
        if bundle is None:
            return Entrant(backend, device, False, _file_bytes(artifact, backend))
        if (backend, device) not in known:
            workshop.progress(f"Checking {name} on {backend}, {device}")
            try:
                known[backend, device] = workshop.call(preparing.check, name, bundle, backend, device)
            except BackendUnavailable as error:
                return Entrant(backend, device, refusal=("skipped", str(error)))
            except InputError:
                raise
            except PolicyportError as error:
                return Entrant(backend, device, refusal=("failed", f"Its check did not finish. {error}"))
        parity, reason = known[backend, device]
        # Nothing ties a foreign file to the policy that it was made from, and the check never runs with TF32.
        vouched = kind != "foreign" and not (sweep.tf32 and device != "cpu")
        if vouched or not parity.passed:
            item.parity.append(parity)
        refusal = None if parity.passed else ("failed", f"It did not pass its check: {reason}")
        return Entrant(backend, device, vouched and parity.passed, _file_bytes(artifact, backend), refusal)

    entrants = [
        enter(backend, device)
        for device in sweep.devices
        for backend in sweep.backends or backends_for(artifact, device)
    ]
    item.subject = Subject(name, partial(station.load_saved, path), tuple(entrants))


def _bundle_of(artifact: Artifact) -> Path | None:
    """The bundle whose check vouches for this artifact. A model file that has left its bundle has none."""
    if isinstance(artifact, Bundle):
        return artifact.path
    folder = artifact.path.parent
    return folder if artifact.path.name in FORMAT_FILES.values() and (folder / MANIFEST).is_file() else None


def _refusal(artifact: Artifact, backend: str, device: str, trusts_pt2: bool) -> Ending | None:
    if backend == "auto":
        return None
    if backend not in (possible := backends_for(artifact, device)):
        return "skipped", f"This backend cannot run this policy on {device}. Use one of: {', '.join(possible)}."
    if not artifact.has(_file_name(artifact, backend)):
        return "skipped", f"{_file_name(artifact, backend)} is missing from the bundle."
    return ("skipped", _PT2_NOT_RUN) if backend == "pt2" and not trusts_pt2 else None


def _file_name(artifact: Artifact, backend: str) -> str:
    format = next(format for format in BACKENDS[backend].formats if format in artifact.formats)
    return WEIGHTS if format == "eager" else FORMAT_FILES[format]


def _file_bytes(artifact: Artifact, backend: str) -> int | None:
    if not isinstance(artifact, Bundle):
        return artifact.path.stat().st_size
    return None if backend == "auto" else (artifact.path / _file_name(artifact, backend)).stat().st_size


def _distinct_names(items: Sequence[Prepared]) -> list[str]:
    """Policies that share a name get the first part of their paths that differs: `model (seed1)`."""
    names, uses = [], Counter(item.found.name for item in items)
    for item in items:
        name = item.found.name
        if uses[name] > 1 and item.found.kind != "family":
            paths = [Path(other.source).resolve() for other in items if other.found.name == name]
            own = Path(item.source).resolve().relative_to(os.path.commonpath(paths)).parts
            name = f"{name} ({own[0]})" if own else name
        names.append(name)
    return _numbered(names)


def _folder_names(items: Sequence[Prepared]) -> list[str]:
    """A name comes from someone's file, so it may not choose where a bundle lands."""
    return _numbered([re.sub(r"[^\w.+-]+", "-", item.found.name)[:60].strip(".-") or "policy" for item in items])


def _numbered(names: Sequence[str]) -> list[str]:
    """Distinct even on a file system that ignores case."""
    taken: dict[str, str] = {}
    for name in names:
        candidates = (f"{name}-{number}" if number > 1 else name for number in count(1))
        free = next(candidate for candidate in candidates if candidate.casefold() not in taken)
        taken[free.casefold()] = free
    return list(taken.values())
