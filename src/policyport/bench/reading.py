"""Opening saved results: our own, or the JSON that pytest-benchmark writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from policyport.bench.histogram import count_times
from policyport.bench.machine import Machine
from policyport.bench.results import FORMAT_VERSION, Count, Method, Positive, Results, Row
from policyport.bench.summary import tails
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.contract.record import first_problem

MAX_RESULTS_BYTES = 512 << 20

_REMEDY = "Name a file that `policyport bench` or pytest's --benchmark-json wrote."


def load_results(path: StrPath) -> Results:
    path = Path(path)
    if path.is_dir():
        path /= "results.json"
    if not path.exists():
        raise InputError(f"{path} does not exist. {_REMEDY}")
    if path.stat().st_size > MAX_RESULTS_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_RESULTS_BYTES >> 20} MiB. {_REMEDY}")
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or not fields.keys() & {"format_version", "benchmarks"}:
            raise ValueError("it has no format_version")
        text = json.dumps(fields)  # pydantic's parser refuses strings that are not Unicode, and reads only UTF-8.
        if "format_version" not in fields:
            return _PytestFile.model_validate_json(text).results()
        version = fields["format_version"]
        if type(version) not in (int, float):
            raise ValueError(f"its format_version is {json.dumps(version)[:40]}, and should be a whole number")
        if not version > FORMAT_VERSION:
            return Results.model_validate_json(text)
    except (ValueError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else str(error)
        raise InputError(f"{path} is damaged or is not a results file ({problem}). {_REMEDY}") from error
    raise InputError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade policyport."
    )


class _Stats(BaseModel):
    """In seconds per call. A round of several iterations is their mean, so it says nothing of the tail."""

    median: float
    mean: float = Field(gt=0)
    rounds: Count
    iterations: Count = 1
    data: list[Positive] = Field(default_factory=list)


class _Benchmark(BaseModel):
    name: str
    fullname: str
    group: str | None = None
    extra_info: dict[str, Any] = Field(default_factory=dict)
    stats: _Stats

    def row(self) -> Row:
        """`extra_info` names the row. Without it, the group or file stands for the policy, the test for the backend."""
        known = ("policy", "backend", "device", "batch", "threads", "provider", "checked")
        policy = self.group or self.fullname.removesuffix(f"::{self.name}")
        fields: dict[str, Any] = {"policy": policy, "backend": self.name, "device": "cpu", "batch": 1, "threads": 1}
        fields |= {name: self.extra_info[name] for name in known if name in self.extra_info}
        batch, stats = Row(**fields, status="skipped").batch, self.stats
        histogram = count_times(np.array(stats.data) * 1e9) if stats.iterations == 1 else {}
        return Row(
            **fields,
            **tails(histogram),
            status="ok",
            p50_us=stats.median * 1e6,
            throughput_per_s=batch / stats.mean,
            calls=stats.rounds * stats.iterations,
            histogram=histogram,
        )


class _Cpu(BaseModel):
    brand_raw: str = "unknown CPU"
    count: int = 1


class _MachineInfo(BaseModel):
    machine: str
    system: str
    python_version: str
    cpu: _Cpu = _Cpu()


class _PytestFile(BaseModel):
    machine_info: _MachineInfo
    benchmarks: list[_Benchmark]
    datetime: str
    version: str
    # Added by this project's own suite, so that its rows join those of `bench` from the same machine.
    policyport_machine: Machine | None = None

    def results(self) -> Results:
        info = self.machine_info
        machine = self.policyport_machine or Machine(
            cpu=info.cpu.brand_raw,
            cores=info.cpu.count,
            architecture=info.machine,
            system=info.system,
            versions={"python": info.python_version},
        )
        return Results(
            machine=machine,
            started=self.datetime,
            method=Method(harness=f"pytest-benchmark {self.version}"),
            rows=tuple(benchmark.row() for benchmark in self.benchmarks),
        )
