"""The supported operators.

An entry takes the trace, the node's inputs by position and its attributes as keywords in
snake_case. An attribute that it does not name is refused, never ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from policyport.native.expressions import Expr, cast
from policyport.native.lowering import convolution, indexing, layout, products, recurrent, reductions, windows
from policyport.native.lowering.elementwise import FORMULAS, Formula
from policyport.native.lowering.reductions import folding, reduction, square
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace

Operator = Callable[..., Tensor | Sequence[Tensor]]


def _elementwise(formula: Formula) -> Operator:
    def lower(trace: Trace, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        def with_gaps(*given: Expr) -> Expr:
            rest = iter(given)
            return formula(*(next(rest) if x else None for x in inputs), **attributes)

        return trace.map(with_gaps, *filter(None, inputs))

    return lower


def _global_pool(reducer: reductions.Reducer) -> Operator:
    return lambda trace, x: reducer(trace, x, range(2, x.rank))


OPERATORS: dict[str, Operator] = {
    **{name: _elementwise(formula) for name, formula in FORMULAS.items()},
    "ArgMax": reductions.arg_extreme("argmax"),
    "ArgMin": reductions.arg_extreme("argmin"),
    "AveragePool": windows.average_pool,
    "BatchNormalization": reductions.batch_normalization,
    "CastLike": lambda trace, x, model: trace.map(lambda value: cast(value, model.dtype), x),
    "Concat": layout.concat,
    "ConstantOfShape": layout.constant_of_shape,
    "Conv": convolution.conv,
    "Expand": layout.expand,
    "Flatten": layout.flatten,
    "GRU": recurrent.gru,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "Gemm": products.gemm,
    "GlobalAveragePool": _global_pool(reductions.mean),
    "GlobalMaxPool": _global_pool(folding("max")),
    "Identity": layout.identity,
    "InstanceNormalization": reductions.instance_normalization,
    "LSTM": recurrent.lstm,
    "LayerNormalization": reductions.layer_normalization,
    "LogSoftmax": partial(reductions.softmax, log=True),
    "MatMul": products.matmul,
    "MaxPool": windows.max_pool,
    "OneHot": indexing.one_hot,
    "Pad": layout.pad,
    "RNN": recurrent.rnn,
    "ReduceL1": reduction(folding("add", before=FORMULAS["Abs"])),
    "ReduceL2": reduction(folding("add", before=square, after=FORMULAS["Sqrt"])),
    "ReduceLogSumExp": reduction(reductions.log_sum_exp),
    "ReduceMax": reduction(folding("max")),
    "ReduceMean": reduction(reductions.mean),
    "ReduceMin": reduction(folding("min")),
    "ReduceProd": reduction(folding("mul")),
    "ReduceSum": reduction(folding("add")),
    "ReduceSumSquare": reduction(folding("add", before=square)),
    "Reshape": layout.reshape,
    "Shape": layout.shape,
    "Slice": layout.slice_,
    "Softmax": reductions.softmax,
    "Split": layout.split,
    "Squeeze": layout.squeeze,
    "Tile": layout.tile,
    "Transpose": layout.transpose,
    "Unsqueeze": layout.unsqueeze,
}

# The inputs that may hold the batch size: it is no data there, only a part of a shape.
SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Slice": 2, "Tile": 1}
