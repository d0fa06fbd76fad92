"""Writes policy.onnx around a graph for one row."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from policyport.export import onnx_passes
from policyport.export.foreign.batching import RowModel
from policyport.export.foreign.call import NoRule
from policyport.export.foreign.rows import RowGraph, Rows
from policyport.export.foreign.step import build_step
from policyport.export.onnx import finish
from policyport.export.onnx_passes.recurrent import unroll
from policyport.export.onnx_passes.rules import rewrite
from policyport.export.opset import raised
from policyport.importers.foreign.program import Program
from policyport.importers.foreign.wiring import Wiring

# What the batching rules are written for.
OPSET = 18


def to_onnx(model: ir.Model, program: Program, wiring: Wiring, opset: int | None, target: str | None) -> bytes:
    """`model` takes the program's inputs, and returns `wiring.used_outputs`, both in order."""
    row = RowModel(_settled(model, program), program.example(np.random.default_rng(0)))
    try:
        graph = _step(row, row.batched, program, wiring)
    except NoRule:
        graph = _step(row, row.scanned, program, wiring)
    step = ir.Model(graph, ir_version=max(row.model.ir_version, 8), doc_string=model.doc_string)
    step.domain, step.model_version = model.domain, model.model_version
    for key, value in program.metadata.items():
        with suppress(UnicodeDecodeError):  # ONNX metadata is text. A binary extra file stays in policy.pt.
            step.metadata_props[key] = value.decode()
    return finish(step, wiring.spec(), opset, target)


def _settled(model: ir.Model, program: Program) -> ir.Model:
    """With fixed shapes, size arithmetic and the branches on it fold away, and recurrent layers unroll."""
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value, own in zip(model.graph.inputs, program.inputs, strict=True):
        value.shape = ir.Shape(own.shape)
    model = raised(model, OPSET)
    onnx_passes.simplify(model)
    if rewrite(model.graph, lambda node: [unroll] if node.op_type in ("GRU", "LSTM", "RNN") else []):
        onnx_passes.simplify(model)
    return model


def _step(
    row: RowModel, body: Callable[[RowGraph, Sequence[Rows]], list[Rows]], program: Program, wiring: Wiring
) -> ir.Graph:
    graph = RowGraph(dict(row.model.opset_imports))
    ports = {port.name: graph.input(port.dtype, port.shape) for port in wiring.spec().inputs}

    def file(fed: dict[str, Rows]) -> dict[str, Rows]:
        return dict(zip(wiring.used_outputs, body(graph, [fed[x.name] for x in program.inputs]), strict=True))

    graph.graph.outputs.extend(rows.value for rows in build_step(graph, wiring, ports, file).values())
    return graph.graph
