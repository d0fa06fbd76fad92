"""Holds a graph against a target's limits: rewrites what has an equal within them, and refuses the rest by name."""

import numpy as np
import onnx_ir as ir

from policyport.contract.errors import ExportError
from policyport.contract.ports import StepSpec
from policyport.export.onnx_passes import simplify
from policyport.export.onnx_passes.layout import RESHAPES
from policyport.export.onnx_passes.recurrent import unroll
from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Rule,
    dims,
    is_set,
    is_used,
    made_by,
    operand,
    optional,
    rewrite,
)
from policyport.export.targets import TARGETS, Target

_MOVING_DATA = (*RESHAPES, "Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Tile", "Transpose")


def check_ports(spec: StepSpec, name: str) -> None:
    """A port is float64 only where rounding it moves the action, so it is never narrowed."""
    for port in spec.inputs:
        if port.dtype == "float64" and not TARGETS[name].has_float64:
            others = ", ".join(other for other, target in TARGETS.items() if target.has_float64)
            raise ExportError(
                f"The target {name} has no float64, and the port {port.name!r} is float64 because rounding it can "
                f"change the action. Drop the target, choose one of {others}, or train on float32 observations."
            )


def fit(model: ir.Model, name: str) -> None:
    """Rewrite what the target cannot take in a simplified model, and refuse it if anything is left."""
    target, graph = TARGETS[name], model.graph
    if not target.has_float64 and narrow_float64(graph):
        simplify(model)
    if not target.has_uint8 and widen_uint8(graph):
        simplify(model)
    # A node may need two workarounds, one after the other.
    for _ in range(2):
        if rewrite(graph, lambda node: _WORKAROUNDS.get(node.op_type, ()) if _objection(node, target) else ()):
            simplify(model)
    check_target(model, name)


def check_target(model: ir.Model, name: str) -> None:
    objections = dict.fromkeys(filter(None, (_objection(node, TARGETS[name]) for node in model.graph.all_nodes())))
    if objections:
        raise ExportError(
            f"The target {name} cannot take {'; '.join(objections)}. "
            "Replace that in the model, or choose another target."
        )


def _objection(node: ir.Node, target: Target) -> str | None:
    operator = f"the operator {node.op_type}"
    if node.domain:
        return f"{operator} of the domain {node.domain}"
    if node.op_type in target.lacks:
        return operator
    data = optional(node, 1 if node.op_type == "Where" else 0)
    kind = None if data is None or data.dtype is None else data.dtype.numpy().name
    lacks_type = {"float64": not target.has_float64, "uint8": not target.has_uint8 and node.op_type != "Cast"}
    if kind is not None and (lacks_type.get(kind) or node.op_type in target.lacks_for.get(kind, ())):
        return f"{operator} on {kind} values"
    for name, allowed in target.attributes.get(node.op_type, {}).items():
        if name in node.attributes and not set(np.ravel(node.attributes[name].value).tolist()) <= set(allowed):
            return f"{operator} with {name}={node.attributes[name].value}"
    shape = dims(data)
    if shape is not None and len(shape) not in target.ranks.get(node.op_type, [len(shape)]):
        return f"{operator} on {len(shape)} axes"
    rank = max(len(dims(value) or ()) for value in (data, *node.outputs))
    return f"{operator} on {rank} axes" if target.max_rank is not None and rank > target.max_rank else None


def narrow_float64(graph: ir.Graph) -> bool:
    """Do the float64 work inside a graph in float32. The export's check then judges the loss."""
    wide = [
        value
        for node in graph.all_nodes()
        for value in (*node.inputs, *node.outputs)
        if value is not None and value.dtype == ir.DataType.DOUBLE
    ]
    for value in wide:
        value.type = ir.TensorType(ir.DataType.FLOAT)
        if value.const_value is not None:
            largest = np.finfo(np.float32).max
            value.const_value = ir.tensor(np.asarray(value.const_value.numpy().clip(-largest, largest), np.float32))
        elif (cast := value.producer()) is not None and cast.op_type == "Cast":
            cast.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
    return bool(wide)


def widen_uint8(graph: ir.Graph) -> bool:
    """Cast an image to float before it is transposed, cut or joined, which changes no value."""

    def as_floats(build: Builder, value: ir.Value) -> ir.Value:
        node = made_by(value, *_MOVING_DATA)
        if node is None:
            return build("Cast", value, to=ir.DataType.FLOAT)
        inputs = [as_floats(build, x) if x is not None and x.dtype == ir.DataType.UINT8 else x for x in node.inputs]
        return build.node(node.op_type, inputs, node.attributes, len(node.outputs)).outputs[node.outputs.index(value)]

    def cast_first(node: ir.Node, build: Builder) -> Replacement:
        source = operand(node)
        if source.dtype != ir.DataType.UINT8 or made_by(source, *_MOVING_DATA) is None:
            return None
        return build.again(node, as_floats(build, source))

    return rewrite(graph, lambda node: [cast_first] * (node.op_type == "Cast"))


def clip_by_bounds(node: ir.Node, build: Builder) -> Replacement:
    result = operand(node)
    for op_type, bound in (("Max", optional(node, 1)), ("Min", optional(node, 2))):
        result = result if bound is None else build(op_type, result, bound)
    return result


def relu_by_max(node: ir.Node, build: Builder) -> Replacement:
    return build("Max", operand(node), build.like(operand(node), 0))


def pad_before_pooling(node: ir.Node, build: Builder) -> Replacement:
    """Zeros that are really there count in the average, as `count_include_pad` asks."""
    explicit = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    if not explicit or not is_set(node, "count_include_pad"):
        return None
    x, pads = operand(node), list(node.attributes.get_ints("pads", ()))
    if any(pads):
        x = build("Pad", x, build.ints([0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]]))
    attributes = {name: value for name, value in node.attributes.items() if name not in ("count_include_pad", "pads")}
    return build.node(node.op_type, [x], attributes).outputs


def pool_in_two_dimensions(node: ir.Node, build: Builder) -> Replacement:
    """A pool along one axis is a pool over an image that is one pixel wide."""
    if len(dims(node.inputs[0]) or ()) != 3 or any(map(is_used, node.outputs[1:])):
        return None
    attributes: dict[str, object] = dict(node.attributes)
    for name in {"kernel_shape", "strides", "dilations"} & set(attributes):
        attributes[name] = [*node.attributes[name].as_ints(), 1]
    if "pads" in attributes:
        before, after = node.attributes["pads"].as_ints()
        attributes["pads"] = [before, 0, after, 0]
    last = build.ints([3])
    return build("Squeeze", build(node.op_type, build("Unsqueeze", operand(node), last), **attributes), last)


def normalize_by_reduction(node: ir.Node, build: Builder) -> Replacement:
    """Like ONNX Runtime's LpNormalization, it leaves a vector of zeros as it is."""
    x, op_type = operand(node), f"ReduceL{node.attributes.get_int('p', 2)}"
    norm = build.reduce(op_type, x, [node.attributes.get_int("axis", -1)])
    return build("Div", x, build("Max", norm, build.like(x, np.finfo(np.float32).tiny)))


_WORKAROUNDS: dict[str, tuple[Rule, ...]] = {
    "AveragePool": (pad_before_pooling, pool_in_two_dimensions),
    "Clip": (clip_by_bounds,),
    "GRU": (unroll,),
    "LpNormalization": (normalize_by_reduction,),
    "MaxPool": (pool_in_two_dimensions,),
    "RNN": (unroll,),
    "Relu": (relu_by_max,),
}
