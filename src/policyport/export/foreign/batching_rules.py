"""How each kind of ONNX operator (opset 18 and later) acts on a batch of rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.contract.ports import Array
from policyport.export.foreign.call import Call, NoRule, Operand
from policyport.export.foreign.rows import RowGraph, Rows
from policyport.importers.foreign.program import Shape
from policyport.runtime.onnx import open_session

# Beyond this many slices, one Gather is cheaper.
_MAX_SLICES = 16


def _leading_ones(shape: Shape, most: int) -> int:
    """Axes of one at the front give way to the batch axis."""
    return next((axis for axis, size in enumerate(shape[:most]) if size != 1), max(most, 0))


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def elementwise(call: Call) -> list[Rows]:
    shape = call.results[0].shape or (1,)
    dropped = _leading_ones(shape, len(shape) - 1)
    inputs: list[Any] = []
    for index, operand in enumerate(call.inputs):
        if operand is None:
            inputs.append(None)
        elif operand.rows is None:
            inputs.append(call.weight(index, operand.array.shape[dropped - len(shape) :]))
        else:
            inputs.append(call.rows(index, _padded(operand.array.shape, len(shape))[dropped:]))
    return call.again(inputs, [shape[dropped:]])


def with_fixed_settings(call: Call) -> list[Rows]:
    call.constants(1)
    return elementwise(call)


def reshaping(call: Call) -> list[Rows]:
    """The elements keep their order, so the shape is changed by whoever reads them."""
    call.constant(1)
    rows = call.operand(0).rows
    assert rows is not None
    return [rows]


def dropout(call: Call) -> list[Rows]:
    if call.constant(2) or any(mask.uses() for mask in call.node.outputs[1:]):
        raise NoRule
    return reshaping(call)


def rearranging(*data: int) -> Callable[[Call], list[Rows]]:
    """An operator that only moves the elements of these inputs (or of all) is run once on their positions."""

    def rule(call: Call) -> list[Rows]:
        if call.attribute("reduction", "none") != "none":
            raise NoRule
        sources = [index for index in data or range(len(call.inputs)) if call.inputs[index:] and call.inputs[index]]
        # Position 0 is the zero that Pad fills in unasked.
        pool = [Operand(np.zeros(1, call.results[0].dtype), None), *map(call.operand, sources)]
        starts = np.cumsum([0, *(operand.array.size for operand in pool)])
        positions = {
            index: np.arange(starts[rank + 1], starts[rank + 2]).reshape(call.operand(index).array.shape)
            for rank, index in enumerate(sources)
        }
        arrays = [positions[i] if i in positions else call.constant(i) for i in range(len(call.inputs))]
        return [_picked(call.graph, pool, starts, moved.ravel()) for moved in _evaluate(call, arrays)]

    return rule


def _evaluate(call: Call, arrays: list[Array | None]) -> list[Array]:
    single = RowGraph(dict(call.graph.graph.opset_imports))
    single.graph.outputs.extend(single.node(call.node.op_type, arrays, {**call.node.attributes}, len(call.results)))
    return open_session(ir.to_proto(ir.Model(single.graph, ir_version=10)).SerializeToString()).run(None, {})


def _picked(graph: RowGraph, pool: list[Operand], starts: Array, positions: Array) -> Rows:
    """The elements at these positions of the operands laid end to end."""
    if not positions.size:
        raise NoRule
    owners = np.searchsorted(starts, positions, side="right") - 1
    offsets, is_constant = positions - starts[owners], np.array([operand.rows is None for operand in pool])[owners]
    breaks = np.flatnonzero((np.diff(owners) != 0) | ((np.diff(offsets) != 1) & ~is_constant[1:])) + 1
    if len(breaks) >= _MAX_SLICES:
        used = np.unique(owners)
        joined = graph.join([pool[owner].rows or graph.repeated(pool[owner].array) for owner in used])
        places = np.cumsum([0, *(pool[owner].array.size for owner in used)])[np.searchsorted(used, owners)]
        return graph.emit("Gather", [joined, places + offsets], joined.dtype, positions.shape, axis=1)
    parts = []
    for owner, run in zip(owners[[0, *breaks]], np.split(offsets, breaks), strict=True):
        array, rows, _ = pool[owner]
        parts.append(graph.columns(rows, int(run[0]), int(run[-1]) + 1) if rows else graph.repeated(array.ravel()[run]))
    return graph.join(parts)


def transpose(call: Call) -> list[Rows]:
    shape = call.operand(0).array.shape
    order = [axis for axis in call.attribute("perm", range(len(shape))[::-1]) if shape[axis] != 1]
    kept = sorted(order)
    if order == kept:
        return reshaping(call)
    source = call.rows(0, tuple(shape[axis] for axis in kept))
    perm = [0, *(1 + kept.index(axis) for axis in order)]
    return call.again([source], [tuple(shape[axis] for axis in order)], perm=perm)


def gather(call: Call) -> list[Rows]:
    table, indices = call.operand(0), call.operand(1)
    if indices.rows is None:
        return rearranging(0)(call)
    if table.rows is not None or call.attribute("axis", 0) % table.array.ndim:
        raise NoRule
    return call.again([call.weight(0), indices.rows], [indices.rows.shape + table.array.shape[1:]])


def one_hot(call: Call) -> list[Rows]:
    indices, result = call.operand(0).rows, call.results[0]
    if indices is None or call.attribute("axis", -1) not in (-1, result.ndim - 1):
        raise NoRule
    return call.again([indices, *call.constants(1)], [indices.shape + result.shape[-1:]], axis=-1)


def along_an_axis(default: int) -> Callable[[Call], list[Rows]]:
    def rule(call: Call) -> list[Rows]:
        shape = call.operand(0).array.shape
        axis = call.attribute("axis", default) % len(shape)
        dropped = _leading_ones(shape, axis)
        shapes = [result.shape[dropped:] for result in call.results]
        return call.again([call.rows(0, shape[dropped:]), *call.constants(1)], shapes, axis=axis - dropped + 1)

    return rule


def reduction(call: Call) -> list[Rows]:
    shape, given = call.operand(0).array.shape, call.constant(1)
    if not shape or ((given is None or not given.size) and call.attribute("noop_with_empty_axes")):
        raise NoRule
    axes = np.arange(len(shape)) if given is None or not given.size else given % len(shape)
    dropped = _leading_ones(shape, int(axes.min()))
    return call.again([call.rows(0, shape[dropped:]), axes - dropped + 1], [call.results[0].shape[dropped:]])


def batch_first(call: Call) -> list[Rows]:
    """An operator that already treats its first axis as a batch takes ours folded into it."""
    shape, result = call.operand(0).array.shape, call.results[0]
    if call.attribute("transA") or call.attribute("training_mode") or any(x.uses() for x in call.node.outputs[1:]):
        raise NoRule
    if shape[0] == 1:
        return call.again([call.rows(0, shape[1:]), *call.constants(1)], [result.shape[1:]])
    graph = call.graph
    (folded,) = graph.node("Reshape", [call.rows(0, shape), np.array([-1, *shape[1:]], np.int64)], {})
    (made,) = graph.node(call.node.op_type, [folded, *call.constants(1)], {**call.node.attributes})
    return [graph.emit("Reshape", [made, np.array([-1, result.size], np.int64)], result.dtype.name, (result.size,))]


def gemm(call: Call) -> list[Rows]:
    """Its added term may vary by row, as in a recurrent cell, or be a whole matrix."""
    added, result = (call.inputs[2:] or [None])[0], call.results[0]
    if added is None or (added.rows is None and math.prod(added.array.shape[:-1]) == 1):
        return batch_first(call)
    if len(result) != 1 or call.attribute("transA") or call.constant(1) is None:
        raise NoRule
    inputs = [call.rows(0, call.operand(0).array.shape[1:]), call.weight(1), call.rows(2, (added.array.size,))]
    return call.again(inputs, [result.shape[1:]])


def matmul(call: Call) -> list[Rows]:
    left, right = call.operand(0), call.operand(1)
    if right.rows is None and right.array.ndim == 2:
        shape = left.array.shape[_leading_ones(left.array.shape, left.array.ndim - 1) :]
        return call.again([call.rows(0, shape), call.weight(1)], [(*shape[:-1], right.array.shape[1])])
    shapes = [_padded(left.array.shape, 2), (*right.array.shape, 1)[: max(right.array.ndim, 2)]]
    shapes = [_padded(shape, max(map(len, shapes))) for shape in shapes]
    inputs = [call.rows(i, shape) if call.operand(i).rows else call.weight(i, shape) for i, shape in enumerate(shapes)]
    stacked = np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
    return call.again(inputs, [(*stacked, shapes[0][-2], shapes[1][-1])])


def cast_like(call: Call) -> list[Rows]:
    rows = call.rows(0, (call.results[0].size,))
    return [call.graph.convert(rows, call.results[0].dtype.name, rows.shape)]


def _each(names: str, rule: Callable[[Call], list[Rows]]) -> dict[str, Callable[[Call], list[Rows]]]:
    return dict.fromkeys(names.split(), rule)


RULES = {
    **_each("Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp", elementwise),
    **_each("Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less", elementwise),
    **_each("LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Shrink", elementwise),
    **_each("Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor", elementwise),
    **_each("Clip PRelu", with_fixed_settings),
    **_each("Flatten Identity Reshape Squeeze Unsqueeze", reshaping),
    **_each("Expand GatherElements GatherND Slice Split Tile Trilu", rearranging(0)),
    **_each("Pad ScatterElements ScatterND", rearranging(0, 2)),
    **_each("Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization Softmax TopK", along_an_axis(-1)),
    **_each("ArgMax ArgMin", along_an_axis(0)),
    **_each("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin", reduction),
    **_each("ReduceProd ReduceSum ReduceSumSquare", reduction),
    **_each("AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool", batch_first),
    **_each("GroupNormalization InstanceNormalization MaxPool", batch_first),
    "CastLike": cast_like,
    "Concat": rearranging(),
    "Dropout": dropout,
    "Gather": gather,
    "Gemm": gemm,
    "MatMul": matmul,
    "OneHot": one_hot,
    "Transpose": transpose,
}
