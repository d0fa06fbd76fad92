"""results.json: what was timed, how and where. Reports and the gate are drawn from it alone."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, model_validator

from policyport.bench.machine import Machine
from policyport.contract.record import Record

FORMAT_VERSION = 1

# The backend of a row that stands for a whole policy, which could not be exported or checked.
EVERY_BACKEND = "all"

Positive = Annotated[float, Field(gt=1e-9, lt=1e18)]
Amount = Annotated[float, Field(ge=0, lt=1e18)]
Count = Annotated[int, Field(ge=1, lt=10**18)]
Status = Literal["ok", "skipped", "failed"]


class Case(NamedTuple):
    """What tells one row from another."""

    policy: str
    backend: str
    device: str
    batch: int
    threads: int
    rate_hz: float | None = None

    @property
    def setting(self) -> str:
        rate = f", {self.rate_hz:g} Hz" if self.rate_hz else ""
        return f"on {self.device}, batch {self.batch}, {self.threads} thread{'s' * (self.threads != 1)}{rate}"

    def __str__(self) -> str:
        return f"{self.policy}: {self.backend} {self.setting}"


class Repeat(Record):
    """One process's view of a row. Intervals and the gate are taken across these."""

    p50_us: Positive
    # The median call of the process's fastest block, as a multiple of the row's p50,
    quiet_ratio: Positive
    # and the best time of the yardstick, a fixed workload that shows the machine's pace.
    yardstick_ns: Positive
    # A call's time went as this power of the yardstick's, if the pace changed enough to tell.
    sensitivity: Annotated[float, Field(ge=0, le=100)] | None = None


class Row(Record):
    """Times are host to host: `agent.act`, NumPy in to NumPy out. Only `on_device_p50_us` is not."""

    # The format fixes the least that a row has, so other tools may add to it.
    model_config = ConfigDict(extra="ignore")

    policy: str
    backend: str
    device: Annotated[str, Field(pattern=r"^[a-z][a-z0-9:]*$")]
    batch: Count
    threads: Count
    rate_hz: Positive | None = None
    status: Status
    reason: str | None = None
    # False for a file that had nothing to be compared with.
    checked: bool = False
    provider: str | None = None

    p50_us: Positive | None = None
    # 95%, across processes.
    p50_interval_us: tuple[Amount, Amount] | None = None
    p90_us: Positive | None = None
    p99_us: Positive | None = None
    p999_us: Positive | None = None
    # Observations per second spent in calls, slow calls included.
    throughput_per_s: Positive | None = None
    on_device_p50_us: Positive | None = None
    calls: Count | None = None
    # What reading the clock adds to each time. It is not subtracted.
    timer_us: Amount | None = None
    missed_deadlines: Annotated[int, Field(ge=0)] | None = None
    cpu_over_wall: Amount | None = None

    load_ms: Amount | None = None
    first_calls_us: tuple[Amount, ...] = ()
    peak_memory_mb: Amount | None = None
    file_bytes: Count | None = None

    # Why these figures should be taken again on a quieter machine.
    noise: str | None = None
    repeats: tuple[Repeat, ...] = ()
    histogram: dict[Annotated[int, Field(ge=0, lt=4096)], Count] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_figures(cls, given: Any) -> Any:
        """A row that did not run has no figures, whatever stands in for them."""
        if not isinstance(given, dict) or given.get("status") not in ("skipped", "failed"):
            return given
        return {name: value for name, value in given.items() if name in (*Case._fields, "status", "reason", "checked")}

    @model_validator(mode="after")
    def _require_figures(self) -> Self:
        if self.status == "ok" and (self.p50_us is None or self.throughput_per_s is None):
            raise ValueError("a row that ran needs p50_us and throughput_per_s")
        return self

    @property
    def case(self) -> Case:
        return Case(self.policy, self.backend, self.device, self.batch, self.threads, self.rate_hz)


class Parity(Record):
    """How one backend fared in the check that came before its timing."""

    policy: str
    backend: str
    device: str
    passed: bool
    largest_error: Amount | None = None
    # The largest error, as a share of what the tolerance allows.
    tolerance_used: Amount | None = None


class Method(Record):
    harness: str = "policyport"
    processes: Count = 1
    seconds: Positive | None = None
    reused_workers: bool = False
    tf32: bool = False


class Results(Record):
    model_config = ConfigDict(extra="ignore")

    format_version: Count = FORMAT_VERSION
    machine: Machine
    started: str | None = None
    # False if the run was interrupted: rows are missing, or rest on fewer processes.
    complete: bool = True
    # The system's load average as the run began.
    load_average: Amount | None = None
    method: Method = Method()
    notes: tuple[str, ...] = ()
    parity: tuple[Parity, ...] = ()
    rows: tuple[Row, ...]

    @model_validator(mode="after")
    def _require_distinct_rows(self) -> Self:
        seen = set()
        for row in self.rows:
            if row.case in seen:
                raise ValueError(f"two rows are both {row.case}")
            seen.add(row.case)
        return self

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.status == "failed"]
