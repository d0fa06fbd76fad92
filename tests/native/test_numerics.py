"""The vector functions against float64, and what becomes of NaN and infinity."""

import numpy as np
import pytest
from scipy import special

from tests.native.graphs import Graph, compiled, every_target, numbered

EXACT = {
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Erf": special.erf,
    "Exp": np.exp,
    "Log": np.log,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
}
WIDTH = 37


@every_target
def test_functions_are_within_four_roundings_over_all_of_float32(target):
    graph = Graph()
    x = graph.input("x", WIDTH)
    runner = compiled(graph.step(**{name: getattr(graph, name)(x) for name in EXACT}), target)
    any_bits = graph.random.integers(0, 2**32, WIDTH * 2000, np.uint32).view(np.float32)
    edges = np.resize([0, -0.0, np.inf, -np.inf, np.nan, 1, 88.72, 88.73, -103.9, 1e-45], WIDTH)
    usual = [np.linspace(-end, end, WIDTH * 2000) for end in (5, 110)]
    with np.errstate(all="ignore"):
        values = np.concatenate([any_bits, edges, *usual], dtype=np.float32).reshape(-1, WIDTH)
        for name, found in runner.run({"x": values}).items():
            expected = EXACT[name](values.astype(np.float64)).astype(np.float32)
            limits = np.finfo(np.float32)
            np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=limits.tiny, err_msg=name)
            assert name not in ("Erf", "Sigmoid", "Tanh") or np.nanmax(np.abs(found)) == 1


@every_target
def test_a_nan_reaches_every_result_of_its_row_and_no_other(target):
    graph = Graph(opset=20)
    x = graph.input("x", 150)
    spread = graph.linear(x, 150, 5)
    outputs = [
        graph.linear(graph.Relu(x), 150, 70),  # skips zeros
        *(getattr(graph, name)(spread) for name in ("Relu", "LeakyRelu", "Sign", "HardSigmoid", "Gelu", "Mish")),
        *(getattr(graph, name)(x, [1]) for name in ("ReduceMax", "ReduceMin", "ReduceLogSumExp")),
        graph.Clip(spread, -1.0, 1.0),
        graph.Max(0.0, spread),
        graph.Min(spread, graph.weights(5)),
        graph.Softmax(x),
    ]
    runner = compiled(graph.step(**numbered(outputs)), target)
    for batch, row, column in [(1, 0, 0), (1, 0, 149), (11, 10, 77), (16, 3, 148)]:
        inputs = graph.feeds(batch)
        inputs["x"][row, column] = np.nan
        for name, found in runner.run(inputs).items():
            assert (np.isnan(found) == (np.arange(batch) == row)[:, None]).all(), name


def test_argmax_takes_the_first_nan_and_then_the_first_of_equals():
    graph = Graph()
    runner = compiled(graph.step(y=graph.ArgMax(graph.input("x", 4), axis=1, keepdims=0)))
    rows = np.float32([[1, np.nan, 3, np.nan], [1, 3, 3, 0], [-np.inf] * 4, [0, 1, 2, np.inf]])
    assert runner.run({"x": rows})["y"].tolist() == [1, 1, 0, 3]


def test_a_zero_input_does_not_hide_an_infinite_weight():
    graph = Graph()
    weights = graph.weights(200, 70)
    weights[5, 9] = np.inf
    runner = compiled(graph.step(y=graph.MatMul(graph.Relu(graph.input("x", 200)), weights)))
    assert np.flatnonzero(np.isnan(runner.run({"x": -np.ones((1, 200), np.float32)})["y"])).tolist() == [9]


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_selects_nothing(index):
    graph = Graph()
    n = graph.input("n", 1, dtype="int64")
    outputs = {"row": graph.Gather(graph.weights(3, 2), n), "code": graph.OneHot(n, np.int64(3), np.float32([0, 1]))}
    found = compiled(graph.step(**outputs)).run({"n": np.array([[index]])})
    assert np.isnan(found["row"]).all() and not found["code"].any()


def test_integer_division_never_traps():
    graph = Graph()
    a, b = (graph.input(name, dtype="int64") for name in "ab")
    model = graph.step(y=graph.Div(a, graph.Sub(b, np.int64(5))))
    found = compiled(model).run({"a": np.array([7, -(2**63), 7]), "b": np.array([5, 4, 3])})
    assert found["y"].tolist() == [0, -(2**63), -3]
