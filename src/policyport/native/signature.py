"""The order in which compiled code takes its ports."""

from policyport.contract.ports import Port, StepSpec


def step_ports(spec: StepSpec) -> list[Port]:
    """The inputs, the outputs and `scores`, so that the check sees the very code that acts."""
    inner = [spec.scores] if spec.scores and spec.scores.name not in spec.output_names else []
    return [*spec.inputs, *spec.outputs, *inner]
