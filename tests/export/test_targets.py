import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from policyport.contract.errors import ExportError, InputError
from policyport.export.onnx import fitted
from policyport.export.onnx_passes.recurrent import unroll
from policyport.export.onnx_passes.rules import rewrite
from policyport.export.targets import TARGETS, validate
from tests.export.rewriting import answers, model_of, operators_after, rewritten
from tests.native.graphs import Graph


@pytest.fixture
def g():
    return Graph()


def fitted_for(target, g, outputs, **options):
    return operators_after(g, outputs, validate(None, target), target, **options)


@pytest.mark.parametrize(
    ("opset", "target", "written"),
    [(None, None, 18), (15, None, 15), (None, "unity", 15), (16, "onnxruntime-1.11", 16), (21, "web", 21)],
)
def test_the_opset_to_write(opset, target, written):
    assert validate(opset, target) == written


@pytest.mark.parametrize(
    ("opset", "target", "message"),
    [
        (14, None, "from 15 to 23"),
        (99, "web", "from 15 to 23"),
        ("17", None, "Opset '17'"),
        (None, "godot", "Unknown target 'godot'.*unity"),
        (17, "unity", "unity takes opsets up to 15, not 17"),
    ],
)
def test_a_bad_request_is_refused(opset, target, message):
    with pytest.raises(InputError, match=message):
        validate(opset, target)


def test_validating_loads_no_heavy_library():
    code = "import sys, policyport.export.targets; sys.exit(bool({'torch', 'onnx', 'onnx_ir'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_limits_name_real_operators_and_attributes(target):
    for op_type in target.lacks.union(target.ranks, *target.lacks_for.values()):
        assert onnx.defs.has(op_type)
    for op_type, attributes in target.attributes.items():
        assert set(attributes) <= set(onnx.defs.get_schema(op_type).attributes)


def recurrent(g, op_type, steps=1, given=True, **attributes):
    rows, directions = 5 * {"GRU": 3, "RNN": 1}[op_type], 1 + (attributes.get("direction") == "bidirectional")
    x = g.Transpose(g.input("x", steps, 4), perm=[1, 0, 2])
    weights = [g.weights(directions, rows, width, scale=0.5) for width in (4, 5)]
    extra = [g.weights(1, 2 * rows), "", g.Unsqueeze(g.input("h", 5), [0])] if given else []
    return getattr(g, op_type)(x, *weights, *extra, hidden_size=5, outputs=2, **attributes)


@pytest.mark.parametrize(("steps", "given"), [(1, True), (3, True), (1, False), (2, False)])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {}), ("RNN", {"activations": ["Relu"]})],
)
def test_unity_gets_recurrent_layers_as_gates(g, op_type, attributes, steps, given):
    assert op_type not in fitted_for("unity", g, recurrent(g, op_type, steps, given, **attributes))


def test_an_lstm_unrolls_too(g):
    x, starts = g.input("x", 2, 4), [g.Unsqueeze(g.input(name, 5), [0]) for name in "hc"]
    weights = [g.weights(1, 20, 4), g.weights(1, 20, 5), g.weights(1, 40)]
    before = model_of(g, g.LSTM(g.Transpose(x, perm=[1, 0, 2]), *weights, "", *starts, hidden_size=5, outputs=3))
    after, feeds = fitted(ir.from_proto(before), 18), g.feeds(3)
    assert rewrite(after.graph, lambda node: [unroll] if node.op_type == "LSTM" else [])
    for found, wanted in zip(answers(ir.to_proto(fitted(after, 18)), feeds), answers(before, feeds), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-6)


def test_other_targets_keep_recurrent_layers(g):
    assert "GRU" in fitted_for("tensorrt", g, recurrent(g, "GRU"))


@pytest.mark.parametrize("target", ["unity", "tensorrt"])
def test_inner_float64_is_narrowed(g, target):
    wide = g.Div(g.Sub(g.Cast(g.input("x", 3), to=TensorProto.DOUBLE), np.array([0.1, 2, -3])), np.array([3.0, 1, 7]))
    assert fitted_for(target, g, g.Cast(g.Tanh(wide), to=TensorProto.FLOAT)) == "Sub Div Tanh"


def test_tensorrt_gets_images_cast_first(g):
    joined = g.Concat(g.input("a", 4, 4, 3, dtype="uint8"), g.input("b", 4, 4, 1, dtype="uint8"), axis=3)
    y = g.Cast(g.Transpose(joined, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    assert fitted_for("tensorrt", g, y, exact=True) == "Cast Cast Concat Transpose"


def test_integers_are_bounded_by_max_and_min(g):
    x = g.Sub(g.input("x", 6, dtype="int64"), 1)
    assert fitted_for("tensorrt", g, g.Clip(x, 0, 0), exact=True) == "Sub Max Min"
    assert fitted_for("onnxruntime-1.11", g, g.Relu(x), exact=True) == "Sub Max"


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
def test_tensorrt_pools_in_two_dimensions(g, op_type):
    counted = {"count_include_pad": 1} if op_type == "AveragePool" else {}
    y = getattr(g, op_type)(g.input("x", 2, 9), kernel_shape=[3], strides=[2], pads=[1, 2], **counted)
    assert fitted_for("tensorrt", g, y).endswith(f"Unsqueeze {op_type} Squeeze")


def test_unity_gets_counted_padding_as_zeros(g):
    y = g.AveragePool(g.input("x", 2, 6, 5), kernel_shape=[3, 3], pads=[1, 0, 2, 1], count_include_pad=1)
    assert fitted_for("unity", g, y) == "Pad AveragePool"


@pytest.mark.parametrize("p", [1, 2])
def test_unity_normalises_by_a_reduction(g, p):
    y = g.LpNormalization(g.input("x", 3), p=p)
    assert fitted_for("unity", g, y, feeds={"x": np.float32([[0, 0, 0], [1, -2, 3]])}) == f"ReduceL{p} Max Div"


def branches(g, x):
    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, [x], [op_type])], op_type, [], [result])

    return g.If(g.Greater(g.ReduceSum(x, keepdims=0), 0.0), then_branch=branch("Tanh"), else_branch=branch("Relu"))


@pytest.mark.parametrize(
    ("target", "build", "message"),
    [
        ("unity", lambda g: branches(g, g.input("x", 2)), "the operator If"),
        ("unity", lambda g: recurrent(g, "GRU", given=False, direction="bidirectional"), "the operator GRU"),
        ("unity", lambda g: g.MaxPool(g.input("x", 1, 5, 5), kernel_shape=[2, 2], ceil_mode=1), "with ceil_mode=1"),
        ("unity", lambda g: g.Tanh(g.input("x", *[2] * 8)), "Tanh on 9 axes"),
        ("tensorrt", lambda g: g.Det(g.input("x", 2, 2)), "the operator Det"),
        ("tensorrt", lambda g: g.Max(g.input("x", 2, dtype="uint8"), np.uint8(3)), "Max on uint8 values"),
        ("onnxruntime-1.11", lambda g: g.ArgMax(g.input("x", 2, dtype="int64")), "ArgMax on int64 values"),
    ],
)
def test_what_a_target_cannot_take_is_refused_by_name(g, target, build, message):
    with pytest.raises(ExportError, match=f"The target {target} cannot take .*{message}"):
        rewritten(g, build(g), validate(None, target), target)
