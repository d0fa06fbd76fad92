"""Rewrites an ONNX graph for one row as a graph for any number, one operator at a time.

Every shape in the one-row graph is fixed, so one run shows them all, and the value of everything that no input
affects. A rule per kind of operator then says how it acts on a batch. No row can read another, whatever the file
assumed. A graph with an operator that has no rule runs its rows in a Scan instead: slower, and as right.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from policyport.contract.ports import Arrays
from policyport.export.foreign.batching_rules import RULES
from policyport.export.foreign.call import Call, NoRule, Operand
from policyport.export.foreign.rows import RowGraph, Rows, data_type
from policyport.runtime.onnx import open_session

_READS_ONLY_THE_SHAPE = ("Shape", "Size")


class RowModel:
    """A one-row model whose inputs have the shapes of `example`, which lists them in order."""

    def __init__(self, model: ir.Model, example: Arrays) -> None:
        self.model, self.graph = model, model.graph
        self.seen = _every_value(model, example)

    def batched(self, graph: RowGraph, inputs: Sequence[Rows]) -> list[Rows]:
        """The outputs as flat rows. Raises NoRule, and then leaves unused nodes in `graph`."""
        varying = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph:
            has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
            reads_rows = node.op_type not in _READS_ONLY_THE_SHAPE and any(x in varying for x in node.inputs)
            if not reads_rows and not has_subgraph:
                continue
            rule = None if node.domain else RULES.get(node.op_type)
            if rule is None:
                raise NoRule
            operands = [None if value is None else self._operand(value, varying) for value in node.inputs]
            results = [self._operand(value, {}).array if value.name else np.zeros(0) for value in node.outputs]
            varying.update(zip(node.outputs, rule(Call(graph, node, operands, results)), strict=False))
        return [
            graph.flat(varying[value]) if value in varying else graph.repeated(self._operand(value, {}).array)
            for value in self.graph.outputs
        ]

    def scanned(self, graph: RowGraph, inputs: Sequence[Rows]) -> list[Rows]:
        """The same by a Scan over the rows. It takes the one-row graph as its body, so it comes last."""
        body = self.graph
        rows = [graph.reshape(x, self.seen[value].shape) for x, value in zip(inputs, body.inputs, strict=True)]
        results = [self.seen[value] for value in body.outputs]
        for index, result in enumerate(results):
            copy = ir.node("Identity", [body.outputs[index]])
            body.append(copy)
            body.outputs[index] = copy.outputs[0]
            copy.outputs[0].type, copy.outputs[0].shape = (
                ir.TensorType(data_type(result.dtype.name)),
                ir.Shape(result.shape),
            )
        # Inner names may not repeat the ports'.
        for index, value in enumerate(ir.convenience.create_value_mapping(body).values()):
            value.name = f"scanned_{index}"
        outputs = graph.node("Scan", rows, {"body": body, "num_scan_inputs": len(rows)}, len(results))
        return [graph.flat(graph.declared(x, y.dtype.name, y.shape)) for x, y in zip(outputs, results, strict=True)]

    def _operand(self, value: ir.Value, varying: Mapping[ir.Value, Rows]) -> Operand:
        array = self.seen.get(value)
        if not isinstance(array, np.ndarray):  # A sequence or a map.
            raise NoRule
        return Operand(array, varying.get(value), value.name if value.is_initializer() else None)


def _every_value(model: ir.Model, example: Arrays) -> dict[ir.Value, np.ndarray]:
    graph = model.graph
    inputs = dict(zip(graph.inputs, example.values(), strict=True))
    weights = {
        value: value.const_value.numpy() for value in graph.initializers.values() if value.const_value is not None
    }
    made = [value for node in graph for value in node.outputs if value.name]
    proto = ir.to_proto(model)
    proto.graph.ClearField("output")
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in made)
    feed = {value.name: array for value, array in inputs.items()}
    results = open_session(proto.SerializeToString()).run(None, feed) if made else []
    return inputs | weights | dict(zip(made, results, strict=True))
