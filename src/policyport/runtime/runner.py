"""The one interface that the agent, the check and the benchmarks are written against."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from pydantic import ValidationError

from policyport.contract.errors import InputError
from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.contract.record import first_problem
from policyport.runtime.binding import Binding
from policyport.runtime.shortcut import AgentHooks, Shortcut


@dataclass(frozen=True)
class Placement:
    """Where and how a runner computes."""

    device: str = "cpu"
    threads: int = 1
    # TensorFloat-32 keeps 10 bits of each operand, so it fails the parity check. It is never on unasked.
    tf32: bool = False

    def __post_init__(self) -> None:
        kind, _, index = self.device.partition(":")
        if self.device != "cpu" and not (kind == "cuda" and (self.device == kind or index.isdecimal())):
            raise InputError(f"Unknown device {self.device!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
        if not isinstance(self.threads, int) or not 1 <= self.threads <= 1024:
            raise InputError(f"threads is {self.threads!r}. Use a whole number from 1 to 1024.")

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def gpu_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)


class Runner(ABC):
    """One loaded step on one backend. It keeps no memory: `state` goes in and comes out."""

    def __init__(self, backend: str, spec: StepSpec, placement: Placement, provider: str) -> None:
        self.backend, self.spec, self.placement = backend, spec, placement
        # What really computes, as the runtime itself reports it.
        self.provider = provider

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Every output port, as new arrays. `inputs` has every input port in its own type, and is not checked."""

    @abstractmethod
    def scores(self, inputs: Arrays) -> Array:
        """The tensor before the argmax or clip. Only for a step whose `spec.scores` is set."""

    def bind(self, batch: int) -> Binding:
        """Buffers for repeated steps. A backend overrides this to compute in them directly."""
        binding = Binding(self.spec, batch)
        inputs, outputs = binding.inputs, binding.outputs

        def run() -> None:
            for name, value in self.run(inputs).items():
                outputs[name][...] = value

        binding.run = run
        return binding

    def shortcut(self, hooks: AgentHooks) -> Shortcut | None:
        """A faster `act` for one agent, if this backend has one."""
        return None

    def device_seconds(self, inputs: Arrays, calls: int) -> list[float] | None:
        """The time of each of `calls` steps with inputs and outputs left on the GPU. None on a CPU."""
        return None


def embedded_spec(text: str | bytes | None) -> StepSpec:
    """The signature that a model file carries."""
    if not text:
        raise InputError(
            "This model file was not written by policyport: it does not describe its ports. "
            "Make a bundle of it with `policyport export FILE -o DIR`."
        )
    try:
        return StepSpec.model_validate_json(text)
    except ValidationError as error:
        raise InputError(
            f"The ports that this model file describes cannot be read ({first_problem(error)}). Export it again."
        ) from error
