import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.export.rewriting import answers, operators_after, rewritten
from tests.native.graphs import Graph
from tests.native.random_graphs import RandomGraph

END = 2**62


@pytest.fixture
def g():
    return Graph()


def columns(g, x, start, stop, step=1):
    return g.Slice(x, [start], [stop], [1], [step])


def batch_shape(g, x, *rest):
    return g.Concat(g.Shape(x, start=0, end=1), list(rest), axis=0)


def test_constants_near_zero_and_one_are_kept(g):
    x = g.input("x", 3)
    y = g.Mul(g.Reciprocal(g.Sqrt(g.Add(g.Mul(x, x), 1e-8))), 1.000002)
    zeros = {"x": np.zeros((1, 3), np.float32)}
    assert operators_after(g, y, exact=True, feeds=zeros) == "Mul Add Sqrt Reciprocal Mul"


def test_exact_no_ops_go(g):
    x = g.Cast(g.input("x", 3), to=TensorProto.FLOAT)
    x = g.Div(g.Mul(np.ones(3, np.float32), g.Sub(g.Add(0.0, x), 0.0)), 1.0)
    x = columns(g, g.Dropout(g.Clip(x)), 0, END)
    assert operators_after(g, g.Tanh(x), exact=True) == "Tanh"


def test_a_neutral_number_stays_where_it_widens_or_comes_first(g):
    x = g.input("x", 1)
    outputs = [g.Add(x, np.zeros(4, np.float32)), g.Sub(0.0, x), g.Div(1.0, x)]
    assert operators_after(g, outputs, exact=True) == "Add Sub Div"


def test_shape_arithmetic_becomes_one_constant_reshape(g):
    x = g.input("x", 12)
    y = g.Flatten(g.Unsqueeze(g.Reshape(x, [-1, 2, 6]), [1]))
    assert operators_after(g, g.Tanh(g.Reshape(y, [-1, 3, 4])), exact=True) == "Reshape Tanh"


def test_a_time_axis_of_one_comes_and_goes_for_free(g):
    x = g.Transpose(g.Unsqueeze(g.input("x", 4), [1]), perm=[1, 0, 2])
    assert operators_after(g, g.Tanh(g.Gather(x, -1, axis=0)), exact=True) == "Tanh"


def test_transposes_merge(g):
    x = g.Transpose(g.input("x", 3, 3, 3), perm=[0, 3, 1, 2])
    outputs = [g.Tanh(g.Transpose(x, perm=[0, 2, 3, 1])), g.Transpose(x, perm=[0, 1, 3, 2])]
    assert operators_after(g, outputs, exact=True) == "Tanh Transpose"


def test_a_reversal_is_no_no_op(g):
    assert operators_after(g, columns(g, g.input("x", 4), -1, -END, -1), exact=True) == "Slice"


def test_slices_read_from_the_origin(g):
    a, b = g.input("a", 4), g.input("b", 6)
    joined = g.Concat(a, b, axis=-1)
    outputs = [g.Tanh(columns(g, joined, 4, END)), columns(g, columns(g, b, 1, 5), 1, -1)]
    assert operators_after(g, outputs, exact=True) == "Tanh Slice"


def test_concats_flatten_and_rejoin_neighbours(g):
    a, b = g.input("a", 6), g.input("b", 2)
    left, right = g.Split(a, axis=1, num_outputs=2, outputs=2)
    assert operators_after(g, g.Concat(g.Concat(b, left, axis=1), right, b, axis=1), exact=True) == "Concat"


def test_slices_that_share_out_a_tensor_become_one_split(g):
    x = g.input("x", 10)
    assert operators_after(g, [columns(g, x, 6, END), columns(g, x, 0, 2), columns(g, x, 2, 5)], exact=True) == "Split"
    assert operators_after(g, [columns(g, x, 0, 6), columns(g, x, 4, END)], exact=True) == "Slice Slice"


@pytest.mark.parametrize(("bound", "operators"), [(2.0, "Concat Sub Mul Clip"), (1.0, "Sub Mul Clip " * 2 + "Concat")])
def test_the_normalisers_of_dict_keys_become_one(g, bound, operators):
    a = g.Clip(g.Mul(g.Sub(g.input("a", 3), g.weights(3)), g.weights(3)), -2.0, 2.0)
    b = g.Clip(g.Mul(g.Sub(g.input("b", 2), g.weights(1, 2)), 0.7), -bound, bound)
    assert operators_after(g, g.Concat(a, b, axis=1), exact=True) == operators


def test_a_learned_deviation_needs_no_expand(g):
    mean, noise = g.input("mean", 3), g.input("noise", 3)
    deviation = g.Exp(g.Expand(g.weights(1, 3), batch_shape(g, mean, 3)))
    assert operators_after(g, g.Add(mean, g.Mul(deviation, noise))) == "Mul Add"


