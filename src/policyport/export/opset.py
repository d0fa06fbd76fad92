"""Moves a graph to another opset.

onnx's converter goes up reliably. Neither it nor torch's exporter goes down, so those rewrites are our own.
"""

import math
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from policyport.contract.errors import ExportError
from policyport.export.onnx_passes.layout import split_sizes
from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Rule,
    constant,
    dims,
    is_set,
    is_used,
    operand,
    optional,
    reduced_axes,
    rewrite,
)
from policyport.export.targets import OPSETS


def raised(model: ir.Model, opset: int) -> ir.Model:
    """The model at `opset`, or as it is if it is already there or above."""
    if "ai.onnx" in model.opset_imports:  # The standard domain's other name.
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    source = model.opset_imports[""]
    if source >= opset:
        return model
    common.InlinePass()(model)
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight must also be an input.
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(
            f"This model cannot be raised from opset {source} to {opset} ({str(error).strip()}). "
            f"Export it from its source at opset {OPSETS[0]} or later."
        ) from error


def lowered(model: ir.Model, opset: int) -> ir.Model:
    """A simplified model, taken down to `opset` in place if it is above. What cannot go is refused by name."""
    source = model.opset_imports[""]
    if source <= opset:
        return model

    def rules(node: ir.Node) -> list[Rule]:
        since, rule = _REWRITES.get(node.op_type, (0, None))
        keep = partial(_keep, source=source, opset=opset)
        return [rule, keep] if rule is not None and opset < since <= source else [keep]

    # Rewrites emit the operators of the new opset.
    model.opset_imports[""] = opset
    rewrite(model.graph, rules)
    return model


def _normalized_axes(node: ir.Node) -> list[int] | None:
    axis, shape = node.attributes.get_int("axis", -1), dims(node.inputs[0])
    if axis >= 0 and shape is None:
        return None
    return list(range(axis if axis < 0 else axis - len(shape or ()), 0))


