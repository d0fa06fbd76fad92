"""Captures a step with torch.export. The ONNX and PT2 files are both made from this one graph."""

import warnings

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from policyport.contract.errors import ExportError
from policyport.contract.ports import StepSpec, example_inputs


class Positional(nn.Module):
    """A step that takes its ports in order, and returns the named results in order."""

    def __init__(self, step: nn.Module, input_names: list[str], result_names: list[str]) -> None:
        super().__init__()
        self.step, self.input_names, self.result_names = step, input_names, result_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        made = self.step(dict(zip(self.input_names, inputs, strict=True)))
        return tuple(made[name] for name in self.result_names)


def example_tensors(spec: StepSpec) -> tuple[Tensor, ...]:
    # Distinct tensors, at batch 2: a tensor passed twice, or a batch of 1, is baked into the graph.
    return tuple(torch.from_numpy(array) for array in example_inputs(spec.inputs, 2).values())


def capture(step: nn.Module, spec: StepSpec) -> ExportedProgram:
    """The program returns the output ports, then `scores` if the step has it. It holds no unused weight."""
    module = Positional(step, spec.input_names, spec.output_names + ["scores"] * (spec.scores is not None))
    inputs, batch = example_tensors(spec), Dim("batch")
    try:
        with warnings.catch_warnings():
            # A user's nn.LSTM refreshes its own list of weights, which changes nothing.
            warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
            program = torch.export.export(module, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),))
    except Exception as error:  # The policy may hold a user's own code, which can raise anything.
        raise ExportError(
            f"torch.export cannot capture this policy: {first_line(error)} "
            "Its forward must take any batch size, and must not branch on the values of tensors."
        ) from error
    _drop_dead_nodes(program)
    _drop_unused_weights(program)
    return program


def first_line(error: BaseException) -> str:
    """torch's exporters raise pages of text, around a cause that says it in a line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".") + "."


def _drop_dead_nodes(program: ExportedProgram) -> None:
    graph = program.graph
    # These assert that a cast's input is on the CPU, which would pin the file to it.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _drop_unused_weights(program: ExportedProgram) -> None:
    """torch.export keeps every parameter of the module as an input, critics and target copies included."""
    specs = program.graph_signature.input_specs
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.target is not None and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target, None)
            program.constants.pop(spec.target, None)
    program.graph_module.recompile()
