"""Rewrites that make an ONNX graph lean and reproducible without changing what it computes.

onnxscript's own optimiser is not used: it deletes `x + 1e-8`, and products with constants near 1 (0.7.2).
"""

from collections.abc import Iterator
from itertools import count

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from policyport.contract.ports import Port, StepSpec

BATCH = "batch"
# Weights are folded whatever their size, as when a recurrent matrix is transposed.
_FOLD_LIMIT = 1 << 31


def simplify(model: ir.Model) -> None:
    common.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=_FOLD_LIMIT)
    settle_reshapes(model.graph)
    drop_no_ops(model.graph)
    for rewrite in (
        common.IdentityEliminationPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
    ):
        rewrite(model)


def settle_reshapes(graph: ir.Graph) -> None:
    """Where only the first size varies, reshape to a constant [-1, ...], straight from any Reshape before.

    That leaves the run-time shape arithmetic, and the earlier Reshape, unused.
    """
    for node in graph:
        shape = node.outputs[0].shape
        if node.op_type != "Reshape" or node.domain or not shape:
            continue
        rest = [size for size in shape.dims[1:] if isinstance(size, int) and size > 0]
        if len(rest) != shape.rank() - 1:
            continue
        constant = ir.node("Constant", [], {"value": ir.tensor([-1, *rest], ir.DataType.INT64)})
        graph.insert_before(node, constant)
        node.replace_input_with(1, constant.outputs[0])
        node.attributes.clear()
        earlier = node.inputs[0].producer() if node.inputs[0] is not None else None
        if earlier is not None and earlier.op_type == "Reshape":
            node.replace_input_with(0, earlier.inputs[0])


def drop_no_ops(graph: ir.Graph) -> None:
    """Turn each Reshape, Expand or forward Slice that leaves every size as it was into an Identity."""
    for node in graph:
        if node.op_type not in ("Reshape", "Expand", "Slice") or node.domain:
            continue
        source, result = node.inputs[0], node.outputs[0]
        if source is None or source.shape is None or source.shape != result.shape or source.shape.has_unknown_dim():
            continue
        if node.op_type == "Slice" and len(node.inputs) == 5 and not _all_ones(node.inputs[4]):
            continue
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)


def _all_ones(value: ir.Value | None) -> bool:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor is not None and bool((tensor.numpy() == 1).all())


def name_ports(graph: ir.Graph, spec: StepSpec) -> None:
    """Give inputs and outputs the ports' names and shapes. A last, extra output becomes the inner `scores`."""
    reserved = {*spec.input_names, *spec.output_names, "scores"}
    values = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    fresh = _fresh_names(reserved | {value.name for value in values})
    for value in values:
        if value.name in reserved:
            value.name = next(fresh)

    named = set(graph.inputs) | set(graph.initializers.values())
    for value, port in zip(graph.inputs, spec.inputs, strict=True):
        _declare(value, port)
    if spec.scores is not None:
        scores = graph.outputs.pop()
        _declare(_copy(graph, scores) if scores in named else scores, spec.scores)
        named.add(scores)
    for index, port in enumerate(spec.outputs):
        if graph.outputs[index] in named:
            graph.outputs[index] = _copy(graph, graph.outputs[index])
        _declare(graph.outputs[index], port)
        named.add(graph.outputs[index])


def _fresh_names(taken: set[str | None]) -> Iterator[str]:
    return (name for name in map("inner_{}".format, count()) if name not in taken)


def _copy(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """A value has one name, so a second port on it needs a node of its own."""
    node = ir.node("Identity", [value])
    graph.append(node)
    return node.outputs[0]


def _declare(value: ir.Value, port: Port) -> None:
    value.name, value.shape = port.name, ir.Shape([BATCH, *port.shape])
    value.dtype = ir.DataType[{"float32": "FLOAT", "float64": "DOUBLE"}.get(port.dtype, port.dtype.upper())]


def strip_exporter_notes(graph: ir.Graph) -> None:
    """Stack traces hold local paths, and inner shapes hold symbols that differ from run to run."""
    graph.doc_string = None
    graph.metadata_props.clear()
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph.all_nodes():
        node.doc_string = None
        node.metadata_props.clear()
        values += node.outputs
        for value in node.outputs:
            if not value.is_graph_output() and value.name != "scores":
                value.shape = value.type = None
    for value in values:
        value.doc_string = None
        value.metadata_props.clear()
