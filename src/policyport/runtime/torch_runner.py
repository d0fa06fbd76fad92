"""What the backends that run on torch share: moving arrays, thread counts and float32 precision."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policyport.contract.errors import BackendUnavailable
from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.runtime.binding import Binding
from policyport.runtime.runner import Placement, Runner

_GPU_PRECISION_SWITCHES: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn,
)


def torch_device(placement: Placement) -> torch.device:
    if not placement.on_gpu:
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if placement.gpu_index >= found:
        raise BackendUnavailable(
            f"{placement.device} is not available: torch {torch.__version__} sees {found} CUDA devices. "
            "Use device 'cpu', or install a CUDA build of torch on a machine with an NVIDIA GPU."
        )
    return torch.device("cuda", placement.gpu_index)


def time_on_device(step: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    """Seconds between CUDA events around each call."""
    seconds = []
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(calls):
            start.record()
            step()
            end.record()
            end.synchronize()
            seconds.append(start.elapsed_time(end) / 1000)
    return seconds


class TorchRunner(Runner):
    def __init__(self, backend: str, spec: StepSpec, placement: Placement) -> None:
        self.device = torch_device(placement)
        provider = torch.cuda.get_device_name(self.device) if placement.on_gpu else "cpu"
        super().__init__(backend, spec, placement, f"torch {provider}")
        self._output_names = spec.output_names

    @abstractmethod
    def step(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Input ports -> output ports, in order, on the device."""

    @abstractmethod
    def step_scores(self, inputs: list[Tensor]) -> Tensor: ...

    def run(self, inputs: Arrays) -> Arrays:
        with self.configured():
            outputs = self.step(self.tensors(inputs))
        return {name: to_array(value) for name, value in zip(self._output_names, outputs, strict=True)}

    def scores(self, inputs: Arrays) -> Array:
        with self.configured():
            return to_array(self.step_scores(self.tensors(inputs)))

    def bind(self, batch: int) -> Binding:
        binding = Binding(self.spec, batch)
        inputs = [torch.from_numpy(array) for array in binding.inputs.values()]
        outputs = [torch.from_numpy(array) for array in binding.outputs.values()]
        on_gpu = self.placement.on_gpu

        def run() -> None:
            with self.configured():
                results = self.step([x.to(self.device) for x in inputs] if on_gpu else inputs)
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)

        binding.run = run
        return binding

    def device_seconds(self, inputs: Arrays, calls: int) -> list[float] | None:
        if not self.placement.on_gpu:
            return None
        tensors = self.tensors(inputs)
        with self.configured():
            return time_on_device(lambda: self.step(tensors), self.device, calls)

    def tensors(self, inputs: Arrays) -> list[Tensor]:
        copies = (np.array(inputs[name], order="C") for name in self.spec.input_names)
        return [torch.from_numpy(array).to(self.device) for array in copies]

    @contextmanager
    def configured(self) -> Iterator[None]:
        """torch's thread count and precision belong to the process, so they are ours only during a step."""
        threads, wanted = torch.get_num_threads(), self.placement.threads
        switches = _GPU_PRECISION_SWITCHES if self.placement.on_gpu else ()
        precisions = [switch.fp32_precision for switch in switches]
        if threads != wanted:
            torch.set_num_threads(wanted)
        for switch in switches:
            switch.fp32_precision = "tf32" if self.placement.tf32 else "ieee"
        try:
            with torch.inference_mode():
                yield
        finally:
            if threads != wanted:
                torch.set_num_threads(threads)
            for switch, precision in zip(switches, precisions, strict=True):
                switch.fp32_precision = precision


def to_array(tensor: Tensor) -> Array:
    """A copy: an output may be a view of an input or a weight."""
    return tensor.numpy(force=True).copy()
