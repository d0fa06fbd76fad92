"""Each rewrite changes the kernels as it says, where it may, and the answers stay those of ONNX Runtime."""

import numpy as np
import pytest

from policyport.native import rewrites
from policyport.native.expressions import Product
from policyport.native.lowering.graph import lower_graph
from tests.native.graphs import Graph, assert_matches_onnx_runtime, numbered


@pytest.fixture
def graph():
    return Graph()


def kernels_after(graph, outputs, *chosen):
    assert_matches_onnx_runtime(graph, outputs)
    program, _ = lower_graph(graph.model(**numbered(outputs)), list(numbered(outputs)))
    for rewrite in chosen:
        program = rewrite(program)
    return program.kernels


def kinds(kernels):
    return " ".join(type(kernel).__name__ for kernel in kernels)


def test_remove_unused_drops_the_sequence_that_a_cell_returns_beside_its_state(graph):
    x = graph.Unsqueeze(graph.input("x", 3), [0])
    _, last = graph.RNN(x, graph.weights(1, 2, 3), graph.weights(1, 2, 2), hidden_size=2, outputs=2)
    y = graph.Squeeze(last, [0])
    assert len(kernels_after(graph, y, rewrites.remove_unused)) == len(kernels_after(graph, y)) - 1


def test_merge_additions_makes_one_kernel_of_two_products_and_a_bias(graph):
    y = graph.linear(graph.input("x", 5), 5, 7, onto=graph.linear(graph.input("h", 3), 3, 7))
    dense, _ = kernels_after(graph, y, rewrites.merge_additions)
    assert len(dense.terms) == 2 and dense.bias.all()


def test_merge_additions_leaves_a_shared_product_and_a_bias_that_varies_by_position(graph):
    x = graph.input("x", 2, 5)
    shared, other = (graph.MatMul(x, graph.weights(5, 7)) for _ in range(2))
    outputs = [graph.Add(shared, graph.weights(7)), shared, graph.Add(other, graph.weights(2, 7))]
    assert kinds(kernels_after(graph, outputs, rewrites.merge_additions)) == kinds(kernels_after(graph, outputs))


def test_inline_maps_makes_one_loop_of_a_chain(graph):
    y = graph.ReduceSum(graph.Tanh(graph.Mul(graph.Sub(graph.input("x", 9), 1.0), 2.0)), [1])
    assert kinds(kernels_after(graph, y, rewrites.inline_maps)) == "Reduce Map"


def test_inline_maps_repeats_no_arithmetic(graph):
    shared = graph.Exp(graph.input("x", 9))
    outputs = [graph.Neg(shared), graph.Abs(shared)]
    assert kinds(kernels_after(graph, outputs, rewrites.inline_maps)) == "Map Map Map"


def test_fuse_epilogues_applies_the_activation_in_the_product(graph):
    y = graph.Mul(graph.Tanh(graph.MatMul(graph.input("x", 5), graph.weights(5, 7))), graph.weights(7))
    [dense] = kernels_after(graph, y, rewrites.inline_maps, rewrites.fuse_epilogues)
    assert not isinstance(dense.epilogue, Product)


def test_fuse_epilogues_leaves_a_map_that_reads_something_else_too(graph):
    x = graph.input("x", 5)
    y = graph.Mul(graph.MatMul(x, graph.weights(5, 5)), x)
    assert kinds(kernels_after(graph, y, rewrites.inline_maps, rewrites.fuse_epilogues)) == "Dense Map"


def test_write_in_place_needs_no_copy_for_a_concatenation(graph):
    x = graph.input("x", 5)
    y = graph.Concat(graph.MatMul(x, graph.weights(5, 3)), graph.ReduceMax(x, [1]), axis=1)
    assert kinds(kernels_after(graph, y, rewrites.write_in_place)) == "Dense Reduce"


def test_write_in_place_copies_a_value_that_two_ports_return(graph):
    y = graph.Exp(graph.input("x", 5))
    assert kinds(kernels_after(graph, [y, y], rewrites.write_in_place)) == "Map Map"


@pytest.mark.parametrize(("activation", "sparse"), [("Relu", True), ("Tanh", False), ("LeakyRelu", False)])
def test_mark_sparse_marks_what_follows_a_relu(graph, activation, sparse):
    y = graph.mlp(graph.input("x", 5), [5, 133, 77], activation)
    first, second = kernels_after(graph, y, rewrites.optimise)
    assert [first.terms[0].sparse, second.terms[0].sparse] == [False, sparse]


def test_a_large_layer_reads_a_feature_map_by_channel_and_skips_its_zeros(graph):
    image = graph.Relu(graph.Conv(graph.input("x", 2, 12, 12), graph.weights(33, 2, 3, 3)))
    y = graph.linear(graph.Flatten(image), 3300, 170)
    [term] = kernels_after(graph, y, rewrites.optimise)[-1].terms
    assert term.sparse and (np.diff(term.source.index) == 1).all()


def test_mark_sparse_sees_through_pooling(graph):
    image = graph.Relu(graph.Conv(graph.input("x", 2, 6, 6), graph.weights(5, 2, 3, 3)))
    pooled = graph.MaxPool(image, kernel_shape=[2, 2])
    assert kernels_after(graph, graph.linear(graph.Flatten(pooled), 45, 3), rewrites.optimise)[-1].terms[0].sparse


@pytest.mark.parametrize("fill", [-1, 1])
def test_skipping_zeros_works_with_none_and_with_all(graph, fill):
    y = graph.linear(graph.Relu(graph.input("x", 133)), 133, 77)
    assert_matches_onnx_runtime(graph, y, feeds={"x": np.full((1, 133), fill, np.float32)})
