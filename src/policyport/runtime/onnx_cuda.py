"""ONNX Runtime on a GPU, with ports bound to device buffers and memory kept there."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime

from policyport.contract.bundle import Artifact
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.ports import Array, Arrays
from policyport.runtime.binding import Binding
from policyport.runtime.onnx import OnnxRunner, Provider, open_session
from policyport.runtime.runner import Placement, Runner

_MEMORY_PORTS = ("state", "next_state")


class DeviceBinding(Binding):
    """With memory there are two IOBindings, one from each of two state buffers into the other."""

    def __init__(self, runner: OnnxRunner, batch: int, upload: Callable[[Array], Any]) -> None:
        super().__init__(runner.spec, batch)
        self._session, self._side = runner.session, 0
        self._states = [upload(self.inputs["state"].copy()) for _ in range(2)] if "state" in self.inputs else []
        self._values = {
            name: upload(array.copy())
            for name, array in (self.inputs | self.outputs).items()
            if name not in _MEMORY_PORTS
        }
        self._ios = [self._bound(side) for side in range(len(self._states) or 1)]
        self.run = self._run

    def keep_state(self) -> None:
        self._side ^= 1

    def read_state(self) -> Array:
        return self._states[self._side].numpy().copy()

    def write_state(self, state: Array) -> None:
        self._states[self._side].update_inplace(np.ascontiguousarray(state, np.float32))

    def clear_state(self, rows: Array) -> None:
        self.write_state(np.where(rows[:, None], np.float32(0), self.read_state()))

    def compute(self) -> None:
        """The step alone. ONNX Runtime synchronises its stream before it returns."""
        self._session.run_with_iobinding(self._ios[self._side])

    def _bound(self, side: int) -> Any:
        values, bound = dict(self._values), self._session.io_binding()
        if self._states:
            values |= {"state": self._states[side], "next_state": self._states[1 - side]}
        for name in self.inputs:
            bound.bind_ortvalue_input(name, values[name])
        for name in self.outputs:
            bound.bind_ortvalue_output(name, values[name])
        return bound

    def _run(self) -> None:
        for name, array in self.inputs.items():
            if name != "state":
                self._values[name].update_inplace(array)
        self.compute()
        # The next state is read back too: a NaN in it must stop the step, and the agent looks on the host.
        for name, array in self.outputs.items():
            array[...] = (self._states[1 - self._side] if name == "next_state" else self._values[name]).numpy()


class GpuRunner(OnnxRunner):
    def __init__(self, model: bytes, placement: Placement, providers: list[Provider], backend: str) -> None:
        wanted = providers[0][0]
        _require_listed(wanted)
        with redirect_stdout(io.StringIO()):  # It prints each library that it misses, among our results.
            onnxruntime.preload_dlls()
        try:
            super().__init__(model, placement, providers=providers, backend=backend)
        except InputError as error:
            open_session(model)  # If the file itself is at fault, this says so.
            raise _not_started(wanted, str(error.__cause__).strip()) from error
        # More often, a provider whose libraries or device are missing is dropped without an exception.
        if self.provider != wanted:
            raise _not_started(wanted, f"it would run on {self.provider}")
        self._upload = partial(
            onnxruntime.OrtValue.ortvalue_from_numpy, device_type="cuda", device_id=placement.gpu_index
        )

    def bind(self, batch: int) -> DeviceBinding:
        return DeviceBinding(self, batch, self._upload)

    def device_seconds(self, inputs: Arrays, calls: int) -> list[float]:
        binding = self.bind(len(next(iter(inputs.values()))))
        for name, array in binding.inputs.items():
            array[...] = inputs[name]
        binding.run()
        seconds = []
        for _ in range(calls):
            start = time.perf_counter()
            binding.compute()
            seconds.append(time.perf_counter() - start)
        return seconds


def _not_started(provider: str, cause: str) -> BackendUnavailable:
    return BackendUnavailable(
        f"ONNX Runtime could not start {provider} ({cause}). It needs an NVIDIA GPU and the libraries of "
        "policyport's `gpu` extra (TensorRT's too, for that backend). Install them, or use the cudagraph backend."
    )


def _require_listed(provider: str) -> None:
    if provider in onnxruntime.get_available_providers():
        return
    if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        raise BackendUnavailable(
            "Both onnxruntime and onnxruntime-gpu are installed, and the CPU build has overwritten the other. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu[cuda,cudnn]`."
        )
    raise BackendUnavailable(
        f"This build of ONNX Runtime has no {provider}. Replace it with onnxruntime-gpu, or use the cudagraph backend."
    )


def cuda_provider(placement: Placement) -> Provider:
    # ONNX Runtime turns TF32 on unless told otherwise.
    return "CUDAExecutionProvider", {"device_id": placement.gpu_index, "use_tf32": int(placement.tf32)}


def load(artifact: Artifact, placement: Placement) -> Runner:
    return GpuRunner(artifact.read(FORMAT_FILES["onnx"]), placement, [cuda_provider(placement)], "onnx")
