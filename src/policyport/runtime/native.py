"""The native backend: the ONNX file compiled to machine code. It imports neither torch nor ONNX Runtime."""

import sys
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.bundle import Artifact
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.native import cpython
from policyport.native.cache import make_key
from policyport.native.cpython import Call, Slot
from policyport.native.executable import Executable, PreparedStep, cached_image, compile_and_cache
from policyport.native.signature import step_ports
from policyport.native.target import Target, host_target
from policyport.runtime.binding import Binding
from policyport.runtime.runner import Placement, Runner, embedded_spec
from policyport.runtime.shortcut import AgentHooks, Shortcut

# The generated `act` holds the GIL. A longer step goes through Python, which costs it under a percent.
MAX_DIRECT_MULTIPLY_ADDS = 12_000_000


class NativeBinding(Binding):
    step: PreparedStep


class NativeRunner(Runner):
    def __init__(
        self, model: bytes, placement: Placement, spec: StepSpec | None = None, target: Target | None = None
    ) -> None:
        """`spec` stands in for the one that our own files embed. This machine must be able to run `target`."""
        target = target or host_target()
        self.key = make_key(model, target, spec.model_dump_json() if spec else "")
        image = cached_image(self.key) or compile_and_cache(self.key, model, spec or _spec_in(model), target)
        self.executable = Executable(image, target)
        super().__init__("native", image.summary.spec, placement, f"{target.cpu} {target.unit.name}")
        self._results = step_ports(self.spec)[len(self.spec.inputs) :]

    def run(self, inputs: Arrays) -> Arrays:
        results = self.run_with_scores(inputs)
        return {name: results[name] for name in self.spec.output_names}

    def scores(self, inputs: Arrays) -> Array:
        return self.run_with_scores(inputs)["scores"]

    def bind(self, batch: int) -> Binding:
        binding = NativeBinding(self.spec, batch)
        inner = [port.zeros(batch) for port in self._results[len(self.spec.outputs) :]]
        arrays = [*binding.inputs.values(), *binding.outputs.values(), *inner]
        binding.step = self.executable.prepare(arrays, self.placement.threads)
        binding.run = binding.step.run
        return binding

    def shortcut(self, hooks: AgentHooks) -> Shortcut:
        return _GeneratedAct(self.executable, hooks)

    def run_with_scores(self, inputs: Arrays) -> Arrays:
        given = [np.asarray(inputs[name], order="C") for name in self.spec.input_names]
        results = {port.name: port.zeros(len(given[0])) for port in self._results}
        self.executable.prepare([*given, *results.values()], self.placement.threads).run()
        return results


class _GeneratedAct(Shortcut):
    def __init__(self, executable: Executable, hooks: AgentHooks) -> None:
        space = executable.summary.spec.observation_space
        keys = map(sys.intern, sorted(space.spaces)) if isinstance(space, spaces.Dict) else ()
        filled = {
            Slot.FALLBACK: hooks.act,
            Slot.RAISE_NON_FINITE: hooks.raise_non_finite,
            Slot.DRAW_NOISE: hooks.draw_noise,
            Slot.COPY_ACTION: hooks.hybrid_action,
            Slot.HOLDS_MEMORY: np.frombuffer(memoryview(hooks.holds_memory), np.bool_),
            Slot.KEEP_ALIVE: executable,
        }
        self._slots: list[Any] = [*(filled.get(slot) for slot in Slot if slot < Slot.KEYS), *keys]
        self.act = cpython.builtin(executable.act_address, self._slots, hooks.act.__doc__ or "")

    def follow(self, binding: Binding, batched: bool, action: Array) -> None:
        assert isinstance(binding, NativeBinding)
        call = binding.step.call.copy()
        call[Call.BATCHED] = batched
        direct = binding.step.multiply_adds < MAX_DIRECT_MULTIPLY_ADDS
        # One assignment, so that the machine code never sees half of it.
        self._slots[Slot.CALL : Slot.KEYS] = call if direct else None, action, binding.step


def _spec_in(model: bytes) -> StepSpec:
    from policyport.native.compiler import spec_text  # It imports onnx, which a cached load does without.

    return embedded_spec(spec_text(model))


def load(artifact: Artifact, placement: Placement) -> NativeRunner:
    return NativeRunner(artifact.read(FORMAT_FILES["onnx"]), placement)
