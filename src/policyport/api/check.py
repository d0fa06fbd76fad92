"""Checking a bundle."""

from collections.abc import Sequence

from policyport.contract.bundle import Bundle, StrPath
from policyport.contract.progress import Progress, silent
from policyport.parity.check import check_files
from policyport.parity.verdict import CheckReport
from policyport.runtime.runner import Placement


def check_bundle(
    path: StrPath, *, backends: Sequence[str] | None = None, device: str = "cpu", progress: Progress = silent
) -> CheckReport:
    """Reload each saved file of a bundle and compare it with the reference."""
    return check_files(Bundle(path), backends=backends, placement=Placement(str(device)), progress=progress)
