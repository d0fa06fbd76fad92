"""Element-wise operators as formulas. Inputs are positional and attributes are keywords."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from onnx import helper

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import BOOL, Constant, Expr, Operand, apply, cast, where

Formula = Callable[..., Expr]


def _primitive(op: str) -> Formula:
    return partial(apply, op)


def _folded(op: str) -> Formula:
    return lambda *operands: reduce(_primitive(op), operands)


def clip(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    below = apply("expm1", x)
    return where(x > 0, x, below if alpha == 1 else alpha * below)


def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(alpha * x + beta, 0, 1)


def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        curve = apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return 0.5 * x * (1 + curve)


def power(x: Expr, exponent: Expr) -> Expr:
    if not isinstance(exponent, Constant) or exponent.value.ndim:
        raise UnsupportedGraph("the exponent must be one constant")
    degree = float(exponent.value)
    if degree < 0:
        return 1 / power(x, Constant(-exponent.value))
    if degree == 0.5:
        return apply("sqrt", x)
    if degree in range(1, 9):
        return reduce(_primitive("mul"), [x] * int(degree))
    if degree.is_integer():
        raise UnsupportedGraph(f"the exponent {degree:g} is not supported")
    return apply("exp", degree * apply("log", x))


def modulo(x: Expr, y: Expr, *, fmod: int = 0) -> Expr:
    if x.dtype.kind == "f":
        raise UnsupportedGraph("only integers are supported")
    rest = x - x / y * y
    wrong_sign = apply("and", apply("!=", rest, 0), apply("xor", rest < 0, y < 0))
    return rest if fmod else where(wrong_sign, rest + y, rest)


def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    # Nothing equals NaN, so it stands for the side that is not wanted.
    low = apply("==", x, -math.inf if detect_negative else math.nan)
    return apply("or", low, apply("==", x, math.inf if detect_positive else math.nan))


def cast_to(x: Expr, *, to: int, saturate: int = 1) -> Expr:
    del saturate  # It concerns float8 alone, which no kernel takes.
    return cast(x, helper.tensor_dtype_to_np_dtype(to))


FORMULAS: dict[str, Formula] = {
    "Abs": _primitive("abs"),
    "Add": _primitive("add"),
    "And": _primitive("and"),
    "Cast": cast_to,
    "Ceil": lambda x: -apply("floor", -x),
    "Celu": lambda x, *, alpha=1.0: where(x > 0, x, alpha * apply("expm1", x / alpha)),
    "Clip": clip,
    "Div": _primitive("div"),
    "Elu": elu,
    "Equal": _primitive("=="),
    "Erf": _primitive("erf"),
    "Exp": _primitive("exp"),
    "Floor": _primitive("floor"),
    "Gelu": gelu,
    "Greater": _primitive(">"),
    "GreaterOrEqual": _primitive(">="),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, alpha=1 / 6),
    "IsInf": is_inf,
    "IsNaN": lambda x: apply("!=", x, x),
    "LeakyRelu": lambda x, *, alpha=0.01: where(x < 0, alpha * x, x),
    "Less": _primitive("<"),
    "LessOrEqual": _primitive("<="),
    "Log": _primitive("log"),
    "Max": _folded("max"),
    "Mean": lambda *operands: _folded("add")(*operands) / len(operands),
    "Min": _folded("min"),
    "Mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "Mod": modulo,
    "Mul": _primitive("mul"),
    "Neg": _primitive("neg"),
    "Not": lambda x: apply("xor", cast(x, BOOL), True),
    "Or": _primitive("or"),
    "PRelu": lambda x, slope: where(x < 0, slope * x, x),
    "Pow": power,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: clip(x, 0),
    "Round": _primitive("round"),
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * elu(x, alpha=alpha),
    "Sigmoid": _primitive("sigmoid"),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Softplus": _primitive("softplus"),
    "Softsign": lambda x: x / (1 + apply("abs", x)),
    "Sqrt": _primitive("sqrt"),
    "Sub": _primitive("sub"),
    "Sum": _folded("add"),
    "Tanh": _primitive("tanh"),
    "Where": where,
    "Xor": _primitive("xor"),
}
