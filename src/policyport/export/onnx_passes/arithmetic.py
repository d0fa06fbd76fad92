"""Rules for element-wise operators. Each keeps every value exactly: a constant near 0 or 1 is not 0 or 1."""

import onnx_ir as ir

from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Rule,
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


def _rules(op_type: str) -> tuple[Rule, ...]:
    table: tuple[tuple[Rule, tuple[str, ...]], ...] = (
        (drop_neutral, tuple(_NEUTRAL)),
        (clip_from_bounds, ("Min",)),
        (swap_branches, ("Where",)),
        (choose_bools_by_logic, ("Where",)),
        (drop_open_clip, ("Clip",)),
        (fill_by_expand, ("ConstantOfShape",)),
        (skip_expand, _BROADCASTING),
        (expand_last, _UNARY),
    )
    return tuple(rule for rule, op_types in table if op_type in op_types)


RULES = {op_type: _rules(op_type) for op_type in (*_BROADCASTING, *_UNARY, "ConstantOfShape")}
