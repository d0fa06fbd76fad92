"""exp, log, tanh and their kin in float32, from arithmetic that vectorises and calls no library.

Each is within a few units in the last place, and each keeps NaN and the infinities.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from policyport.native.expressions import FLOAT32, INT32, Apply, Expr, Operand, apply, cast, where

LN2 = math.log(2)
LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# Adding this rounds to an integer, and leaves it, biased as an exponent, in the lowest bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS + EXPONENT_BIAS


def _fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _bits(x: Expr) -> Expr:
    return Apply("bits", (x,), INT32 if x.dtype == FLOAT32 else FLOAT32)


@cache
def _fit(function: Callable[[float], float], low: float, high: float, terms: int) -> list[float]:
    """Coefficients, lowest first, of the polynomial through the function's Chebyshev points."""
    fitted = Chebyshev.interpolate(np.vectorize(function), terms - 1, [low, high])
    return [float(c) for c in fitted.convert(kind=Polynomial).coef]


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    result = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = _fma(result, x, coefficient)
    return result


def _expm1_curve(r: float) -> float:
    return (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """For x = n ln 2 + r: n + ROUNDER, and exp(r) - 1."""
    rounded = _fma(x, 1 / LN2, ROUNDER)
    n = rounded - ROUNDER
    r = _fma(n, LN2_HIGH - LN2, _fma(n, -LN2_HIGH, x))
    return rounded, _fma(r * r, _polynomial(r, _fit(_expm1_curve, -LN2 / 2, LN2 / 2, 5)), r)


def _power_of_two(rounded: Expr) -> Expr:
    return _bits(apply("shl", _bits(rounded), MANTISSA_BITS))


def exp(x: Expr) -> Expr:
    rounded, excess = _reduced(_clamp(x, -104, 89))
    # 2^n is applied in two halves, as it may itself overflow or be subnormal.
    half = _fma(rounded - ROUNDER, 0.5, ROUNDER)
    return (excess + 1) * _power_of_two(half) * _power_of_two(rounded - half + ROUNDER)


def _expm1(x: Expr) -> Expr:
    """For x within +-88."""
    rounded, excess = _reduced(x)
    scale = _power_of_two(rounded)
    return _fma(excess, scale, scale - 1)


def expm1(x: Expr) -> Expr:
    """For ELU, which discards the result where x > 0."""
    return _expm1(apply("max", x, -20))


def tanh(x: Expr) -> Expr:
    grown = _expm1(_clamp(x + x, -20, 20))
    return grown / (grown + 2)


def sigmoid(x: Expr) -> Expr:
    rounded, excess = _reduced(_clamp(-x, -20, 89))
    return 1 / _fma(excess + 1, _power_of_two(rounded), 1)


def _atanh_curve(square: float) -> float:
    return 2 * (math.atanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _log1p(u: Expr) -> Expr:
    """log(1 + u) = 2 atanh(u / (2 + u)), for u from -1/2 to 1."""
    s = u / (u + 2)
    square = s * s
    return _fma(s * square, _polynomial(square, _fit(_atanh_curve, 0, 1 / 9, 5)), s + s)


def log(x: Expr) -> Expr:
    subnormal = x < float(np.finfo(FLOAT32).tiny)
    bits = _bits(where(subnormal, x * 2.0**MANTISSA_BITS, x))
    # x = m 2^n with m between sqrt(1/2) and sqrt(2).
    n = apply("shr", bits - int(np.float32(math.sqrt(0.5)).view(INT32)), MANTISSA_BITS)
    m = _bits(bits - apply("shl", n, MANTISSA_BITS))
    exponent = cast(where(subnormal, n - MANTISSA_BITS, n), FLOAT32)
    finite = _fma(exponent, LN2_HIGH, _fma(exponent, LN2 - LN2_HIGH, _log1p(m - 1)))
    outside = where(apply("==", x, 0), -math.inf, where(x < 0, math.nan, x))
    return where(apply("and", x > 0, x < math.inf), finite, outside)


def softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + _log1p(exp(-apply("abs", x)))


ERF_CENTRE = 2.5


def _erf_curve(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc(offset: float) -> float:
    return math.log(math.erfc(ERF_CENTRE + offset)) + (ERF_CENTRE + offset) ** 2


def erf(x: Expr) -> Expr:
    size = apply("min", apply("abs", x), 4)
    near = _fma(x, _polynomial(x * x, _fit(_erf_curve, 0, 1, 7)), x)
    slow_part = _polynomial(size - ERF_CENTRE, _fit(_log_erfc, 1 - ERF_CENTRE, 4 - ERF_CENTRE, 10))
    far = 1 - exp(_fma(-size, size, slow_part))
    return where(size < 1, near, where(x < 0, -far, far))


ELEMENTARY: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function for function in (erf, exp, expm1, log, sigmoid, softplus, tanh)
}
