"""The tuned GPU backend: a whole step, transfers included, replayed as one CUDA graph.

A control step is a dozen tiny kernels, so launching them costs far more than running them. A replay is one
launch. The host's ports lie in one pinned block, and memory never leaves the device.
"""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from policyport.contract.bundle import Artifact
from policyport.contract.errors import BackendUnavailable
from policyport.contract.ports import Array, Arrays, Port, StepSpec
from policyport.runtime import eager
from policyport.runtime.binding import Binding
from policyport.runtime.runner import Placement, Runner
from policyport.runtime.torch_runner import TorchRunner, time_on_device, to_array

# Libraries pick kernels and allocate on their first calls, and TorchScript recompiles; none of that may be captured.
_WARM_UP_STEPS = 4
# Not finite when the next state is not. It travels with the outputs, where the agent looks for NaN.
_ALARM = Port(name="state alarm", dtype="float32", shape=())


def _pinned_zeros(size: int) -> Array:
    return torch.zeros(size, dtype=torch.uint8, pin_memory=True).numpy()


def _host_ports(spec: StepSpec) -> StepSpec:
    inputs = tuple(port for port in spec.inputs if port.name != "state")
    outputs = tuple(_ALARM if port.name == "next_state" else port for port in spec.outputs)
    return spec.model_copy(update={"inputs": inputs, "outputs": outputs})


class GraphBinding(Binding):
    """With memory there are two graphs, one from each of two state buffers into the other.

    Keeping a step's state is then only a change of graph, and a failed step leaves the old state untouched.
    """

    def __init__(self, source: TorchRunner, batch: int) -> None:
        self._source, device, state = source, source.device, source.spec.input("state")
        with torch.cuda.device(device):
            super().__init__(_host_ports(source.spec), batch, _pinned_zeros)
        self._host = {name: torch.from_numpy(array) for name, array in (self.inputs | self.outputs).items()}
        self.outputs.pop(_ALARM.name, None)
        self._fed = {name: torch.zeros_like(self._host[name], device=device) for name in self.inputs}
        self._states = [] if state is None else [torch.zeros(batch, state.size, device=device) for _ in range(2)]
        self._side = 0
        self._stream = torch.cuda.Stream(device)
        self._graphs = [self._capture(self._with_transfers(side)) for side in range(len(self._states) or 1)]
        self.run = self._replayer()
        if state is not None:
            self.write_state(state.zeros(batch))

    def keep_state(self) -> None:
        self._side ^= 1

    def read_state(self) -> Array:
        return to_array(self._states[self._side])

    def write_state(self, state: Array) -> None:
        self._states[self._side].copy_(torch.from_numpy(np.array(state, np.float32)))

    def clear_state(self, rows: Array) -> None:
        state = self._states[self._side]
        state.masked_fill_(torch.from_numpy(rows).to(state.device)[:, None], 0)
        # The next replay may be on another stream.
        torch.cuda.current_stream(state.device).synchronize()

    def device_seconds(self, calls: int) -> list[float]:
        """The step alone, on the inputs that the last run left on the device."""
        graph = self._capture(lambda: self._compute(self._side))
        return time_on_device(graph.replay, self._source.device, calls)

    def _compute(self, side: int) -> dict[str, Tensor]:
        spec = self._source.spec
        tensors = self._fed | ({"state": self._states[side]} if self._states else {})
        results = self._source.step([tensors[name] for name in spec.input_names])
        return dict(zip(spec.output_names, results, strict=True))

    def _with_transfers(self, side: int) -> Callable[[], None]:
        def step() -> None:
            for name, tensor in self._fed.items():
                tensor.copy_(self._host[name], non_blocking=True)
            for name, result in self._compute(side).items():
                if name == "next_state":
                    self._states[1 - side].copy_(result)
                    # The largest magnitude is finite only if every value is.
                    self._host[_ALARM.name].copy_(result.abs().amax(1), non_blocking=True)
                else:
                    self._host[name].copy_(result, non_blocking=True)

        return step

    def _capture(self, step: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph, device = torch.cuda.CUDAGraph(), self._source.device
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(self._stream), self._source.configured():
            for _ in range(_WARM_UP_STEPS):
                step()
            self._stream.synchronize()
            # Not torch.cuda.graph(): it empties the whole process's allocator cache on every capture.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                try:
                    step()
                finally:
                    graph.capture_end()
            except RuntimeError as error:
                raise BackendUnavailable(
                    f"This policy cannot be captured as a CUDA graph ({str(error).strip().splitlines()[0]}). "
                    "Use the torchscript backend on the GPU."
                ) from error
        return graph

    def _replayer(self) -> Callable[[], None]:
        # A weak reference, so that dropping the binding frees its device memory at once.
        binding, replays = weakref.proxy(self), [graph.replay for graph in self._graphs]
        # A replay runs on the caller's current stream, which is found anew on each call.
        index, current_stream = self._source.device.index, torch.accelerator.current_stream

        def run() -> None:
            replays[binding._side]()
            current_stream(index).synchronize()

        return run


class GraphRunner(Runner):
    """Replays `source`, an eager or TorchScript runner on the same device."""

    def __init__(self, source: TorchRunner) -> None:
        provider = f"CUDA graph of {source.backend}, {source.provider}"
        super().__init__("cudagraph", source.spec, source.placement, provider)
        self._source = source
        # Capturing now finds out at load time whether this policy can be captured at all.
        self._latest = self.bind(1)

    def run(self, inputs: Arrays) -> Arrays:
        binding = self._loaded(inputs)
        binding.run()
        outputs = {name: array.copy() for name, array in binding.outputs.items()}
        if "state" in inputs:
            binding.keep_state()
            outputs["next_state"] = binding.read_state()
        return {name: outputs[name] for name in self.spec.output_names}

    def scores(self, inputs: Arrays) -> Array:
        return self._source.scores(inputs)

    def bind(self, batch: int) -> GraphBinding:
        return GraphBinding(self._source, batch)

    def device_seconds(self, inputs: Arrays, calls: int) -> list[float]:
        binding = self._loaded(inputs)
        binding.run()
        return binding.device_seconds(calls)

    def _loaded(self, inputs: Arrays) -> GraphBinding:
        batch = len(inputs[self.spec.inputs[0].name])
        if self._latest.batch != batch:
            self._latest = self.bind(batch)
        for name, array in self._latest.inputs.items():
            array[...] = inputs[name]
        if "state" in inputs:
            self._latest.write_state(inputs["state"])
        return self._latest


def load(artifact: Artifact, placement: Placement) -> Runner:
    if "eager" in artifact.formats:
        return GraphRunner(eager.load(artifact, placement))
    from policyport.runtime import torchscript  # Only a bundle without an eager rebuild needs torch.jit.

    return GraphRunner(torchscript.load(artifact, placement))
