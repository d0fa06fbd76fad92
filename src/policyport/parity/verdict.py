"""What a check found, as data and as plain text."""

from typing import Literal

from pydantic import Field, computed_field

from policyport.contract.record import Record

REPORT_VERSION = 1

Status = Literal["passed", "failed", "inconclusive", "skipped"]


class Failure(Record):
    """The first wrong answer. A discrete action's `error` is how far its score lies below the best one."""

    problem: str
    output: str | None = None
    case: str
    step: int
    row: int
    element: int | None = None
    batch: int
    error: float | None = None
    bound: float | None = None
    # The failing call in the layout of vectors.npz, for `check --replay`.
    reproducer: str | None = None

    def __str__(self) -> str:
        subject = f"{self.output}{'' if self.element is None else f'[{self.element}]'} " if self.output else ""
        size = "" if self.error is None else f" (error {self.error:.3g}, bound {self.bound:.3g})"
        place = f"at step {self.step}, row {self.row} of {self.case}, in a batch of {self.batch}"
        return f"{subject}{self.problem}{size}, {place}"


class OutputError(Record):
    largest_error: float
    share_of_bound: float


class Choices(Record):
    """Discrete choices compared. One that differs is a near-tie, illegal, or wrong."""

    compared: int
    agreement: float
    near_ties: int
    # Outside the space, or forbidden by the mask.
    illegal: int
    masked: bool


class Drift(Record):
    """The gap to the reference when the file carries its own memory. Reported, and never a reason to fail."""

    steps: int
    # None if it is not finite.
    state: float | None
    # The largest gap of a continuous action, or the share of discrete ones that differ.
    action: float | None


class Verdict(Record):
    backend: str
    status: Status
    reason: str | None = None
    provider: str | None = None
    # Rows compared over all batch sizes, and rows left out because the reference itself is unsure there.
    rows: int = 0
    excused_rows: int = 0
    batch_sizes: tuple[int, ...] = ()
    outputs: dict[str, OutputError] = Field(default_factory=dict)
    choices: Choices | None = None
    drift: Drift | None = None
    failure: Failure | None = None
    likely_causes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def largest_error(self) -> float | None:
        return max((output.largest_error for output in self.outputs.values()), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def share_of_bound(self) -> float | None:
        return max((output.share_of_bound for output in self.outputs.values()), default=None)

    def details(self) -> list[str]:
        """One line for a file that passed; for any other, why not and what to do."""
        lines = [self.reason] if self.reason else []
        lines += [f"likely cause: {cause}" for cause in self.likely_causes]
        if self.failure and self.failure.reproducer:
            lines.append(f"to reproduce, add: --replay {self.failure.reproducer}")
        return [*lines, "; ".join(self._figures())] if self.rows else lines

    def _figures(self) -> list[str]:
        figures = [f"{self.rows} rows"]
        if (share := self.share_of_bound) is not None:
            size = f"at most {share:.0%} of a bound" if share <= 1 else f"up to {share:.2g} times a bound"
            figures.append(f"largest error {self.largest_error:.2g}, {size}")
        if choices := self.choices:
            ties = f" ({choices.near_ties} near-ties)" if choices.near_ties else ""
            legal = f", {choices.illegal} illegal" if choices.illegal else ", all legal" if choices.masked else ""
            figures.append(f"{choices.agreement:.2%} of choices agree{ties}{legal}")
        if self.drift:
            gap = "without limit" if self.drift.state is None else f"{self.drift.state:.2g}"
            figures.append(f"memory drifts {gap} in {self.drift.steps} free steps")
        return figures


class Returns(Record):
    """Undiscounted episode returns. The interval is Student's t at 95%, and needs two episodes."""

    returns: tuple[float, ...]
    mean: float
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        interval = f" (95% interval {self.interval[0]:.6g} to {self.interval[1]:.6g})" if self.interval else ""
        return f"{self.mean:.6g}{interval}"


class ClosedLoop(Record):
    """Episodes on the same seeds, with the file acting and with the reference acting."""

    env: str
    backend: str
    exported: Returns
    reference: Returns

    def __str__(self) -> str:
        return (
            f"{self.env}, {len(self.exported.returns)} episodes: {self.backend} returns {self.exported}, "
            f"the reference {self.reference}"
        )


class CheckReport(Record):
    format_version: int = REPORT_VERSION
    name: str
    # As the caller named it.
    path: str | None = None
    reference: str
    device: str = "cpu"
    verdicts: tuple[Verdict, ...]
    closed_loop: ClosedLoop | None = None
    notes: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        found = {verdict.status for verdict in self.verdicts}
        return "failed" if "failed" in found else "passed" if found - {"skipped"} == {"passed"} else "inconclusive"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def verdict(self, backend: str) -> Verdict:
        return {verdict.backend: verdict for verdict in self.verdicts}[backend]

    def remarks(self) -> list[str]:
        return [str(remark) for remark in (self.closed_loop, *self.notes) if remark]

    def summary(self) -> str:
        lines = [f"{self.path or self.name}: {self.status}, on {self.device} against {self.reference}"]
        width = max(len(verdict.backend) for verdict in self.verdicts)
        for verdict in self.verdicts:
            head = f"  {verdict.backend:{width}}  {verdict.status:7}  "
            lines.append(head + f"\n{' ' * len(head)}".join(verdict.details()))
        lines += [f"  {line}" for line in self.remarks()]
        return "\n".join(line.rstrip() for line in lines)
