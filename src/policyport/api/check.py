"""Checking a bundle, or any model file against its source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyport.api.check_targets import Source, Target
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.contract.progress import Progress, silent
from policyport.contract.vectors import load_vectors
from policyport.parity.cases import Case
from policyport.parity.check import Subject, usual_cases
from policyport.parity.observations import observed_case
from policyport.parity.reference import Reference
from policyport.parity.trial import Trial
from policyport.parity.verdict import CheckReport
from policyport.runtime.runner import Placement

if TYPE_CHECKING:
    from policyport.parity.closed_loop import EnvSource, Outcome

MAX_EPISODES = 10_000


def check_bundle(
    path: StrPath,
    *,
    against: Any = None,
    source_options: Mapping[str, Any] | None = None,
    backends: Sequence[str] | str | None = None,
    device: str = "cpu",
    threads: int = 1,
    obs: StrPath | None = None,
    env: "EnvSource | None" = None,
    episodes: int = 10,
    replay: StrPath | None = None,
    ports: Mapping[str, str] | None = None,
    fixed_batch: bool = False,
    seed: int = 0,
    failures: StrPath | None = None,
    progress: Progress = silent,
) -> CheckReport:
    """Run each saved file and compare it with the reference: the bundle's own, or the source `against`.

    `against` is a checkpoint, bundle, model file, policy or live model, read with `source_options`. With it,
    `path` may be an ONNX or TorchScript file made by anyone. `obs` adds recorded observations, and `env` adds
    episodes. `replay` runs only the steps in that file. Failing inputs are saved in the folder `failures`.
    A file that fails gives a report whose `passed` is false; input that cannot be used raises InputError.
    """
    _check_options(against, {**(source_options or {}), "port": ports, "fixed_batch": fixed_batch}, episodes, seed)
    if replay is not None and (obs is not None or env is not None):
        raise InputError("--replay runs only the steps in its file. Drop --obs and --env, or drop --replay.")
    names = backends.replace(",", " ").split() if isinstance(backends, str) else backends
    target = Target(Path(path).expanduser(), names, Placement(str(device), threads), is_audit=against is not None)

    if against is None:
        progress(f"Reading {path}")
        spec, reference, recorded = target.own_source(replays=replay is not None)
    else:
        progress("Reading the source")
        spec, reference, recorded = Source.read(against, source_options, env, target)
    cases = usual_cases(recorded, reference, seed)
    subject = target.subject(spec, cases, ports or {}, fixed_batch)

    outcome = None
    if replay is not None:
        cases = [Case(Path(replay).name, load_vectors(Path(replay).expanduser().read_bytes(), spec, str(replay)))]
    if obs is not None:
        cases.append(observed_case(Path(obs).expanduser(), _needed(reference, "--obs")))
    if env is not None:
        progress(f"Playing {episodes} episodes")
        outcome = _play(subject, _needed(reference, "--env"), env, episodes, seed)
        cases += outcome.cases if outcome else []

    trial = Trial(spec, cases, reference, None if failures is None else Path(failures).expanduser())
    report = subject.report(trial, progress).model_copy(update={"path": str(path)})
    return outcome.added_to(report) if outcome else report


def _check_options(against: Any, audit_options: Mapping[str, Any], episodes: int, seed: int) -> None:
    if seed < 0 or not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"Use a seed of 0 or more, and 1 to {MAX_EPISODES} episodes.")
    given = [name.replace("_", "-") for name, value in audit_options.items() if value not in (None, False, {})]
    if given and against is None:
        raise InputError(f"--{given[0]} is unknown, or needs --against SOURCE. See `policyport check --help`.")


def _needed(reference: Reference | None, option: str) -> Reference:
    if reference is None:
        raise InputError(
            f"{option} needs a reference that can answer new inputs, and here there are only recorded steps. "
            "Run it where torch is installed; for a bundle with no policy.json, add --against SOURCE."
        )
    return reference


def _play(subject: Subject, reference: Reference, env: "EnvSource", episodes: int, seed: int) -> "Outcome | None":
    from policyport.parity.closed_loop import close_loop  # Imports gymnasium and scipy.

    actor = subject.actor()
    return None if actor is None else close_loop(actor, reference, env, episodes, seed)
