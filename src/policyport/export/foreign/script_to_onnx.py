"""Translates a pure TorchScript function into an ONNX graph for one row.

torch's TorchScript exporter is quick and keeps branches, but lacks some operators and gets some in-place writes
wrong without a word. So its graph is tried on a few steps, and if it fails, the function's operators are recorded
as it runs and go through the same exporter as our own policies.
"""

import io
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from policyport.contract.errors import ExportError
from policyport.contract.ports import Arrays
from policyport.export.foreign.onnx_step import OPSET
from policyport.export.onnx import from_program
from policyport.importers.foreign.script_file import cause_of
from policyport.importers.foreign.script_program import ScriptProgram
from policyport.runtime.onnx import open_session

_TRIED_STEPS = 8


def translate(function: Any, program: ScriptProgram, outputs: Sequence[str]) -> ir.Model:
    example = [torch.tensor(array) for array in program.example(np.random.default_rng(0)).values()]
    problem = "its graph does not act as the file does"
    for exporter in (_from_script, _from_recording):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = exporter(function, example, len(outputs))
            if _acts_alike(model, program, outputs):
                return model
        except Exception as error:  # Neither exporter lists what it raises.
            problem = cause_of(error)
    raise ExportError(
        f"{program.name} cannot be written as ONNX ({problem}). Export the training checkpoint or the live module."
    )


def _from_script(function: Any, example: list[Tensor], outputs: int) -> ir.Model:
    buffer: Any = io.BytesIO()
    names = [f"input_{index}" for index in range(len(example))]
    # On a failure that the second exporter makes good, this one would print the whole graph among our results.
    with mock.patch.object(torch._C, "_jit_onnx_log", create=True):
        torch.onnx.export(
            _spread(function, len(example), outputs),
            tuple(example),
            buffer,
            input_names=names,
            opset_version=OPSET,
            dynamo=False,
        )
    model = ir.from_proto(onnx.load_from_string(buffer.getvalue()))
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()  # It drops the inputs that go unread.
    for name, tensor in zip(names, example, strict=True):
        model.graph.inputs.append(kept.get(name) or ir.val(name, ir.tensor(tensor).dtype, list(tensor.shape)))
    return model


def _spread(function: Any, inputs: int, outputs: int) -> Any:
    """The same function with an argument and a result for each tensor, where the exporter would make sequences."""
    graph: Any = torch._C.Graph()
    tensor = torch._C.TensorType.get()
    listed = graph.create("prim::ListConstruct", [graph.addInput().setType(tensor) for _ in range(inputs)])
    (results,) = graph.insertGraph(
        function.graph, [graph.insertNode(listed).output().setType(torch._C.ListType.ofTensors())]
    )
    joined = graph.insertNode(graph.create("prim::TupleConstruct", list(results.node().inputs())))
    graph.registerOutput(joined.output().setType(torch._C.TupleType([tensor] * outputs)))
    torch._C._jit_pass_peephole(graph)
    torch._C._jit_pass_dce(graph)
    return torch._C._create_function_from_graph("row", graph)


def _from_recording(function: Any, example: list[Tensor], outputs: int) -> ir.Model:
    """make_fx raises where a branch reads a tensor, so no branch is silently fixed."""
    # Fused kernels have no ONNX form: MKL-DNN's recurrent layers, and what attention uses when it needs no gradient.
    tracked = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in example]
    with torch.backends.mkldnn.flags(enabled=False), torch.enable_grad():
        recorded = make_fx(lambda *tensors: tuple(function(list(tensors))))(*tracked)
    return from_program(torch.export.export(recorded, tuple(example)))


def _acts_alike(model: ir.Model, program: ScriptProgram, outputs: Sequence[str]) -> bool:
    """A coarse trial, to choose the exporter. The bundle's own check comes after it."""
    session, random = open_session(ir.to_proto(model).SerializeToString()), np.random.default_rng(0)
    memory: Arrays = {}
    for _ in range(_TRIED_STEPS):
        inputs = program.example(random) | memory
        expected = program.run(inputs)
        made = session.run(None, {x.name: array for x, array in zip(model.graph.inputs, inputs.values(), strict=True)})
        for name, array in zip(outputs, made, strict=True):
            scale = np.abs(np.nan_to_num(expected[name].astype(float))).max(initial=1)
            if not np.allclose(array.ravel(), expected[name].ravel(), rtol=0, atol=1e-3 * scale, equal_nan=True):
                return False
        memory = {x.input.name: expected[x.output] for x in program.hidden}
    return True
