"""Rules that fold linear work into the weights of the layer beside it. New weights are computed in float64.

A shift in front of a layer is never folded: a normaliser's large mean would cancel inside the sum, losing digits.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from policyport.contract.ports import Array
from policyport.export.onnx_passes.arithmetic import uniform_operand
from policyport.export.onnx_passes.layout import RESHAPES, span
from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Table,
    constant,
    dims,
    is_set,
    made_by,
    operand,
    optional,
    used_once,
)

# The inputs of each operator that may vary while its result stays linear in them. For Mul, only one may.
_LINEAR_IN: dict[str, slice] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Concat"), slice(None)),
    **dict.fromkeys(
        ("Div", "Neg", "BatchNormalization", "Slice", "Gather", "ReduceMean", "ReduceSum", *RESHAPES), slice(1)
    ),
}
# At batch 1 a node costs ONNX Runtime as much as thousands of weights, so removing one may add this many.
_WEIGHTS_PER_NODE = 512
# No more nodes than this are folded at once, which bounds the search.
_MAX_NODES = 16


class Layer(NamedTuple):
    """x @ weights + bias."""

    x: ir.Value
    weights: Array
    bias: Array


def _layer(node: ir.Node) -> Layer | None:
    """A Gemm or MatMul of rows with constant float32 weights and bias."""
    if node.domain or node.op_type not in ("Gemm", "MatMul") or is_set(node, "transA"):
        return None
    weights, shape = constant(node.inputs[1]), dims(node.inputs[0])
    bias = np.zeros(1, np.float32) if optional(node, 2) is None else constant(node.inputs[2])
    if weights is None or bias is None or shape is None or len(shape) != 2 or weights.ndim != 2:
        return None
    if weights.dtype != np.float32 or bias.shape[:-1] not in ((), (1,)):
        return None
    if node.attributes.get_float("alpha", 1.0) != 1 or node.attributes.get_float("beta", 1.0) != 1:
        return None
    return Layer(operand(node), weights.T if is_set(node, "transB") else weights, bias.ravel())


def _emit(build: Builder, layers: list[tuple[ir.Value, Array]], bias: Array) -> ir.Value | None:
    """The sum of these products and the bias, unless a weight is out of float32's range."""
    with np.errstate(over="ignore"):
        matrices, bias = [weights.T.astype(np.float32) for _, weights in layers], bias.astype(np.float32)
    if not all(np.isfinite(array).all() for array in (*matrices, bias)):
        return None
    total = build.array(bias)
    for (x, _), matrix in zip(layers, matrices, strict=True):
        total = build("Gemm", x, build.array(matrix), total, transB=1)
    return total


def fold_into_earlier_layers(node: ir.Node, build: Builder) -> Replacement:
    """Layers and the linear work after them become one Gemm for each input.

    That covers a bias, batch normalisation, unused columns, a mean over quantiles and a duelling head.
    """
    shape = dims(node.outputs[0])
    region = _linear_region(node) if shape is not None and len(shape) == 2 else None
    if region is None:
        return None
    layers, steps = region
    heights = {layer.x: len(layer.weights) for layer in layers.values()}
    assert shape is not None and shape[1] is not None
    added = sum(heights.values()) * shape[1] - sum(layer.weights.size for layer in layers.values())
    if added > _WEIGHTS_PER_NODE * (len(layers) + len(steps) - len(heights)):
        return None

    # Row 0 is the answer to zeros, and each further row the answer to a one in a single input feature.
    ends = dict(zip(heights, 1 + np.cumsum(list(heights.values())), strict=True))
    rows = {x: slice(ends[x] - heights[x], ends[x]) for x in heights}
    answers: dict[ir.Value, Array] = {}
    for value, layer in layers.items():
        answers[value] = np.zeros((1 + sum(heights.values()), layer.weights.shape[1])) + layer.bias
        answers[value][rows[layer.x]] += layer.weights
    for step in steps:
        answers[step.outputs[0]] = _evaluate(step, answers, build.opset)
    result = answers[node.outputs[0]]
    with np.errstate(invalid="ignore"):
        return _emit(build, [(x, result[rows[x]] - result[0]) for x in heights], result[0])


def _linear_region(last: ir.Node) -> tuple[dict[ir.Value, Layer], list[ir.Node]] | None:
    """The layers behind `last` and the nodes from there on, in order, if nothing else reads their results."""
    layers: dict[ir.Value, Layer] = {}
    steps: list[ir.Node] = []
    seen: set[ir.Node] = set()

    def visit(node: ir.Node | None) -> bool:
        if node is None or node in seen:
            return node is not None
        seen.add(node)
        if len(seen) > _MAX_NODES or node.graph is not last.graph or not _holds_rows(node.outputs[0]):
            return False
        if (layer := _layer(node)) is not None:
            layers[node.outputs[0]] = layer
            return True
        varying = [value for value in node.inputs if value is not None and constant(value) is None]
        if not _is_linear(node, varying) or not all(visit(value.producer()) for value in varying):
            return False
        steps.append(node)
        return True

    if not visit(last):
        return None
    inner = [node.outputs[0] for node in seen if node is not last]
    if any(value.is_graph_output() or not seen.issuperset(value.consumers()) for value in inner):
        return None
    return None if any(layer.x.producer() in seen for layer in layers.values()) else (layers, steps)


