"""Writing a report in the format that its file name asks for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from policyport.bench.reading import load_results
from policyport.bench.results import Results, Row
from policyport.bench.writing import require_writable, write_whole
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.report.page import html
from policyport.report.text import action_benchmark, markdown, spreadsheet
from policyport.report.view import PolicyView, Site, gather

_TEXT_FORMATS: dict[str, Callable[[Sequence[Site]], str]] = {
    ".html": html,
    ".htm": html,
    ".md": markdown,
    ".csv": spreadsheet,
    ".json": action_benchmark,
}
_PICTURE_FORMATS = (".png", ".svg")


def require_report_path(path: Path) -> None:
    require_writable(path)
    known = (*_TEXT_FORMATS, *_PICTURE_FORMATS)
    if path.suffix.lower() not in known:
        raise InputError(f"The suffix of {path} chooses the report's format. Use one of: {', '.join(known)}.")
    if _holds_results(path):
        raise InputError(f"{path} holds results, which a report would overwrite. Name another file.")


def write_report(runs: Sequence[Results], path: StrPath, deadline_ms: float | None = None) -> None:
    path, sites = Path(path), gather(runs, deadline_ms)
    require_report_path(path)
    suffix = path.suffix.lower()
    if suffix in _PICTURE_FORMATS:
        from policyport.report.picture import picture  # matplotlib is slow to import.

        write_whole(path, picture(sites, suffix[1:]))
    else:
        write_whole(path, _TEXT_FORMATS[suffix](sites).encode())


def advice_json(runs: Sequence[Results], deadline_ms: float | None = None) -> list[dict[str, Any]]:
    """What to deploy for each machine and policy."""
    sites = gather(runs, deadline_ms)
    return [{"machine": site.title} | _choices(policy) for site in sites for policy in site.policies]


def _choices(policy: PolicyView) -> dict[str, Any]:
    def brief(row: Row | None) -> dict[str, Any] | None:
        return None if row is None else row.model_dump(mode="json", exclude={"histogram", "repeats"})

    advice = policy.advice
    return {
        "policy": policy.name,
        "latency": advice and brief(advice.latency),
        "throughput": advice and brief(advice.throughput),
        "meets_deadline": advice and advice.meets_deadline,
        "gpu_wins_from_batch": advice and advice.gpu_wins_from,
    }


def _holds_results(path: Path) -> bool:
    try:
        load_results(path)
    except InputError:
        return False
    return True
