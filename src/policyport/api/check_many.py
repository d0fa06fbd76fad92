"""Checking several paths, one after another or in parallel. One that cannot be checked does not stop the rest."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from policyport.api.check import check_bundle
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST
from policyport.contract.progress import Progress, silent
from policyport.parity.summaries import CheckRun, Unchecked
from policyport.parity.verdict import CheckReport

Result = CheckReport | Unchecked


def check_many(paths: Sequence[StrPath], *, jobs: int = 1, progress: Progress = silent, **options: Any) -> CheckRun:
    """A folder of bundles stands for each of them. `options` are those of `check_bundle`."""
    found = list(dict.fromkeys(each for path in paths for each in _bundles_in(Path(path))))
    if min(jobs, len(found)) > 1:
        results = list(_in_parallel(found, jobs, progress, options))
    else:
        results = [_check_one(path, progress, options) for path in found]
    return CheckRun(
        reports=tuple(result for result in results if isinstance(result, CheckReport)),
        unchecked=tuple(result for result in results if isinstance(result, Unchecked)),
    )


def _bundles_in(path: Path) -> list[Path]:
    """Once one child is a bundle, all must be: one that lost its manifest would otherwise pass unseen."""
    if path.is_dir() and not (path / MANIFEST).exists():
        children = sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith("."))
        if any((child / MANIFEST).is_file() for child in children):
            return children
    return [path]


def _check_one(path: Path, progress: Progress, options: dict[str, Any]) -> Result:
    try:
        return check_bundle(path, progress=progress, **options)
    except InputError as error:
        return Unchecked(path=str(path), error=str(error))


def _in_parallel(paths: list[Path], jobs: int, progress: Progress, options: dict[str, Any]) -> Iterator[Result]:
    # A forked worker would inherit the locks of the runtimes' threads, and could not use CUDA.
    with ProcessPoolExecutor(min(jobs, len(paths)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_check_one, path, silent, options) for path in paths]
        for number, (path, future) in enumerate(zip(paths, futures, strict=True), 1):
            progress(f"Checking {path} ({number} of {len(paths)})")
            try:
                yield future.result()
            except BrokenProcessPool:
                error = f"A worker died before {path} was checked, perhaps for lack of memory. Lower --jobs."
                yield Unchecked(path=str(path), error=error)