def _holds_rows(value: ir.Value) -> bool:
    shape = dims(value)
    return shape is not None and shape[:1] == (None,) and None not in shape[1:]


def _is_linear(node: ir.Node, varying: list[ir.Value]) -> bool:
    """Whether each row of the result is linear in the same row of the `varying` inputs, and reads no other."""
    if node.domain or node.op_type not in _LINEAR_IN or len(node.outputs) != 1 or not varying:
        return False
    allowed = node.inputs[_LINEAR_IN[node.op_type]]
    if sum(value in varying for value in allowed) != len(varying) or not all(map(_holds_rows, varying)):
        return False
    before, after = (dims(value) or () for value in (varying[0], node.outputs[0]))
    if node.op_type in ("Add", "Sub", "Mul", "Div"):
        same_rank = all(len(dims(value) or ()) == len(after) for value in varying)
        return same_rank and (len(varying) == 1 or node.op_type in ("Add", "Sub"))
    if node.op_type in RESHAPES:
        return bool(np.prod(np.array(before[1:])) == np.prod(np.array(after[1:])))
    if node.op_type == "Concat":
        return len(varying) == len(node.inputs) and node.attributes["axis"].as_int() % len(after) != 0
    if node.op_type == "Slice":
        return span(node.outputs[0]) is not None
    return not is_set(node, "training_mode")


def _evaluate(node: ir.Node, answers: dict[ir.Value, Array], opset: int) -> Array:
    if node.op_type in RESHAPES:
        return answers[operand(node)].reshape([size or -1 for size in dims(node.outputs[0]) or ()])
    inputs = {}
    for value in filter(None, node.inputs):
        array = np.asarray(answers[value] if value in answers else constant(value))
        inputs[str(value.name)] = array.astype(np.float64) if array.dtype == np.float32 else array
    with np.errstate(all="ignore"):
        (result,) = ReferenceEvaluator(ir.to_proto(node), opsets={"": opset}).run(None, inputs)
    return np.asarray(result)


def merge_layers(node: ir.Node, build: Builder) -> Replacement:
    """Two layers with no activation between, unless the first is a bottleneck."""
    second, earlier = _layer(node), operand(node).producer()
    first = None if earlier is None or not used_once(operand(node)) else _layer(earlier)
    if first is None or second is None:
        return None
    if len(first.weights) * second.weights.shape[1] > first.weights.size + second.weights.size:
        return None
    weights = second.weights.astype(np.float64)
    bias = np.broadcast_to(first.bias, len(weights)) @ weights + second.bias
    return _emit(build, [(first.x, first.weights @ weights)], bias)


def fold_input_scale(node: ir.Node, build: Builder) -> Replacement:
    """A constant factor in front of a layer: a normaliser's deviation, or the 255 of pixels."""
    scaling = made_by(node.inputs[0], "Mul", "Div")
    weights = constant(node.inputs[1])
    if scaling is None or weights is None or weights.dtype != np.float32 or not used_once(operand(node)):
        return None
    per_feature = constant(scaling.inputs[1])
    factors: Array
    if (uniform := uniform_operand(scaling)) is not None:
        source, factors = uniform[0], np.array(uniform[1])
    elif per_feature is not None and _is_per_feature(node, operand(scaling), per_feature):
        across = is_set(node, "transB")
        source, factors = operand(scaling), per_feature.reshape((1, -1) if across else (-1, 1)).astype(np.float64)
    else:
        return None
    with np.errstate(all="ignore"):
        scaled = (weights * (factors if scaling.op_type == "Mul" else 1 / factors)).astype(np.float32)
    vanished = (np.abs(scaled) < np.finfo(np.float32).tiny) & (np.abs(weights) > np.finfo(np.float32).eps)
    if not np.isfinite(scaled).all() or vanished.any():
        return None
    return build.again(node, source, build.array(scaled), *node.inputs[2:])


def scale_last(node: ir.Node, build: Builder) -> Replacement:
    """A single factor moves past a Transpose or Reshape, towards the layer that can take it in."""
    scaling = made_by(node.inputs[0], "Mul", "Div")
    uniform = None if scaling is None or not used_once(operand(node)) else uniform_operand(scaling)
    if scaling is None or uniform is None:
        return None
    source, factor = uniform
    moved = build.again(node, source, *node.inputs[1:])
    moved.shape, moved.type = node.outputs[0].shape, node.outputs[0].type
    return build(scaling.op_type, moved, build.like(operand(node), factor))


def _is_per_feature(layer: ir.Node, source: ir.Value, factors: Array) -> bool:
    if layer.op_type == "Conv" or is_set(layer, "transA") or len(dims(layer.inputs[1]) or ()) != 2:
        return False
    shape = dims(source)
    return shape is not None and len(shape) >= 2 and factors.shape in (shape[-1:], (1, *shape[-1:]))


RULES: Table = (
    (fold_into_earlier_layers, tuple(_LINEAR_IN)),
    (fold_input_scale, ("Conv", "Gemm", "MatMul")),
    (merge_layers, ("Gemm", "MatMul")),
    (scale_last, ("Flatten", "Reshape", "Transpose")),
)
