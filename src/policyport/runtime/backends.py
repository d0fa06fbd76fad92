"""The table of backends, and loading a bundle or model file on one of them."""

from importlib import import_module
from typing import NamedTuple

from policyport.contract.bundle import Artifact, StrPath, open_artifact
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.manifest import Format
from policyport.runtime.agent import Agent
from policyport.runtime.runner import Placement, Runner


class Backend(NamedTuple):
    # The formats that it can run, in the order that it prefers them.
    formats: tuple[Format, ...]
    # By kind of device, the module in this package whose `load(artifact, placement)` makes the runner.
    modules: dict[str, str]
    needs_torch: bool


BACKENDS = {
    "eager": Backend(("eager",), {"cpu": "eager", "cuda": "eager"}, needs_torch=True),
    "torchscript": Backend(("torchscript",), {"cpu": "torchscript", "cuda": "torchscript"}, needs_torch=True),
    "pt2": Backend(("pt2",), {"cpu": "pt2", "cuda": "pt2"}, needs_torch=True),
    "onnx": Backend(("onnx",), {"cpu": "onnx", "cuda": "onnx_cuda"}, needs_torch=False),
    "native": Backend(("onnx",), {"cpu": "native"}, needs_torch=False),
    "cudagraph": Backend(("eager", "torchscript"), {"cuda": "cuda_graph"}, needs_torch=True),
    "tensorrt": Backend(("onnx",), {"cuda": "tensorrt"}, needs_torch=False),
}


def backends_for(artifact: Artifact, device: str) -> list[str]:
    """The backends that have a file to run and are made for this kind of device. Loading one may still fail."""
    return [
        name
        for name, backend in BACKENDS.items()
        if device.partition(":")[0] in backend.modules and set(backend.formats) & set(artifact.formats)
    ]


def load_runner(artifact: Artifact, backend: str, placement: Placement) -> Runner:
    """Raises BackendUnavailable rather than run anywhere but on the backend and device asked for."""
    if backend != "auto" and backend not in BACKENDS:
        raise InputError(f"Unknown backend {backend!r}. Use one of: auto, {', '.join(BACKENDS)}.")
    possible = backends_for(artifact, placement.device)
    if backend == "auto":
        return _load_best(artifact, placement, possible)
    if backend not in possible:
        raise BackendUnavailable(
            f"The {backend} backend cannot run {artifact.path} on {placement.device}: it runs "
            f"{' or '.join(BACKENDS[backend].formats)} on {' or '.join(BACKENDS[backend].modules)}. "
            f"Use one of: {', '.join(possible)}."
        )
    return _load_with(BACKENDS[backend].modules[placement.device.partition(":")[0]], artifact, placement)


def _load_best(artifact: Artifact, placement: Placement, possible: list[str]) -> Runner:
    if "native" in possible:
        return _load_with("auto", artifact, placement)
    for backend in ("cudagraph", "onnx", "torchscript"):
        if backend in possible:
            return load_runner(artifact, backend, placement)
    raise InputError(f"A PT2 archive can run code when it is loaded. If you trust {artifact.path}, name backend 'pt2'.")


def _load_with(module: str, artifact: Artifact, placement: Placement) -> Runner:
    try:
        loader = import_module(f"policyport.runtime.{module}")
    except ModuleNotFoundError as error:
        raise BackendUnavailable(
            f"This backend needs {error.name}, which is not installed. Install it, or use another backend."
        ) from error
    return loader.load(artifact, placement)


def load_agent(
    path: StrPath,
    backend: str = "auto",
    device: str = "cpu",
    threads: int = 1,
    *,
    seed: int | None = None,
    tf32: bool = False,
) -> Agent:
    """Load a bundle, or one model file from it. `seed` fixes the noise of a policy exported to sample."""
    placement = Placement(str(device), threads, tf32)
    return Agent(load_runner(open_artifact(path), backend, placement), seed)
