"""What runs in a worker before anything is timed: naming a source, exporting it and checking its backends.

All of it may import torch, leak or crash, so none of it runs in the process that keeps the results.
"""

import math
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from policyport.bench.results import Parity
from policyport.bench.worker import tell_parent
from policyport.contract.bundle import Bundle, open_artifact
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, MANIFEST
from policyport.contract.ports import SPEC_KEY
from policyport.parity.cases import Case
from policyport.parity.check import check_files, own_reference, usual_cases
from policyport.parity.reference import Reference
from policyport.parity.verdict import Verdict
from policyport.runtime.runner import Placement

if TYPE_CHECKING:
    from policyport.importers.foreign.policy import ForeignPolicy
    from policyport.models.step.policy import Policy

# "file" is one of our model files on its own, and "foreign" a model file made elsewhere.
Kind = Literal["bundle", "file", "foreign", "checkpoint", "family"]


class Found(NamedTuple):
    name: str
    kind: Kind


class Checked(NamedTuple):
    parity: Parity
    reason: str | None


def identify(source: str) -> Found:
    path = Path(source).expanduser()
    if (path / MANIFEST).is_file() or (path.name == MANIFEST and path.is_file()):
        return Found(open_artifact(path).name, "bundle")
    if path.is_file() and path.suffix.lower() in (".onnx", ".pt", ".pt2") and SPEC_KEY.encode() in path.read_bytes():
        in_bundle = path.name in FORMAT_FILES.values() and (path.parent / MANIFEST).is_file()
        return Found(open_artifact(path.parent if in_bundle else path).name, "file")
    from policyport.api.sources import is_family
    from policyport.importers.foreign.policy import ForeignPolicy

    if is_family(source):
        return Found(source, "family")
    policy = _policy(source, "checkpoint")
    return Found(policy.source.name, "foreign" if isinstance(policy, ForeignPolicy) else "checkpoint")


def export(source: str, found: Found, folder: Path) -> list[Checked]:
    """Exporting checks each file that it writes, on the CPU."""
    from policyport.api.export import export_policy

    policy = _policy(source, found.kind)

    def progress(message: str) -> None:
        tell_parent(message if policy.source.name in message else f"{message} for {found.name}")

    report = export_policy(policy, folder, progress=progress).report
    return [_checked(found.name, verdict.backend, "cpu", verdict) for verdict in report.verdicts]


def check(name: str, folder: Path, backend: str, device: str) -> Checked:
    """Raises BackendUnavailable for a backend that cannot run here."""
    bundle, reference, cases = _trial(folder)
    report = check_files(bundle, reference=reference, cases=cases, backends=[backend], placement=Placement(device))
    return _checked(name, backend, device, report.verdicts[0])


def _policy(source: str, kind: Kind) -> "Policy | ForeignPolicy":
    if kind == "family":
        from policyport.models.build import example_policy

        return example_policy(source)
    from policyport.api.sources import resolve_policy

    try:
        return resolve_policy(source)
    except InputError as error:
        if " --" not in str(error):
            raise
        raise InputError(f"{error} Give such options to `policyport export`, then time its bundle.") from error
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}. Check the path and its permissions.") from error


@lru_cache(maxsize=1)
def _trial(folder: Path) -> tuple[Bundle, Reference | None, list[Case]]:
    bundle = Bundle(folder)
    reference = own_reference(bundle)
    return bundle, reference, usual_cases(bundle, reference)


def _checked(name: str, backend: str, device: str, verdict: Verdict) -> Checked:
    def stored(value: float | None) -> float | None:
        return float(f"{min(value, 1e17):.3g}") if value is not None and math.isfinite(value) else None

    parity = Parity(
        policy=name,
        backend=backend,
        device=device,
        passed=verdict.passed,
        largest_error=stored(verdict.largest_error),
        tolerance_used=stored(verdict.share_of_bound),
    )
    return Checked(parity, verdict.reason)