def test_an_expand_that_sets_the_size_stays(g):
    x = g.input("x", 1)
    assert "Expand" in operators_after(g, g.Add(g.Expand(x, [1, 4]), x), exact=True)


def test_zeros_like_in_a_choice_is_a_number(g):
    x, keep = g.input("x", 3), g.input("keep", 1, dtype="bool")
    assert operators_after(g, g.Where(g.Not(keep), g.ConstantOfShape(g.Shape(x)), x), exact=True) == "Where"


def test_uniform_bounds_become_a_clip(g):
    x = g.input("x", 3)
    uniform = g.Min(g.Max(x, np.full(3, -1, np.float32)), np.full(3, 0.5, np.float32))
    uneven = g.Min(g.Max(x, np.float32([-1, -2, -1])), 0.5)
    assert operators_after(g, [uniform, uneven], exact=True) == "Clip Max Min"


def test_a_choice_between_bools_runs(g):
    y = g.Where(*(g.input(name, 8, dtype="bool") for name in "abc"))
    feeds = g.feeds(4)
    np.testing.assert_array_equal(answers(rewritten(g, y), feeds)[0], np.where(*feeds.values()))


def test_work_on_weights_is_done_once(g):
    first, second = g.Split(g.Transpose(g.weights(300, 1200)), axis=1, num_outputs=2, outputs=2)
    x = g.input("x", 1200)
    assert operators_after(g, [g.MatMul(x, first), g.MatMul(x, second)]) == "MatMul MatMul"


def test_bias_and_batch_normalization_fold_into_the_layer(g):
    x = g.Add(g.MatMul(g.input("x", 5), g.weights(5, 8)), g.weights(8))
    y = g.BatchNormalization(x, g.weights(8), g.weights(8), g.weights(8), 0.1 + g.weights(8) ** 2, epsilon=0.01)
    assert operators_after(g, g.Relu(g.Sub(1.0, y))) == "Gemm Relu"


def test_a_mean_over_quantiles_shrinks_the_layer(g):
    y = g.ReduceMean(g.Reshape(g.linear(g.input("x", 16), 16, 60), [-1, 3, 20]), [2], keepdims=0)
    assert operators_after(g, y) == "Gemm"
    assert sorted(math.prod(weight.dims) for weight in rewritten(g, y).graph.initializer) == [3, 48]


def test_a_duelling_head_is_two_products(g):
    value, advantage = g.linear(g.input("a", 8), 8, 1), g.linear(g.input("b", 8), 8, 4)
    assert operators_after(g, g.Sub(g.Add(value, advantage), g.ReduceMean(advantage, [1]))) == "Gemm Gemm"


def test_unused_columns_are_not_computed(g):
    _, wanted, _ = g.Split(g.linear(g.input("x", 8), 8, 7), [3, 3, 1], axis=1, outputs=3)
    assert operators_after(g, wanted) == "Gemm"


@pytest.mark.parametrize(
    "tail",
    [
        lambda g, y: [g.Mul(y, 2.0), y],
        lambda g, y: g.Mul(y, y),
        lambda g, y: g.Div(1.0, y),
        lambda g, y: g.Add(y, np.float32([0, -np.inf, 0, 0])),
        lambda g, y: g.Sub(y, g.ReduceMean(y, [0])),
        lambda g, y: g.Slice(y, [-1], [-END], [0], [-1]),
        lambda g, y: g.Reshape(y, [-1, 2]),
        lambda g, y: g.Concat(y, y, axis=0),
    ],
    ids=["read twice", "square", "reciprocal", "infinite", "batch mean", "rows reversed", "rows cut", "rows joined"],
)
def test_what_is_not_linear_in_one_row_is_left_alone(g, tail):
    assert operators_after(g, tail(g, g.linear(g.input("x", 4), 4, 4)), exact=True).startswith("Gemm ")


def test_layers_merge_unless_the_first_is_a_bottleneck(g):
    x = g.input("x", 32)
    assert operators_after(g, g.linear(g.linear(x, 32, 64), 64, 4)) == "Gemm"
    assert operators_after(g, g.linear(g.linear(x, 32, 2), 2, 32)) == "Gemm Gemm"


def test_a_normalisers_scale_folds_and_its_mean_does_not(g):
    mean = np.float32([1e4, -3e3, 0.5])
    y = g.linear(g.Div(g.Sub(g.input("x", 3), mean), np.float32([1e-2, 5, 1])), 3, 3)
    assert operators_after(g, y, feeds={"x": mean + g.weights(4, 3, scale=0.01)}) == "Sub Gemm"


def test_the_scale_of_pixels_folds_into_the_convolution(g):
    x = g.Div(g.Cast(g.input("x", 6, 6, 3, dtype="uint8"), to=TensorProto.FLOAT), 255.0)
    y = g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), g.weights(4, 3, 3, 3), g.weights(4), pads=[1] * 4)
    assert operators_after(g, y) == "Cast Transpose Conv"


