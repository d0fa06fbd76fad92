"""ONNX Runtime on the CPU, with buffers bound once. It never imports torch."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import onnxruntime

from policyport.contract.bundle import Artifact
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.ports import SPEC_KEY, Array, Arrays, StepSpec
from policyport.runtime.binding import Binding
from policyport.runtime.runner import Placement, Runner, embedded_spec

Provider = tuple[str, dict[str, Any]]

_CPU: list[Provider] = [("CPUExecutionProvider", {})]


def open_session(model: bytes, threads: int = 1, providers: list[Provider] = _CPU) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # Failures reach the caller as exceptions.
    try:
        return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise InputError(f"ONNX Runtime cannot load this model ({error}). Export it again.") from error


class OnnxRunner(Runner):
    def __init__(
        self,
        model: bytes,
        placement: Placement,
        spec: StepSpec | None = None,
        providers: list[Provider] = _CPU,
        backend: str = "onnx",
    ) -> None:
        """`spec` stands in for the one that our own files embed."""
        self.model, self.providers = model, providers
        self.session = open_session(model, placement.threads, providers)
        spec = spec or embedded_spec(self.session.get_modelmeta().custom_metadata_map.get(SPEC_KEY))
        super().__init__(backend, spec, placement, self.session.get_providers()[0])

    def run(self, inputs: Arrays) -> Arrays:
        names = self.spec.output_names
        return dict(zip(names, self.session.run(names, self._feed(inputs)), strict=True))

    def scores(self, inputs: Arrays) -> Array:
        return self._scores_session.run(["scores"], self._feed(inputs))[0]

    def bind(self, batch: int) -> Binding:
        binding, io = Binding(self.spec, batch), self.session.io_binding()
        for bind, arrays in ((io.bind_input, binding.inputs), (io.bind_output, binding.outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.run = partial(self.session.run_with_iobinding, io)
        return binding

    def _feed(self, inputs: Arrays) -> Arrays:
        return {name: np.ascontiguousarray(inputs[name]) for name in self.spec.input_names}

    @cached_property
    def _scores_session(self) -> Any:
        """The same graph with its inner `scores` value as one more output."""
        import onnx  # Slow to import, and only the check needs it.

        model = onnx.load_from_string(self.model)
        model.graph.output.append(onnx.ValueInfoProto(name="scores"))
        return open_session(model.SerializeToString(), self.placement.threads, self.providers)


def load(artifact: Artifact, placement: Placement) -> Runner:
    return OnnxRunner(artifact.read(FORMAT_FILES["onnx"]), placement)
