"""Turns expressions into instructions. No fast-math flag is set, so NaN is never lost."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from policyport.native.codegen.builder import (
    Builder,
    Value,
    element_type,
    splat,
    vector_type,
    width_of,
)
from policyport.native.codegen.elementary import ELEMENTARY
from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import BOOL, FLOAT32, PREDICATES, Apply, Constant, DType, Expr

FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
FLOAT_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "fma": "fmuladd",
    "max": "maximum",
    "min": "minimum",
    "round": "roundeven",
    "sqrt": "sqrt",
}
INTEGER_INSTRUCTIONS = {
    "add": "add",
    "and": "and_",
    "mul": "mul",
    "neg": "neg",
    "or": "or_",
    "shl": "shl",
    "shr": "ashr",
    "sub": "sub",
    "xor": "xor",
}


def evaluate(builder: Builder, expr: Expr, width: int, load: Callable[[Expr], Value]) -> Value:
    """`width` lanes of `expr`. `load` gives those of each leaf that is not a scalar constant."""
    done: dict[Expr, Value] = {}
    formulas: dict[Expr, Expr] = {}
    pending = [expr]  # Written out, a chain of activations is deeper than Python's stack.
    while pending:
        node = pending.pop()
        if node in done:
            continue
        if isinstance(node, Constant) and not node.value.ndim:
            done[node] = splat(node.value.item(), node.dtype, width)
            continue
        if not isinstance(node, Apply):
            done[node] = load(node)
            continue
        if node.op in ELEMENTARY and node.dtype == FLOAT32 and node not in formulas:
            formulas[node] = ELEMENTARY[node.op](*node.args)
        needed = (formulas[node],) if node in formulas else node.args
        if missing := [part for part in needed if part not in done]:
            pending += [node, *reversed(missing)]
        else:
            values = [done[part] for part in needed]
            done[node] = values[0] if node in formulas else _apply(builder, node, values)
    return done[expr]


def _apply(builder: Builder, node: Apply, args: list[Value]) -> Value:
    source, bound = node.args[0].dtype, node.args[-1]
    if node.op == "cast":
        return convert(builder, args[0], source, node.dtype)
    if node.op == "bits":
        return builder.bitcast(args[0], vector_type(element_type(node.dtype), width_of(args[0])))
    if node.op == "where":
        return builder.select(*args)
    if node.op in ("max", "min") and isinstance(bound, Constant) and not np.isnan(bound.value).any():
        # With one side free of NaN, this form keeps the other's and is a single x86 instruction.
        beyond = operate(builder, "<" if node.op == "max" else ">", source, *args)
        return builder.select(beyond, args[1], args[0])
    return operate(builder, node.op, source, *args)


def operate(builder: Builder, op: str, dtype: DType, *args: Value) -> Value:
    if dtype.kind == "f":
        if op in PREDICATES:
            return (builder.fcmp_unordered if op == "!=" else builder.fcmp_ordered)(op, *args)
        if op in FLOAT_INSTRUCTIONS:
            return getattr(builder, FLOAT_INSTRUCTIONS[op])(*args)
        if op in FLOAT_INTRINSICS:
            return builder.intrinsic(FLOAT_INTRINSICS[op], *args)
    elif op in PREDICATES:
        return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(op, *args)
    elif op in INTEGER_INSTRUCTIONS:
        return getattr(builder, INTEGER_INSTRUCTIONS[op])(*args)
    elif op in ("max", "min"):
        return builder.select(operate(builder, ">" if op == "max" else "<", dtype, *args), *args)
    elif op == "abs":
        return operate(builder, "max", dtype, args[0], builder.neg(args[0])) if dtype.kind == "i" else args[0]
    elif op == "div":
        return _divide_integers(builder, dtype, *args)
    raise UnsupportedGraph(f"The native compiler cannot compute {op} in {dtype}. Use the onnx backend for this policy.")


def _divide_integers(builder: Builder, dtype: DType, a: Value, b: Value) -> Value:
    """The processor traps on x / 0 and on the lowest integer / -1; x * b is used for both."""
    one = splat(1, dtype, width_of(a))
    risky = builder.icmp_unsigned("<=", operate(builder, "abs", dtype, b), one)
    divide = builder.sdiv if dtype.kind == "i" else builder.udiv
    return builder.select(risky, builder.mul(a, b), divide(a, builder.select(risky, one, b)))


def convert(builder: Builder, value: Value, source: DType, target: DType) -> Value:
    width = width_of(value)
    kind = vector_type(element_type(target), width)
    if target == BOOL:
        return operate(builder, "!=", source, value, splat(0, source, width))
    if source.kind == "f" and target.kind == "f":
        return (builder.fpext if target.itemsize > source.itemsize else builder.fptrunc)(value, kind)
    if source.kind == "f":
        inside = _saturated(builder, value, source, target)
        return (builder.fptosi if target.kind == "i" else builder.fptoui)(inside, kind)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, kind)
    if source != BOOL and target.itemsize <= source.itemsize:
        return builder.trunc(value, kind)
    return (builder.sext if source.kind == "i" else builder.zext)(value, kind)


def _saturated(builder: Builder, value: Value, source: DType, target: DType) -> Value:
    """LLVM leaves a conversion undefined outside the integer's range. NaN becomes the lowest."""
    limits = np.iinfo(target)
    highest = np.nextafter(source.type(limits.max + 1), source.type(0))
    for inside, limit in ((">", limits.min), ("<", highest)):
        edge = splat(limit, source, width_of(value))
        value = builder.select(builder.fcmp_ordered(inside, value, edge), value, edge)
    return value
