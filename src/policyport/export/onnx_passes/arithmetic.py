"""Rules for element-wise operators. Each keeps every value exactly: a constant near 0 or 1 is not 0 or 1."""

import numpy as np
import onnx_ir as ir

from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Table,
    constant,
    dims,
    made_by,
    operand,
    optional,
    used_once,
)

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}
_COMMUTING = ("Add", "Mul", "Max", "Min")
_BROADCASTING = (*_NEUTRAL, "Max", "Min", "Where", "Equal", "Greater", "Less", "And", "Or")
_UNARY = ("Exp", "Log", "Neg", "Sqrt", "Tanh", "Sigmoid", "Softplus", "Clip", "Cast")


def uniform_operand(node: ir.Node) -> tuple[ir.Value, float] | None:
    """For `x op c`, where c is one number throughout and widens nothing: x and that number."""
    if len(node.inputs) != 2:
        return None
    for index in (1, 0) if node.op_type in _COMMUTING else (1,):
        numbers, other = constant(node.inputs[index]), operand(node, 1 - index)
        if numbers is None or not numbers.size or (numbers != numbers.flat[0]).any():
            continue
        shape = dims(other)
        if numbers.ndim == 0 or (shape is not None and _fits(numbers.shape, shape)):
            return other, numbers.flat[0].item()
    return None


def _fits(small: tuple[object, ...], large: tuple[object, ...]) -> bool:
    """Whether broadcasting `small` against `large` gives `large`."""
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def drop_neutral(node: ir.Node, build: Builder) -> Replacement:
    found = uniform_operand(node)
    return found[0] if found is not None and found[1] == _NEUTRAL[node.op_type] else None


def clip_from_bounds(node: ir.Node, build: Builder) -> Replacement:
    """min(max(x, low), high) with one number for each bound."""
    outer = uniform_operand(node)
    earlier = None if outer is None or not used_once(outer[0]) else made_by(outer[0], "Max")
    inner = None if earlier is None else uniform_operand(earlier)
    if outer is None or inner is None or inner[0].dtype != ir.DataType.FLOAT or inner[1] > outer[1]:
        return None
    return build("Clip", inner[0], build.like(inner[0], inner[1]), build.like(inner[0], outer[1]))


def skip_expand(node: ir.Node, build: Builder) -> Replacement:
    """An operator that broadcasts needs no Expand in front, if another input already has the full shape."""
    shape = node.outputs[0].shape
    if shape is None or shape.has_unknown_dim():
        return None
    inputs = [operand(node, index) for index in range(len(node.inputs))]
    narrow = [operand(expand) if (expand := made_by(value, "Expand")) else value for value in inputs]
    if narrow == inputs or not any(value.shape == shape for value in narrow):
        return None
    return build.again(node, *narrow)


def expand_last(node: ir.Node, build: Builder) -> Replacement:
    """f(expand(c)) is expand(f(c)), and f(c) is a constant: a learned standard deviation, for one."""
    expand = made_by(node.inputs[0], "Expand")
    if expand is None or constant(expand.inputs[0]) is None:
        return None
    return build("Expand", build.again(node, expand.inputs[0], *node.inputs[1:]), expand.inputs[1])


def fill_by_expand(node: ir.Node, build: Builder) -> Replacement:
    """So that the two rules above also apply to zeros_like and its kin."""
    fill = node.attributes.get_tensor("value", ir.tensor([0], ir.DataType.FLOAT))
    if constant(node.inputs[0]) is not None:
        return None
    return build("Expand", build.array(fill.numpy().reshape(())), node.inputs[0])


def concat_first(node: ir.Node, build: Builder) -> Replacement:
    """Parts that each had the same work done, such as a normaliser for each Dict key, get it done once."""
    steps = [made_by(part, "Add", "Sub", "Mul", "Div", "Clip") for part in filter(None, node.inputs)]
    alike = [step for step in steps if step is not None and used_once(step.outputs[0])]
    shapes = [dims(step.inputs[0]) for step in alike]
    if len(alike) != len(steps) or len({step.op_type for step in alike}) != 1:
        return None
    widths = [shape[1] for shape in shapes if shape is not None and len(shape) == 2 and shape[1]]
    if len(widths) != len(alike) or node.attributes["axis"].as_int() not in (1, -1):
        return None
    first, sources = alike[0], [step.inputs[0] for step in alike]
    if first.op_type == "Clip":
        same_bounds = all(step.inputs[1:] == first.inputs[1:] for step in alike)
        return build.again(first, build("Concat", *sources, axis=1), *first.inputs[1:]) if same_bounds else None
    rows = [
        np.broadcast_to(numbers, (1, width))
        for step, width in zip(alike, widths, strict=True)
        if (numbers := constant(step.inputs[1])) is not None and _fits(numbers.shape, (1, width))
    ]
    if len(rows) != len(alike):
        return None
    return build(first.op_type, build("Concat", *sources, axis=1), build.array(np.concatenate(rows, 1)[0]))


def swap_branches(node: ir.Node, build: Builder) -> Replacement:
    negation = made_by(node.inputs[0], "Not")
    return None if negation is None else build("Where", negation.inputs[0], node.inputs[2], node.inputs[1])


def choose_bools_by_logic(node: ir.Node, build: Builder) -> Replacement:
    """ONNX Runtime has no Where for bool values (1.32)."""
    if node.outputs[0].dtype != ir.DataType.BOOL:
        return None
    condition, chosen, other = node.inputs
    return build("Or", build("And", condition, chosen), build("And", build("Not", condition), other))


def drop_open_clip(node: ir.Node, build: Builder) -> Replacement:
    return operand(node) if optional(node, 1) is None and optional(node, 2) is None else None


RULES: Table = (
    (drop_neutral, tuple(_NEUTRAL)),
    (clip_from_bounds, ("Min",)),
    (concat_first, ("Concat",)),
    (swap_branches, ("Where",)),
    (choose_bools_by_logic, ("Where",)),
    (drop_open_clip, ("Clip",)),
    (fill_by_expand, ("ConstantOfShape",)),
    (skip_expand, _BROADCASTING),
    (expand_last, _UNARY),
)
