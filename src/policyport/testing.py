"""The parity check as an assertion, for pytest and unittest."""

from typing import Any

from policyport.api.check import check_bundle
from policyport.contract.bundle import StrPath
from policyport.parity.verdict import CheckReport


def assert_parity(path: StrPath, **options: Any) -> CheckReport:
    """Raise AssertionError with the whole report unless the check passes. It takes the options of `check_bundle`."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    report = check_bundle(path, **options)
    if not report.passed:
        raise AssertionError(report.summary())
    return report
