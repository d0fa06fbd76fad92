"""Every operator against ONNX Runtime, and the refusal of what is not supported."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper

from policyport.contract.ports import Port
from policyport.native.compiler import build_program
from policyport.native.errors import UnsupportedGraph
from policyport.native.lowering.operators import OPERATORS
from tests.native.graphs import Graph, assert_matches_onnx_runtime, runnable_targets

FLOAT, DOUBLE, INT32, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64
CASES = []


def case(*opsets):
    def register(build):
        CASES.extend(pytest.param(build, opset, id=f"{build.__name__}-{opset}") for opset in opsets or [18])
        return build

    return register


def each(graph, operators, *inputs, **attributes):
    return [getattr(graph, name)(*inputs, **attributes) for name in operators.split()]


@case(20)
def activations(g):
    x = g.Mul(g.input("x", 19), 3.0)
    plain = "Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign Tanh"
    return [
        *each(g, plain, x),
        *each(g, "Celu Elu HardSigmoid LeakyRelu Selu", x, alpha=0.3),
        g.Gelu(x, approximate="tanh"),
        g.PRelu(x, g.weights(19)),
    ]


@case()
def arithmetic(g):
    x, y = g.input("x", 3, 7), g.input("y", 1, 7)
    positive = g.Add(g.Abs(y), 0.5)
    return [
        *each(g, "Ceil Exp Floor Identity Neg Round Sign", x),
        *each(g, "Log Reciprocal Sqrt", positive),
        *each(g, "Add Div Mul Sub", x, positive),
        *each(g, "Max Mean Min Sum", x, y, g.weights(3, 1)),
        *(g.Pow(positive, exponent) for exponent in (2.0, 3.0, 0.5, -0.5, -2.0, 1.7)),
        g.Pow(x, np.int64(2)),
        g.Clip(x, -0.5, 0.25),
        g.Clip(x, "", 0.25),
    ]


@case()
def long_chains(g):
    x = g.input("x", 3)
    for _ in range(40):
        x = g.Tanh(x)
    return [x]


@case()
def logic(g):
    x, flags, n = g.input("x", 21), g.input("flags", 21, dtype="bool"), g.input("n", 21, dtype="int64")
    return [
        *each(g, "Equal Greater GreaterOrEqual Less LessOrEqual", g.Round(x), 0.0),
        *each(g, "Equal Greater GreaterOrEqual Less LessOrEqual", n, np.int64(1)),
        *each(g, "And Or Xor", g.Not(flags), g.Less(x, 0.0)),
        g.Where(flags, x, -1e9),
        g.IsNaN(g.Sqrt(x)),
        g.IsInf(g.Div(1.0, g.Round(x))),
        g.IsInf(g.Div(1.0, g.Round(x)), detect_negative=0),
    ]


@case()
def integers(g):
    n = g.Sub(g.Mul(g.input("n", 5, dtype="int64"), np.int64(7)), np.int64(8))
    divisors = np.array([3, -3, 1, -1, 5])
    return [*each(g, "Add Div Max Min Mod Mul", n, divisors), g.Mod(n, divisors, fmod=1), *each(g, "Abs Neg Sign", n)]


@case()
def casts(g):
    sources = [g.input(dtype, 35, dtype=dtype) for dtype in ("float32", "float64", "uint8", "int64", "bool")]
    return [
        *(g.Cast(x, to=to) for x in sources for to in (FLOAT, DOUBLE, INT64, TensorProto.BOOL)),
        g.Cast(g.Cast(g.Mul(sources[0], 9.0), to=INT32), to=INT64),
        g.Cast(sources[3], to=TensorProto.UINT8),
        g.CastLike(g.Sub(sources[1], g.random.normal(size=35)), sources[0]),
    ]


@case()
def reductions(g):
    x, names = g.input("x", 3, 5, 19), "L1 L2 LogSumExp Max Mean Min Sum SumSquare"
    reducers = " ".join(f"Reduce{name}" for name in names.split())
    return [
        *each(g, reducers, x, [-1]),
        *each(g, reducers, x, [1], keepdims=0),
        *each(g, "ReduceMax ReduceSum", x, [1, 3]),
        g.ReduceProd(x, [2]),
        g.ReduceSum(g.input("n", 9, dtype="int64"), [1]),
    ]


@case(11, 18)
def choices(g):
    x = g.input("x", 4, 37)
    ties = g.Round(x)
    found = [y for axis in (1, -1) for y in each(g, "ArgMax ArgMin", ties, axis=axis, keepdims=0)]
    found += [y for axis in (1, 2) for y in each(g, "Softmax LogSoftmax", x, axis=axis)]
    return found + (each(g, "ArgMax ArgMin", ties, axis=2, select_last_index=1) if g.opset > 11 else [])


@case()
def normalisers(g):
    x, channel = g.input("x", 3, 5, 7), g.weights(3)
    return [
        g.LayerNormalization(x, g.weights(7), g.weights(7)),
        g.LayerNormalization(x, g.weights(5, 7), axis=2, epsilon=0.1),
        g.InstanceNormalization(x, channel, g.weights(3)),
        g.BatchNormalization(x, channel, g.weights(3), g.weights(3), channel**2, epsilon=0.01),
    ]


@case()
def products(g):
    x, y, row = g.input("x", 3, 33), g.input("y", 33, 5), g.input("row", 40)
    return [
        g.MatMul(x, g.weights(33, 21)),
        g.MatMul(x, g.weights(33)),
        g.MatMul(x, y),
        g.MatMul(g.weights(2, 33), y),
        g.MatMul(g.Transpose(y, perm=[0, 2, 1]), g.weights(33, 2)),
        g.Gemm(row, g.weights(40, 3), g.weights(1, 3), alpha=0.5, beta=2.0),
        g.Gemm(g.Transpose(row), g.weights(1, 40), transA=1, transB=1),
    ]


@case()
def convolutions(g):
    x = g.input("x", 4, 9, 11)
    return [
        g.Conv(x, g.weights(5, 4, 3, 3), g.weights(5), pads=[1, 0, 2, 1]),
        g.Conv(x, g.weights(35, 4, 4, 2), strides=[2, 3]),
        g.Conv(x, g.weights(6, 2, 2, 3), group=2, dilations=[2, 1]),
        g.Conv(x, g.weights(3, 4, 4, 4), strides=[2, 2], auto_pad="SAME_UPPER"),
        g.Conv(x, g.weights(3, 4, 2, 2), auto_pad="SAME_LOWER"),
        g.Conv(g.input("line", 3, 20), g.weights(17, 3, 5), strides=[2]),
    ]


@case()
def convolutions_that_share_products_or_skip_zeros(g):
    x, wide = g.input("x", 16, 15, 6), g.Relu(g.input("wide", 5, 7, 33))
    shapes = [(3, 1, 0), (3, 1, 1), (4, 2, 0), (4, 2, 1), (6, 2, 1)]
    return [
        *(g.Conv(x, g.weights(35, 16, n, 3), g.weights(35), strides=[s, 1], pads=[p, 1, p, 0]) for n, s, p in shapes),
        g.Conv(g.Relu(g.Sub(g.Transpose(wide, perm=[0, 3, 1, 2]), 1.5)), g.weights(70, 33, 3, 3), pads=[1] * 4),
    ]


@case()
def pooling(g):
    x, both = g.input("x", 5, 9, 8), "AveragePool MaxPool"
    return [
        *each(g, both, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        *each(g, both, x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
        g.AveragePool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1),
        *each(g, "GlobalAveragePool GlobalMaxPool", x),
    ]


@case()
def layouts(g):
    x = g.input("x", 4, 6)
    batch = g.Shape(x, end=1)
    rows = g.Concat(batch, [2, 6], axis=0)
    return [
        g.Flatten(g.Transpose(x, perm=[0, 2, 1])),
        g.Reshape(x, [0, 3, -1]),
        g.Reshape(g.Tanh(g.Reshape(x, [-1, 3])), g.Concat(batch, [-1], axis=0)),
        g.Squeeze(g.Unsqueeze(x, [0, 2]), [0]),
        g.Slice(x, [1, -1], [99, -99], [1, 2], [2, -2]),
        *g.Split(x, [1, 5], axis=2, outputs=2),
        *g.Split(x, axis=2, num_outputs=3, outputs=3),
        g.Concat(x, g.ConstantOfShape(rows), g.Expand(g.weights(1, 6), rows), g.Neg(x), axis=1),
        g.Tile(x, [1, 2, 3]),
        g.Pad(x, [0, 1, 0, 0, -1, 2], 1.5),
        *(g.Pad(x, [0, 1, 2, 0, 0, 3], mode=mode) for mode in ("edge", "reflect")),
    ]


@case(9)
def attributes_of_old_opsets(g):
    x = g.input("x", 4, 6)
    return [
        g.Clip(x, min=-0.5),
        g.Slice(x, starts=[1], ends=[3], axes=[2]),
        g.Squeeze(g.Unsqueeze(g.ReduceSum(x, axes=[1]), axes=[3]), axes=[1]),
        *g.Split(x, split=[1, 3], axis=1, outputs=2),
        g.Pad(x, pads=[0, 0, 1, 0, 0, 1], value=2.0),
    ]


@case()
def indexing(g):
    x, n = g.input("x", 3, 4), g.Sub(g.input("n", 2, 4, dtype="int64"), np.int64(1))
    return [
        g.Gather(x, [[3, 0], [-1, 1]], axis=2),
        g.Gather(x, np.int64(1), axis=1),
        g.Gather(g.weights(5, 7), n),
        g.GatherElements(x, n, axis=1),
        g.OneHot(n, np.int64(3), np.float32([-1, 2]), axis=1),
    ]


@case()
def recurrence(g):
    x = g.Transpose(g.input("x", 3, 5), perm=[1, 0, 2])
    h, c = (g.Unsqueeze(g.input(name, 7), [0]) for name in "hc")

    def run(operator, gates, *states, **attributes):
        weights = g.weights(1, 7 * gates, 5), g.weights(1, 7 * gates, 7, scale=0.3), g.weights(1, 14 * gates)
        steps, *last = operator(x, *weights, "", *states, hidden_size=7, outputs=2 + (gates == 4), **attributes)
        return [g.Transpose(steps, perm=[2, 0, 1, 3]), *(g.Squeeze(state, [0]) for state in last)]

    return [
        *run(g.LSTM, 4, h, c),
        *run(g.LSTM, 4),
        *run(g.GRU, 3, h),
        *run(g.GRU, 3, h, linear_before_reset=1),
        *run(g.RNN, 1, h),
    ]


@pytest.mark.parametrize("target", runnable_targets()[:2], ids=lambda target: target.unit.name)
@pytest.mark.parametrize(("build", "opset"), CASES)
def test_operators_agree_with_onnx_runtime(build, opset, target):
    graph = Graph(opset=opset)
    assert_matches_onnx_runtime(graph, build(graph), target)


def test_every_operator_has_a_case():
    graph = Graph()
    for build, _ in (entry.values for entry in CASES):
        build(graph)
    assert {node.op_type for node in graph.nodes} >= set(OPERATORS)


def passing(x):
    """A branch that reads a value of the graph around it."""
    return helper.make_graph([helper.make_node("Identity", [x], ["z"])], "branch", [], [ValueInfoProto(name="z")])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.Hardmax(x), "Hardmax .*not supported"),
        (lambda g, x: g.Add(x, g.RandomNormal(shape=[4])), "RandomNormal"),
        (lambda g, x: g.Relu(x, domain="com.example"), "Relu .*not supported"),
        (lambda g, x: g.Elu(x, beta=2.0), "Elu .*beta"),
        (lambda g, x: g.If(np.True_, then_branch=passing(x), else_branch=passing(x)), "If .*not supported"),
        (lambda g, x: g.Add(x, g.Unheard(1.0)), "Unheard .*cannot be evaluated"),
        (lambda g, x: g.Add(x, g.SequenceAt(g.SequenceConstruct(1.0), np.int64(0))), "SequenceConstruct"),
        (lambda g, x: g.Sign(g.Cast(x, to=TensorProto.UINT8)), "Sign"),
        (lambda g, x: g.Pow(x, x), "Pow .*exponent"),
        (lambda g, x: g.Cast(g.Cast(x, to=TensorProto.FLOAT16), to=FLOAT), "float16"),
        (lambda g, x: g.Sub(x, g.ReduceMean(x, [0])), "ReduceMean .*across the batch"),
        (lambda g, x: g.Softmax(x, axis=0), "Softmax .*across the batch"),
        (lambda g, x: g.MatMul(g.MatMul(x, g.Transpose(x)), x), "MatMul .*across the batch"),
        (lambda g, x: g.Reshape(g.Transpose(x), [-1, 4]), "Reshape .*across the batch"),
        (lambda g, x: g.Slice(x, [-1], [-(2**62)], [0], [-1]), "Slice .*across the batch"),
        (lambda g, x: g.Div(x, g.Cast(g.Shape(x, end=1), to=FLOAT)), "Div .*across the batch"),
        (lambda g, x: g.Div(x, g.Cast(g.Size(x), to=FLOAT)), "Size"),
        (lambda g, x: g.Gather(x, [0, 1]), "Gather .*across the batch"),
        (lambda g, x: g.Gather(x, [0, 1, 2, 4], axis=1), "Gather .*out of bounds"),
        (lambda g, x: g.Concat(x, x, axis=1), r"not the step that it describes"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_name(build, message):
    graph = Graph()
    model = graph.model(y=build(graph, graph.input("x", 4))).SerializeToString()
    with pytest.raises(UnsupportedGraph, match=message):
        build_program(model, graph.inputs, [Port(name="y", dtype="float32", shape=(4,))])


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs/native.md").read_text("utf-8")
    assert set(re.findall(r"\w+", manual)) >= set(OPERATORS)