def _root_mean_square(node: ir.Node, build: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    mean_square = build.reduce("ReduceMean", build("Pow", x, build.like(operand(node), 2)), axes)
    epsilon = build.like(operand(node), node.attributes.get_float("epsilon", 1e-5))
    return build("Sqrt", build("Add", mean_square, epsilon))


def layer_normalization(node: ir.Node, build: Builder) -> Replacement:
    """The variance is taken of centred values. The standard's own E[x^2] - E[x]^2 loses digits to a large mean."""
    x, axes = operand(node), _normalized_axes(node)
    if axes is None:
        return None
    mean = build.reduce("ReduceMean", x, axes)
    centred = build("Sub", x, mean)
    deviation = _root_mean_square(node, build, centred, axes)
    y = build("Mul", build("Div", centred, deviation), node.inputs[1])
    if optional(node, 2) is not None:
        y = build("Add", y, node.inputs[2])
    return [y, mean, build("Reciprocal", deviation)]


def rms_normalization(node: ir.Node, build: Builder) -> Replacement:
    x, axes = operand(node), _normalized_axes(node)
    if axes is None:
        return None
    return build("Mul", build("Div", x, _root_mean_square(node, build, x, axes)), node.inputs[1])


def group_normalization(node: ir.Node, build: Builder) -> Replacement:
    """From opset 21, where scale and bias are per channel."""
    x, groups, shape = operand(node), node.attributes["num_groups"].as_int(), dims(node.inputs[0])
    if shape is None:
        return None
    grouped = build("Reshape", x, build.ints([0, groups, -1]))
    ones, zeros = build.like(x, [1] * groups), build.like(x, [0] * groups)
    y = build("InstanceNormalization", grouped, ones, zeros, epsilon=node.attributes.get_float("epsilon", 1e-5))
    y = build("Reshape", y, build("Shape", x))
    y.shape, y.type = x.shape, x.type
    scale, bias = (build("Reshape", value, build.ints([-1] + [1] * (len(shape) - 2))) for value in node.inputs[1:])
    return build("Add", build("Mul", y, scale), bias)


def mish(node: ir.Node, build: Builder) -> Replacement:
    x = operand(node)
    return build("Mul", x, build("Tanh", build("Softplus", x)))


def swish(node: ir.Node, build: Builder) -> Replacement:
    x = operand(node)
    return build("Mul", x, build("Sigmoid", build("Mul", x, build.like(x, node.attributes.get_float("alpha", 1.0)))))


def gelu(node: ir.Node, build: Builder) -> Replacement:
    x = operand(node)
    if node.attributes.get_string("approximate", "none") == "tanh":
        cubic = build("Add", x, build("Mul", build("Pow", x, build.like(x, 3)), build.like(x, 0.044715)))
        gate = build("Tanh", build("Mul", cubic, build.like(x, math.sqrt(2 / math.pi))))
    else:
        gate = build("Erf", build("Div", x, build.like(x, math.sqrt(2))))
    return build("Mul", build("Mul", x, build("Add", gate, build.like(x, 1))), build.like(x, 0.5))


def split(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 18 there is no `num_outputs`, and a Split without sizes cannot leave a shorter last part."""
    sizes = split_sizes(node)
    return None if sizes is None else build.split(operand(node), sizes, node.attributes.get_int("axis", 0))


def reduction(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 18 the axes are an attribute, and none means all."""
    axes, keepdims = reduced_axes(node), node.attributes.get_int("keepdims", 1)
    if axes is None or (not axes and is_set(node, "noop_with_empty_axes")):
        return None
    return build(node.op_type, operand(node), axes=axes or None, keepdims=keepdims)


def pad(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 18 the amounts cover every axis."""
    amounts, axes, shape = constant(node.inputs[1]), constant(optional(node, 3)), dims(node.inputs[0])
    if amounts is None or axes is None or shape is None or node.attributes.get_string("mode") == "wrap":
        return None
    before, after = [0] * len(shape), [0] * len(shape)
    for index, axis in enumerate(axes.tolist()):
        before[axis], after[axis] = amounts[index], amounts[len(axes) + index]
    return build.again(node, node.inputs[0], build.ints(before + after), node.inputs[2])


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# Each operator with the opset from which it, or its present form, exists.
_REWRITES: dict[str, tuple[int, Rule]] = {
    "LayerNormalization": (17, layer_normalization),
    "Mish": (18, mish),
    "Pad": (18, pad),
    "Split": (18, split),
    **{f"Reduce{name}": (18, reduction) for name in _REDUCTIONS},
    "Gelu": (20, gelu),
    "GroupNormalization": (21, group_normalization),
    "RMSNormalization": (23, rms_normalization),
    "Swish": (24, swish),
}

# What schemas do not show: the opset at which an operator changed its meaning, or an attribute gained a value.
_NEW_MEANINGS = {"RoiAlign": 16, "DFT": 20, "GridSample": 20, "GroupNormalization": 21}
_NEW_VALUES = {"max": 18, "min": 18, "wrap": 19, "half_pixel_symmetric": 19}


def _keep(node: ir.Node, build: Builder, source: int, opset: int) -> None:
    """Most operators only gained types, or attributes whose default is the old behaviour."""
    obstacle = _obstacle(node, source, opset)
    if obstacle is not None:
        needed = next(newer for newer in range(opset, source + 1) if _obstacle(node, source, newer) is None)
        advice = f"Use --opset {needed} or later, or replace" if needed in OPSETS else "Replace"
        raise ExportError(
            f"{obstacle} needs opset {needed}, and cannot be lowered to {opset}. {advice} that operation in the model."
        )
    for name in set(node.attributes) - set(onnx.defs.get_schema(node.op_type, opset).attributes):
        del node.attributes[name]
    node.resize_inputs(_inputs_given(node))


def _inputs_given(node: ir.Node) -> int:
    return max((index + 1 for index, value in enumerate(node.inputs) if value is not None), default=0)


def _obstacle(node: ir.Node, source: int, opset: int) -> str | None:
    """What keeps `node` from meaning the same at `opset`."""
    operator = f"The operator {node.op_type}"
    if opset == source:
        return None
    if not onnx.defs.has(node.op_type, opset) or opset < _NEW_MEANINGS.get(node.op_type, 0) <= source:
        return operator
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (source, opset))
    if _inputs_given(node) > old.max_input:
        return f"{operator} with the input {new.inputs[_inputs_given(node) - 1].name}"
    if any(map(is_used, node.outputs[old.max_output :])):
        return f"{operator} with {len(node.outputs)} outputs"
    for name, attribute in node.attributes.items():
        too_new = isinstance(attribute.value, str) and opset < _NEW_VALUES.get(attribute.value, 0)
        if too_new or (name not in old.attributes and not _is_default(attribute, new)):
            return f"{operator} with {name}={attribute.value}"
    return None


def _is_default(attribute: ir.Attr, schema: onnx.defs.OpSchema) -> bool:
    if attribute.name == "dilations":
        return set(attribute.as_ints()) == {1}
    default = schema.attributes[attribute.name].default_value
    return bool(default.type) and ir.serde.deserialize_attribute(default).value == attribute.value
