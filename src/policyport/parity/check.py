"""Checking a bundle's saved files, or one loaded runner, against a reference."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from policyport.contract.bundle import Bundle
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.manifest import FORMAT_FILES, VECTORS, WEIGHTS
from policyport.contract.ports import StepSpec
from policyport.contract.progress import Progress, silent
from policyport.contract.vectors import Vectors, load_vectors
from policyport.parity.cases import Case, drawn_cases
from policyport.parity.reference import Reference
from policyport.parity.trial import Trial
from policyport.parity.verdict import CheckReport as CheckReport
from policyport.parity.verdict import Verdict
from policyport.runtime.backends import BACKENDS, backends_for, load_runner
from policyport.runtime.runner import Placement, Runner

_CPU = Placement()
_TORCH_FILES = {FORMAT_FILES["eager"], WEIGHTS, FORMAT_FILES["torchscript"], FORMAT_FILES["pt2"]}


def check_runner(runner: Runner, reference: Reference | Vectors) -> Verdict:
    if isinstance(reference, Vectors):
        return Trial(runner.spec, [Case(VECTORS, reference)]).judge(runner)
    return _judge(Trial(reference.spec, drawn_cases(reference)), runner, "policy")


def check_files(
    bundle: Bundle,
    *,
    reference: Reference | None = None,
    backends: Sequence[str] | None = None,
    placement: Placement = _CPU,
    progress: Progress = silent,
    cases: Sequence[Case] | None = None,
    save_to: Path | None = None,
) -> CheckReport:
    """Reload each saved file and compare it with the reference, by default the bundle's own.

    A backend that is named must run. With none named, all run that can, except pt2. `cases` stand in for
    the usual ones, and `save_to` is the folder for failing inputs.
    """
    if not backends:
        _require_whole(bundle)
    if cases is None:
        reference = reference or own_reference(bundle)
        cases = usual_cases(bundle, reference)
    trial = Trial(bundle.spec if reference is None else reference.spec, cases, save_to)
    verdicts = []
    for backend in dict.fromkeys(backends or backends_for(bundle, placement.device)):
        progress(f"Checking {bundle.name} on {backend}")
        verdicts.append(_check_backend(bundle, backend, placement, trial, named=bool(backends)))
    if all(verdict.status == "skipped" for verdict in verdicts):
        reasons = " ".join(dict.fromkeys(verdict.reason or "" for verdict in verdicts))
        raise BackendUnavailable(f"No backend can run {bundle.path} on {placement.device}. {reasons}")
    missing = _missing_files(bundle)
    return CheckReport(
        name=bundle.name,
        reference=f"the steps recorded in {cases[0].name}" if reference is None else reference.description,
        device=placement.device,
        verdicts=tuple(verdicts),
        notes=(f"Missing from the bundle, and not checked: {', '.join(missing)}.",) if missing else (),
    )


def own_reference(bundle: Bundle) -> Reference | None:
    """The bundle's eager rebuild. None if it has none, or if torch is not installed."""
    if not (bundle.has(FORMAT_FILES["eager"]) and bundle.has(WEIGHTS) and has_torch()):
        return None
    from policyport.runtime.eager import rebuild

    return Reference.of_policy(rebuild(bundle))


def usual_cases(bundle: Bundle, reference: Reference | None, seed: int = 0) -> list[Case]:
    """Fresh inputs if there is a reference to answer them, and the recorded steps, which tie both to the source."""
    cases = [] if reference is None else drawn_cases(reference, seed)
    if reference is None or (bundle.has(VECTORS) and reference.spec == bundle.spec):
        cases.append(Case(VECTORS, load_vectors(bundle.read(VECTORS), bundle.spec, str(bundle.path / VECTORS))))
    return cases


def has_torch() -> bool:
    try:
        import_module("torch")
    except ImportError:
        return False
    return True


def _missing_files(bundle: Bundle) -> list[str]:
    listed = {*bundle.manifest.files, *(FORMAT_FILES[format] for format in bundle.formats)}
    return sorted(name for name in listed if not bundle.has(name))


def _require_whole(bundle: Bundle) -> None:
    """A machine without torch has no use for torch's files, so only there may they be left behind."""
    missing = [name for name in _missing_files(bundle) if name not in _TORCH_FILES or has_torch()]
    if missing:
        raise InputError(
            f"{bundle.path} is missing {', '.join(missing)}, which its manifest lists. "
            "Copy the whole bundle, or name the backends to check with --backend."
        )


def _check_backend(bundle: Bundle, backend: str, placement: Placement, trial: Trial, named: bool) -> Verdict:
    if not named and BACKENDS[backend].needs_torch and not has_torch():
        return Verdict(backend=backend, status="skipped", reason="not run: torch is not installed.")
    if not named and backend == "pt2":
        reason = "not run: loading a PT2 archive can run code. If you trust it, pass --backend pt2."
        return Verdict(backend=backend, status="skipped", reason=reason)
    try:
        runner = load_runner(bundle, backend, placement)
    except BackendUnavailable as error:
        if named:
            raise
        return Verdict(backend=backend, status="skipped", reason=f"not run: {error}")
    except InputError as error:
        if backend not in BACKENDS or _missing_files(bundle):
            raise
        return Verdict(backend=backend, status="failed", reason=str(error))
    return _judge(trial, runner, bundle.name)


def _judge(trial: Trial, runner: Runner, name: str) -> Verdict:
    """The agent trusts the spaces and state layout that a file declares, so they are compared too."""
    differing = [field for field in StepSpec.model_fields if getattr(runner.spec, field) != getattr(trial.spec, field)]
    if differing:
        reason = f"the file declares other {' and '.join(differing)} than the reference has."
        return Verdict(backend=runner.backend, status="failed", reason=reason)
    return trial.judge(runner, name)