def test_rules_apply_inside_branches(g):
    x = g.input("x", 3)

    def branch(name, op_type, number):
        constant = helper.make_node("Constant", [], [f"{name}_c"], value=numpy_helper.from_array(np.float32(number)))
        nodes = [constant, helper.make_node(op_type, [x, f"{name}_c"], [name])]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])

    positive = g.Greater(g.ReduceSum(x, keepdims=0), 0.0)
    y = g.If(positive, then_branch=branch("same", "Mul", 1), else_branch=branch("more", "Add", 2))
    for sign in (1, -1):
        assert "If" in operators_after(g, y, 15, exact=True, feeds={"x": np.full((2, 3), sign, np.float32)})


class Shuffled(Graph):
    """Random runs of the operators that the rules look for. A value is a name with the shape of one row."""

    def __init__(self, seed):
        super().__init__(seed)
        values = [(self.input("a", 12), (12,)), (self.input("b", 4, 3), (4, 3))]
        moves = [self._layer] * 2 + [self._reshape, self._transpose, self._cut, self._join, self._pair, self._scale]
        for _ in range(12):
            move = self._pick([*moves, self._mean, self._part])
            values.append(move(*self._pick(values[-2:]), self._pick(values)))
        self.results = [values[-1][0], self._pick(values[2:])[0]]

    def _pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _axis(self, shape):
        """An axis of a row, and its number in the batch, counted from either end."""
        axis = int(self.random.integers(len(shape)))
        return axis, self._pick([axis + 1, axis - len(shape)])

    def _layer(self, x, shape, _):
        width = self._pick([1, 4, 12])
        y = self.linear(self.Flatten(x), math.prod(shape), width)
        return self._pick([self.Identity, self.Identity, self.Tanh])(y), (width,)

    def _reshape(self, x, shape, _):
        size = math.prod(shape)
        first = self._pick([n for n in range(1, size + 1) if size % n == 0])
        new = self._pick([(size,), (first, size // first), (first, 1, size // first)])
        return self.Reshape(x, self._pick([[-1, *new], [0, *new], batch_shape(self, x, *new)])), new

    def _transpose(self, x, shape, _):
        order = self.random.permutation(len(shape)).tolist()
        return self.Transpose(x, perm=[0, *(axis + 1 for axis in order)]), tuple(shape[axis] for axis in order)

    def _cut(self, x, shape, _):
        axis, number = self._axis(shape)
        start = int(self.random.integers(-shape[axis], shape[axis]))
        stop, step = self._pick([(END, 1), (start % shape[axis] + 2, 1), (END, 2), (-END, -1)])
        size = len(range(shape[axis])[start:stop:step])
        return self.Slice(x, [start], [stop], [number], [step]), (*shape[:axis], size, *shape[axis + 1 :])

    def _part(self, x, shape, _):
        axis, number = self._axis(shape)
        if shape[axis] == 1:
            return self.Gather(x, [0], axis=number), shape
        first = int(self.random.integers(1, shape[axis]))
        parts = self.Split(x, [first, shape[axis] - first], axis=number, outputs=2)
        if self._pick([True, False]):
            return self.Concat(*parts[:: self._pick([1, -1])], axis=number), shape
        return parts[0], (*shape[:axis], first, *shape[axis + 1 :])

    def _join(self, x, shape, other):
        y, its = other if other[1][1:] == shape[1:] else (x, shape)
        return self.Concat(x, y, axis=1), (shape[0] + its[0], *shape[1:])

    def _pair(self, x, shape, other):
        y = other[0] if other[1] in (shape, (1,) * len(shape)) else self.ReduceMean(x, [-1])
        return self._pick([self.Add, self.Sub, self.Max])(*[x, y][:: self._pick([1, -1])]), shape

    def _scale(self, x, shape, _):
        factor = self._pick([1.0, 0.5, 1 + self.weights(shape[-1]) ** 2, 1 + self.weights(1, *shape) ** 2])
        return self._pick([self.Add, self.Sub, self.Mul, self.Div])(x, factor), shape

    def _mean(self, x, shape, _):
        axis, number = self._axis(shape)
        keep = len(shape) == 1 or self._pick([True, False])
        y = self._pick([self.ReduceMean, self.ReduceSum])(x, [number], keepdims=int(keep))
        return y, (*shape[:axis], *[1] * keep, *shape[axis + 1 :])


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 1500))])
def test_random_graphs_keep_their_answers(seed):
    graph = RandomGraph(seed) if seed % 6 == 0 else Shuffled(seed)
    operators = operators_after(graph, graph.results, opset=(15, 18)[seed % 5 > 1])
    assert seed % 6 == 0 or len(operators.split()) <= len(graph.nodes)
