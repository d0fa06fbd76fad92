"""Matrix products."""

from __future__ import annotations

from policyport.native.expressions import FLOAT32
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace


def matmul(trace: Trace, a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 1:
        return matmul(trace, a, b.with_axis(1)).sliced(-1, 0)
    if b.is_constant and b.rank == 2 and a.dtype == b.dtype == FLOAT32:
        return trace.dense(a, b.value)
    if a.rank == 1:
        return matmul(trace, a.with_axis(0), b).sliced(-2, 0)
    products = trace.map(lambda x, y: x * y, a.with_axis(-1), b.with_axis(-3))
    return trace.reduce("add", products, [-2], keep=False)


def gemm(
    trace: Trace,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else trace.map(lambda value: factor * value, x)

    a, b = (x.transposed([1, 0]) if flip else x for x, flip in ((a, trans_a), (b, trans_b)))
    product = scaled(matmul(trace, a, b), alpha)
    if c is None or beta == 0:
        return product
    return trace.map(lambda x, y: x + y, product, scaled(c, beta))
