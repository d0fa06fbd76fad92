"""Results from any number of files, arranged as every report shows them: by machine, then by policy."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from policyport.bench.machine import Machine
from policyport.bench.results import Parity, Results, Row
from policyport.contract.errors import InputError
from policyport.report.advice import Advice, advise, grouped
from policyport.report.figures import counted, listed


@dataclass(frozen=True)
class PolicyView:
    name: str
    rows: list[Row]
    parity: list[Parity]
    advice: Advice | None

    @property
    def ran(self) -> list[Row]:
        return [row for row in self.rows if row.status == "ok"]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.status == "failed"]


@dataclass
class Site:
    """The runs of one machine. No two of them hold the same row."""

    runs: list[Results]
    deadline_us: float | None
    # Tells it from another site on the same hardware.
    label: str = ""

    @property
    def machine(self) -> Machine:
        return self.runs[0].machine

    @property
    def title(self) -> str:
        return self.machine.hardware + self.label

    @property
    def rows(self) -> list[Row]:
        return [row for run in self.runs for row in run.rows]

    @cached_property
    def policies(self) -> list[PolicyView]:
        parity: dict[str, dict[tuple[str, str], Parity]] = {}
        for entry in (entry for run in self.runs for entry in run.parity):
            parity.setdefault(entry.policy, {})[entry.backend, entry.device] = entry
        return [
            PolicyView(name, rows, list(parity.get(name, {}).values()), advise(rows, self.deadline_us))
            for name, rows in grouped(self.rows, lambda row: row.policy).items()
        ]

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting these figures."""
        ran, lines = [row for row in self.rows if row.status == "ok"], []
        if failed := [policy.name for policy in self.policies if policy.failed]:
            lines.append(f"Failed, in whole or in part: {listed(failed)}.")
        if not all(run.complete for run in self.runs):
            lines.append("The run was stopped early: rows may be missing, or rest on fewer processes.")
        if unchecked := [policy.name for policy in self.policies if any(not row.checked for row in policy.ran)]:
            lines.append(f"Unchecked, so nothing shows that the actions are right: {listed(unchecked)}.")
        if noisy := [row for row in ran if row.noise]:
            lines.append(f"Noisy: {len(noisy)} of {counted(len(ran), 'row')}. Take them again on a quieter machine.")
        return [*lines, *dict.fromkeys(note for run in self.runs for note in run.notes)]


def gather(runs: Sequence[Results], deadline_ms: float | None = None) -> list[Site]:
    """Runs on equal hardware join, unless they repeat a row: then each is shown on its own, and none is dropped."""
    if deadline_ms is not None and not 0 < deadline_ms < math.inf:
        raise InputError(f"The deadline is {deadline_ms} ms. Use a time above zero.")
    sites: list[Site] = []
    for index, run in enumerate(runs):
        if run in runs[:index]:
            continue
        cases = {row.case for row in run.rows}
        same = (site for site in sites if site.machine.hardware == run.machine.hardware)
        if site := next((site for site in same if cases.isdisjoint(row.case for row in site.rows)), None):
            site.runs.append(run)
        else:
            sites.append(Site([run], deadline_ms and deadline_ms * 1000))
    uses, seen = Counter(site.machine.hardware for site in sites), Counter[str]()
    for site in sites:
        seen[site.machine.hardware] += 1
        if uses[site.machine.hardware] > 1:
            site.label = f", run {seen[site.machine.hardware]}"
    return sites
