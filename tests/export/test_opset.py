import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from policyport.contract.errors import ExportError
from policyport.export.onnx import fitted
from tests.export.rewriting import answers, model_of, operators_after, rewritten
from tests.native.graphs import Graph

REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]


def by_the_standard(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(("axis", "shape", "bias"), [(-1, (6,), True), (1, (2, 3, 6), False), (-2, (3, 6), True)])
def test_layer_normalization(axis, shape, bias):
    g = Graph()
    weights = [g.weights(*shape) for _ in range(1 + bias)]
    outputs = g.LayerNormalization(g.input("x", 2, 3, 6), *weights, axis=axis, epsilon=0.02, outputs=3)
    assert "LayerNormalization" not in operators_after(g, outputs, 16)
    assert operators_after(g, outputs[0], 17) == "LayerNormalization"


def test_layer_normalization_keeps_its_digits_beside_a_large_mean():
    g = Graph()
    y = g.LayerNormalization(g.input("x", 4), np.ones(4, np.float32))
    found = answers(rewritten(g, y, 15), {"x": np.float32([[4095, 4097, 4095, 4097]])})[0]
    np.testing.assert_allclose(found, [[-1, 1, -1, 1]], atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "since", "attributes"),
    [("Mish", 18, {}), ("Gelu", 20, {}), ("Gelu", 20, {"approximate": "tanh"}), ("Swish", 24, {"alpha": 1.7})],
)
def test_activations(op_type, since, attributes):
    g = Graph(opset=since)
    y = getattr(g, op_type)(g.input("x", 1), **attributes)
    for x in (np.linspace(-6, 6, 49), [-50, -20, 20, 50]):
        feeds = {"x": np.float32(x)[:, None]}
        assert op_type not in operators_after(g, y, since - 1, feeds=feeds, reference=by_the_standard)


@pytest.mark.parametrize("opset", [15, 18])
def test_rms_and_group_normalization(opset):
    g = Graph(opset=23)
    x = g.input("x", 6, 3, 2)
    outputs = [
        g.RMSNormalization(x, g.weights(3, 2), axis=2, epsilon=0.1),
        g.GroupNormalization(x, g.weights(6), g.weights(6), num_groups=2, epsilon=0.1),
    ]
    operators = operators_after(g, outputs, opset, reference=by_the_standard)
    assert "RMS" not in operators and "Group" not in operators


@pytest.mark.parametrize("width", [6, 7])
def test_split_into_a_number_of_parts(width):
    g = Graph()
    parts = g.Split(g.input("x", width), axis=-1, num_outputs=3, outputs=3)
    assert operators_after(g, parts, 17, exact=True) == "Split"


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_axes(name):
    g = Graph()
    x, reduce = g.Sigmoid(g.input("x", 3, 4)), getattr(g, f"Reduce{name}")
    operators_after(g, [reduce(x, [-1], keepdims=0), reduce(x, [1, 2]), reduce(x)], 17)


def test_pad_with_axes():
    g = Graph()
    x = g.input("x", 3, 4)
    outputs = [g.Pad(x, [1, 2], 0.5, [-1]), g.Pad(x, [0, 1, 1, 0, 1, 1], mode="edge")]
    assert operators_after(g, outputs, 17, exact=True) == "Pad Pad"


def test_attributes_at_their_defaults_are_dropped():
    g = Graph(opset=21)
    x = g.Cast(g.input("x", 2, 4, 4, dtype="uint8"), to=TensorProto.FLOAT, saturate=1)
    x = g.AveragePool(x, kernel_shape=[2, 2], dilations=[1, 1])
    y = g.Resize(x, "", np.float32([1, 1, 2, 2]), antialias=0, keep_aspect_ratio_policy="stretch")
    assert operators_after(g, y, 15, exact=True) == "Cast AveragePool Resize"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 2]), r"AveragePool with dilations.*opset 19"),
        (lambda g, x: g.Pad(x, [0, 0, 1, 1] * 2, mode="wrap"), "Pad with mode=wrap needs opset 19"),
        (lambda g, x: g.GridSample(x, g.input("grid", 3, 3, 2)), "GridSample needs opset 20"),
        (lambda g, x: g.ReduceMean(x, g.input("axes", dtype="int64")), "ReduceMean with the input axes needs opset 18"),
        (lambda g, x: g.BitwiseNot(g.Cast(x, to=TensorProto.INT64)), "BitwiseNot needs opset 18.*Use --opset 18"),
        (lambda g, x: g.Attention(x, x, x), "Attention needs opset 23, and cannot be lowered to 17"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(build, message):
    g = Graph(opset=23)
    with pytest.raises(ExportError, match=message):
        rewritten(g, build(g, g.input("x", 2, 4, 4)), 17)


@pytest.mark.parametrize("opset", [15, 18, 23])
def test_an_old_file_is_raised(opset):
    g = Graph(opset=9)
    x = g.Clip(g.Unsqueeze(g.mlp(g.input("x", 4), [4, 8, 6]), axes=[1]), min=-0.5, max=0.5)
    # Before opset 13, Softmax flattens every axis from `axis` on.
    x = g.Softmax(g.Concat(*g.Split(x, axis=2, split=[3, 3], outputs=2), axis=1), axis=1)
    y = g.Slice(g.ReduceSum(x, axes=[1], keepdims=0), starts=[1], ends=[3], axes=[1])
    operators_after(g, [y, g.ReduceMean(x, axes=[2])], opset)


def test_the_standard_domain_may_have_its_other_name():
    g = Graph(opset=13)
    model = model_of(g, g.Tanh(g.input("x", 2)))
    model.opset_import[0].domain = "ai.onnx"
    assert fitted(ir.from_proto(model), 15).opset_imports == {"": 15}
