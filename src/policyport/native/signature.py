"""What compiled code takes and returns."""

from enum import Enum

from policyport.contract.ports import Port, StepSpec


class Status(Enum):
    """What the C function returns."""

    OK = 0
    BAD_INPUT = 1
    NOT_FINITE = 2


def step_ports(spec: StepSpec) -> list[Port]:
    """The inputs, the outputs and `scores`, so that the check sees the very code that acts."""
    inner = [spec.scores] if spec.scores and spec.scores.name not in spec.output_names else []
    return [*spec.inputs, *spec.outputs, *inner]
