"""Checking a bundle's saved files, or one loaded runner, against a reference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from policyport.contract.bundle import Artifact, Bundle
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.manifest import FORMAT_FILES, VECTORS, WEIGHTS
from policyport.contract.ports import StepSpec
from policyport.contract.progress import Progress, silent
from policyport.contract.vectors import Vectors, load_vectors
from policyport.parity.cases import Case, drawn_cases
from policyport.parity.reference import Reference, last_line
from policyport.parity.trial import Trial
from policyport.parity.verdict import CheckReport as CheckReport
from policyport.parity.verdict import Verdict
from policyport.runtime.backends import BACKENDS, backends_for, load_runner
from policyport.runtime.runner import Placement, Runner

_CPU = Placement()
_TORCH_FILES = {FORMAT_FILES["eager"], WEIGHTS, FORMAT_FILES["torchscript"], FORMAT_FILES["pt2"]}


class Subject(ABC):
    """The files that one check judges."""

    name: str
    device = "cpu"
    notes: list[str]

    @abstractmethod
    def actor(self) -> Runner | None:
        """The runner that plays episodes. None if no file loads, which the verdicts then explain."""

    @abstractmethod
    def verdicts(self, trial: Trial, progress: Progress) -> list[Verdict]: ...

    def report(self, trial: Trial, progress: Progress = silent) -> CheckReport:
        verdicts, reference = self.verdicts(trial, progress), trial.reference
        return CheckReport(
            name=self.name,
            reference=f"the steps recorded in {trial.cases[0].name}" if reference is None else reference.description,
            device=self.device,
            verdicts=tuple(verdicts),
            notes=tuple(self.notes),
        )


class OwnFiles(Subject):
    """A backend that is named must run. With none named, all run that can, except pt2."""

    def __init__(self, artifact: Artifact, backends: Sequence[str] | None, placement: Placement) -> None:
        self.name, self.device = artifact.name, placement.device
        self._artifact, self._placement, self._named = artifact, placement, bool(backends)
        self._backends = list(dict.fromkeys(backends or backends_for(artifact, placement.device)))
        for backend in self._backends:
            if backend not in (*BACKENDS, "auto"):
                raise InputError(f"Unknown backend {backend!r}. Use one of: auto, {', '.join(BACKENDS)}.")
        self._missing = _missing_files(artifact) if isinstance(artifact, Bundle) else []
        # A machine without torch has no use for torch's files, so only there may they be left behind.
        if not backends and (needed := [name for name in self._missing if name not in _TORCH_FILES or has_torch()]):
            raise InputError(
                f"{artifact.path} is missing {', '.join(needed)}, which its manifest lists. "
                "Copy the whole bundle, or name the backends to check with --backend."
            )
        self.notes = [f"Missing from the bundle, and not checked: {', '.join(self._missing)}."] * bool(self._missing)

    def actor(self) -> Runner | None:
        """The first backend named, or else the ONNX file."""
        order = sorted(self._backends, key=lambda backend: not self._named and backend != "onnx")
        return next((loaded for loaded in map(self._load, order) if isinstance(loaded, Runner)), None)

    def verdicts(self, trial: Trial, progress: Progress) -> list[Verdict]:
        verdicts = []
        for backend in self._backends:
            progress(f"Checking {self.name} on {backend}")
            loaded = self._load(backend)
            verdicts.append(_judge(trial, loaded, self.name) if isinstance(loaded, Runner) else loaded)
        if all(verdict.status == "skipped" for verdict in verdicts):
            reasons = " ".join(dict.fromkeys(verdict.reason or "" for verdict in verdicts))
            raise BackendUnavailable(f"No backend can run {self._artifact.path} on {self.device}. {reasons}")
        if any(x.backend == "eager" and x.failure and x.failure.case == VECTORS for x in verdicts):
            self.notes.append(
                f"{WEIGHTS} and {FORMAT_FILES['eager']} no longer give the answers recorded at export, so the "
                f"reference itself is wrong. To judge the other files, add: --replay {self._artifact.path / VECTORS}"
            )
        return verdicts

    def _load(self, backend: str) -> Runner | Verdict:
        if not self._named and BACKENDS[backend].needs_torch and not has_torch():
            return Verdict(backend=backend, status="skipped", reason="not run: torch is not installed.")
        if not self._named and backend == "pt2":
            reason = "not run: loading a PT2 archive can run code. If you trust it, pass --backend pt2."
            return Verdict(backend=backend, status="skipped", reason=reason)
        try:
            return load_runner(self._artifact, backend, self._placement)
        except BackendUnavailable as error:
            if self._named:
                raise
            return Verdict(backend=backend, status="skipped", reason=f"not run: {error}")
        except Exception as error:  # A faulty file raises whatever its runtime does.
            if self._missing and isinstance(error, InputError) and any(name in str(error) for name in self._missing):
                raise
            return Verdict(backend=backend, status="failed", reason=f"it does not load: {last_line(error)}")


def check_runner(runner: Runner, reference: Reference | Vectors) -> Verdict:
    if isinstance(reference, Vectors):
        return Trial(runner.spec, [Case(VECTORS, reference)]).judge(runner)
    return _judge(Trial(reference.spec, drawn_cases(reference), reference), runner, "policy")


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

    `cases` stand in for the usual ones, and `save_to` is the folder for failing inputs.
    """
    files = OwnFiles(bundle, backends, placement)
    if cases is None:
        reference = reference or own_reference(bundle)
        cases = usual_cases(bundle, reference)
    return files.report(Trial((reference or bundle).spec, cases, reference, save_to), progress)


def own_reference(bundle: Bundle) -> Reference | None:
    """The bundle's eager rebuild. None if it has none that loads, or if torch is not installed."""
    if not (bundle.has(FORMAT_FILES["eager"]) and bundle.has(WEIGHTS) and has_torch()):
        return None
    from policyport.runtime.eager import rebuild

    try:
        policy = rebuild(bundle)
    except Exception:  # Damaged files raise whatever their readers do. The eager backend's verdict gives the reason.
        return None
    return Reference.of_policy(policy)


def usual_cases(bundle: Bundle | None, reference: Reference | None, seed: int = 0) -> list[Case]:
    """Fresh inputs if there is a reference to answer them, and the recorded steps, which tie both to the source."""
    cases = [] if reference is None else drawn_cases(reference, seed)
    if bundle is not None and (reference is None or (bundle.has(VECTORS) and reference.spec == bundle.spec)):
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


def _judge(trial: Trial, runner: Runner, name: str) -> Verdict:
    """The agent trusts the spaces and state layout that a file declares, so they are compared too."""
    differing = [field for field in StepSpec.model_fields if getattr(runner.spec, field) != getattr(trial.spec, field)]
    if differing:
        reason = f"the file declares other {' and '.join(differing)} than the reference has."
        return Verdict(backend=runner.backend, status="failed", reason=reason)
    return trial.judge(runner, name)
