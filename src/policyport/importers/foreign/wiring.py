"""How the inputs and outputs of a model file meet the ports of the step."""

from dataclasses import dataclass

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Port, StateSlot, StepSpec, observation_ports
from policyport.importers.foreign.program import Memory, Value
from policyport.importers.frames import FrameStack


@dataclass(frozen=True)
class Wiring:
    """`state` holds each memory minus its initial value, so that zeros start an episode, then any past frames."""

    observation_space: spaces.Space
    # None for an integer output whose number of choices the file does not show.
    action_space: spaces.Leaf | None
    # The file's input behind each observation port.
    observations: dict[str, Value]
    memory: tuple[Memory, ...]
    action: Value
    scores: Value | None
    spare_outputs: tuple[Value, ...]
    stack: FrameStack | None = None
    extras: tuple[Value, ...] = ()

    @property
    def used_outputs(self) -> tuple[str, ...]:
        names = [value.name for value in (self.action, self.scores, *self.extras) if value is not None]
        return tuple(dict.fromkeys([*names, *(memory.output for memory in self.memory)]))

    @property
    def argmax(self) -> spaces.Discrete | None:
        """The space to choose from, if the file gives scores and leaves the choice to us."""
        return self.action_space if isinstance(self.action_space, spaces.Discrete) and self.action.is_float else None

    @property
    def clip(self) -> tuple[Array, Array] | None:
        """The flat float32 bounds of a continuous action, if it has any."""
        space = self.action_space
        if not isinstance(space, spaces.Box) or (space.low is None and space.high is None):
            return None
        low, high = space.bounds()
        return low.ravel().astype(np.float32), high.ravel().astype(np.float32)

    def spec(self) -> StepSpec:
        float64 = tuple(port for port, value in self.observations.items() if value.dtype == "float64")
        inputs = list(observation_ports(self.observation_space, float64))
        outputs, slots = [self._action_port()], self._slots()
        if slots:
            shape = (sum(slot.size for slot in slots),)
            inputs.append(Port(name="state", dtype="float32", shape=shape))
            outputs.append(Port(name="next_state", dtype="float32", shape=shape))
        outputs += [
            Port(name=x.name, dtype="float32" if x.is_float else "int64", shape=x.row_shape) for x in self.extras
        ]
        space, scores = self.action_space, self.scores
        return StepSpec(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            scores=None if scores is None else Port(name="scores", dtype="float32", shape=(scores.size,)),
            observation_space=self.observation_space,
            action_space=space,
            state=slots,
            choices=spaces.categories(space)[0] if scores is not None and isinstance(space, spaces.Countable) else (),
            action_gain=1.0 if isinstance(space, spaces.Box) else 0.0,
        )

    def _action_port(self) -> Port:
        space = self.action_space
        shape = space.shape if space is not None else () if self.action.size == 1 else self.action.row_shape
        return Port(name="action", dtype="float32" if isinstance(space, spaces.Box) else "int64", shape=shape)

    def _slots(self) -> tuple[StateSlot, ...]:
        sizes = [(memory.input.name, memory.input.size) for memory in self.memory]
        if self.stack is not None:
            stacked = self.observations["obs"].size
            sizes += [("obs", stacked - stacked // self.stack.count)] + [("started", 1)] * self.stack.repeats_first
        starts = np.cumsum([0, *(size for _, size in sizes)]).tolist()
        return tuple(StateSlot(name=name, start=starts[i], size=size) for i, (name, size) in enumerate(sizes))
