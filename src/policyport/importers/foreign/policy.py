"""A model file made elsewhere, seen through our ports."""

from dataclasses import replace

import numpy as np

from policyport.contract.actions import StepOptions
from policyport.contract.errors import InputError
from policyport.contract.manifest import Format, Source
from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.importers.foreign.program import Program
from policyport.importers.foreign.wiring import Wiring
from policyport.runtime.runner import Placement, Runner


class ForeignPolicy:
    """The file, and how its inputs and outputs meet the step's ports. It has no eager form and no weights to train."""

    def __init__(self, program: Program, wiring: Wiring, source: Source) -> None:
        self.program, self.wiring, self.source = program, wiring, source
        self.observation_space, self.action_space = wiring.observation_space, wiring.action_space

    @property
    def formats(self) -> tuple[Format, ...]:
        """What a bundle of this policy holds."""
        return ("torchscript", "onnx") if self.program.format == "torchscript" else ("onnx",)

    def spec(self) -> StepSpec:
        return self.wiring.spec()

    def reference_runner(self) -> Runner:
        """The original file behind our ports. It shares no code with the conversion that it is the reference for."""
        return ReferenceRunner(self.program, self.wiring)

    def with_options(self, options: StepOptions) -> "ForeignPolicy":
        """The same policy, also returning the file's outputs that `options` names."""
        if options.sample or options.mask:
            raise InputError(
                f"{self.program.name} is a finished model file, so sampling and masks cannot be added to it. "
                "Export the training checkpoint instead, or drop the option."
            )
        offered = {value.name: value for value in self.wiring.spare_outputs}
        for name in options.outputs:
            if name not in offered:
                offer = f"Choose from: {', '.join(offered)}." if offered else "It has only its action; drop the option."
                raise InputError(f"{self.program.name} has no output {name!r}. {offer}")
        extras = tuple(offered[name] for name in dict.fromkeys(options.outputs))
        return ForeignPolicy(self.program, replace(self.wiring, extras=extras), self.source)


class ReferenceRunner(Runner):
    """Calls the file once per row, as its author's control loop does, and does the rest in NumPy."""

    def __init__(self, program: Program, wiring: Wiring) -> None:
        super().__init__("source", wiring.spec(), Placement(), f"the original {program.format} file")
        self.program, self.wiring = program, wiring

    def run(self, inputs: Arrays) -> Arrays:
        made = self.explain(inputs)
        return {name: made[name] for name in self.spec.output_names}

    def scores(self, inputs: Arrays) -> Array:
        return self.explain(inputs)["scores"]

    def explain(self, inputs: Arrays) -> Arrays:
        """The output ports in one pass with `scores`, where the policy has them."""
        batch = len(inputs[self.spec.inputs[0].name])
        rows = [self._step({name: inputs[name][row] for name in self.spec.input_names}) for row in range(batch)]
        ports = [*self.spec.outputs, *filter(None, [self.spec.scores])]
        return {
            port.name: np.array([np.reshape(row[port.name], port.shape) for row in rows], port.dtype) for port in ports
        }

    def _step(self, ports: Arrays) -> Arrays:
        wiring = self.wiring
        slots = [ports["state"][slot.start : slot.start + slot.size] for slot in self.spec.state]
        fed = {value.name: ports[port] for port, value in wiring.observations.items()}
        for memory, slot in zip(wiring.memory, slots, strict=False):
            fed[memory.input.name] = slot + memory.initial.ravel()
        frames: list[Array] = []
        if wiring.stack is not None:
            name = wiring.observations["obs"].name
            fed[name], frames = self._stacked(np.ravel(ports["obs"]), *slots[len(wiring.memory) :])
        shaped = {x.name: np.array(fed[x.name], x.dtype).reshape(x.shape) for x in self.program.inputs}
        made = self.program.run(shaped, wiring.used_outputs)

        results = {value.name: made[value.name] for value in wiring.extras}
        results["action"] = self._ready(made[wiring.action.name])
        if wiring.scores is not None:
            results["scores"] = made[wiring.scores.name]
        if slots:
            kept = [made[x.output].astype(np.float32).ravel() - x.initial.ravel() for x in wiring.memory]
            results["next_state"] = np.concatenate([*kept, *frames])
        return results

    def _stacked(self, frame: Array, past: Array, started: Array | None = None) -> tuple[Array, list[Array]]:
        """The stack in the file's order, and what the state keeps of it."""
        stack = self.wiring.stack
        assert stack is not None
        if started is not None and not started.any():
            past = np.tile(frame, stack.count - 1)
        frames = np.concatenate([past, frame]).reshape(stack.count, -1)
        kept = [frames[1:].ravel(), *([] if started is None else [np.ones(1)])]
        return frames[::-1] if stack.newest_first else frames, kept

    def _ready(self, output: Array) -> Array:
        wiring = self.wiring
        if wiring.argmax is not None:
            return np.asarray(output.argmax() + wiring.argmax.start)
        return output if wiring.clip is None else output.ravel().clip(*wiring.clip)
