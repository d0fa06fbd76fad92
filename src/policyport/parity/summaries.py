"""The checks of one run together, and that run as JUnit XML and as Markdown."""

import re
from xml.etree import ElementTree

from pydantic import computed_field

from policyport.contract.record import Record
from policyport.parity.verdict import REPORT_VERSION, CheckReport

# XML cannot hold these, even escaped.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$]")
_JUNIT_TAGS = {"failed": "failure", "inconclusive": "failure", "skipped": "skipped"}


class Unchecked(Record):
    """A path that could not be checked at all."""

    path: str
    error: str


class CheckRun(Record):
    format_version: int = REPORT_VERSION
    reports: tuple[CheckReport, ...]
    unchecked: tuple[Unchecked, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.unchecked and all(report.passed for report in self.reports)

    def headline(self) -> str:
        passed = sum(report.passed for report in self.reports)
        return f"{passed} of {len(self.reports) + len(self.unchecked)} passed"


def as_junit(run: CheckRun) -> bytes:
    """A suite for each path, and a test for each backend. An inconclusive one counts as a failure."""
    root = ElementTree.Element("testsuites", name="policyport check")
    for report in run.reports:
        suite = _add(root, "testsuite", name=report.path or report.name)
        for verdict in report.verdicts:
            test = _add(suite, "testcase", classname=report.path or report.name, name=verdict.backend)
            details = "\n".join(verdict.details())
            if verdict.passed:
                _add(test, "system-out", details)
            else:
                _add(test, _JUNIT_TAGS[verdict.status], details, message=verdict.reason or "", type=verdict.status)
        _add(suite, "system-out", "\n".join(report.remarks()))
    for unchecked in run.unchecked:
        test = _add(_add(root, "testsuite", name=unchecked.path), "testcase", classname=unchecked.path, name="open")
        _add(test, "error", unchecked.error, message=unchecked.error)
    for element in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            if not (count == "skipped" and element is root):  # The schema has that count for suites only.
                element.set(count, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    cleaned = {name: _NOT_XML.sub("\ufffd", value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, cleaned)
    element.text = _NOT_XML.sub("\ufffd", text) or None
    return element


def as_markdown(run: CheckRun) -> str:
    rows: list[tuple[str, str, str, list[str]]] = [
        (report.path or report.name, verdict.backend, verdict.status, verdict.details())
        for report in run.reports
        for verdict in report.verdicts
    ]
    rows += [(unchecked.path, "", "not checked", [unchecked.error]) for unchecked in run.unchecked]
    lines = [f"## Parity check: {run.headline()}", "", "| Policy | Backend | Verdict | Details |", "|---|---|---|---|"]
    for path, backend, status, details in rows:
        status = status if status in ("passed", "skipped") else f"**{status}**"
        lines.append(f"| {_text(path)} | {backend} | {status} | {'<br>'.join(map(_text, details))} |")
    remarks = [f"- {_text(f'In {x.path or x.name}: {remark}')}" for x in run.reports for remark in x.remarks()]
    return "\n".join([*lines, "", *remarks]).rstrip() + "\n"


def _text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(_NOT_XML.sub("\ufffd", text).split()))
