"""The hardware and software that a run was taken on. It names no host, user or path."""

import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from policyport.contract.record import Record

_PACKAGES = ("policyport", "numpy", "torch", "onnxruntime", "onnxruntime-gpu", "tensorrt", "llvmlite")


class Machine(Record):
    """Results from another tool may describe their machine in other fields, or in one string."""

    model_config = ConfigDict(extra="allow")

    cpu: str = ""
    # The logical cores that the run was allowed to use.
    cores: int | None = None
    architecture: str = ""
    system: str = ""
    gpus: tuple[str, ...] = ()
    memory_gb: float | None = None
    versions: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_any_description(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"cpu": given} if isinstance(given, str) else given
        fields = {name: value for name, value in given.items() if value is not None}
        return fields | {"cpu": json.dumps(fields["cpu"])} if isinstance(fields.get("cpu"), dict) else fields

    @property
    def processor(self) -> str:
        cores = self.cores and f"{self.cores} core{'s' * (self.cores != 1)}"
        return ", ".join(filter(None, (self.cpu, cores or "")))

    @property
    def platform(self) -> str:
        return f"{self.system} {self.architecture}".strip()

    @property
    def hardware(self) -> str:
        """Equal for two runs whose figures can be compared. Software may differ: that is what a gate tests."""
        others = [f"{name} {json.dumps(x, sort_keys=True)}" for name, x in sorted((self.model_extra or {}).items())]
        parts = (self.processor, *sorted(set(self.gpus)), self.platform, *others)
        return ", ".join(filter(None, parts)) or "an unnamed machine"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def load_average() -> float | None:
    return None if sys.platform == "win32" else round(os.getloadavg()[0], 2)


def this_machine() -> Machine:
    gpus = [line.rpartition(", ") for line in _ask("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv")[1:]]
    versions = {"python": platform.python_version(), "kernel": platform.release()}
    versions |= {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    if gpus:
        versions["nvidia-driver"] = gpus[0][2]
    memory = None if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine(
        cpu=_cpu_name(),
        cores=usable_cores(),
        architecture=platform.machine(),
        system=platform.system(),
        gpus=tuple(name for name, _, _ in gpus),
        memory_gb=memory and round(memory / 1e9, 1),
        versions=versions,
    )


def peak_memory_mb() -> float | None:
    """The most that this process has had resident since it began, or on Linux since `reset_peak_memory`."""
    if sys.platform == "linux":
        # getrusage would also count what the parent held when it forked.
        status = _fields(Path("/proc/self/status"))
        if "VmHWM" in status:
            return int(status["VmHWM"].split()[0]) * 1024 / 1e6
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def reset_peak_memory() -> None:
    control = Path("/proc/self/clear_refs")
    if os.access(control, os.W_OK):
        with suppress(OSError):  # Some sandboxes list the file and refuse the write.
            control.write_text("5")


def _cpu_name() -> str:
    if sys.platform != "linux":
        return "".join(_ask("sysctl", "-n", "machdep.cpu.brand_string")) or platform.processor()
    info = _fields(Path("/proc/cpuinfo"))
    name = info.get("model name") or f"{platform.machine()} part {info.get('CPU part', 'unknown')}"
    # Cloud machines give several generations one name, such as "AMD EPYC".
    return f"{name} (family {info['cpu family']}, model {info['model']})" if "cpu family" in info else name


def _fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _ask(*command: str) -> list[str]:
    """The lines that a system tool prints, or none if it is absent or fails."""
    if not shutil.which(command[0]):
        return []
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.stdout.splitlines() if answer.returncode == 0 else []
