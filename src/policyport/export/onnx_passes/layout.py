"""Rules for operators that only move data. Each keeps every value exactly."""

from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from policyport.export.onnx_passes.rules import (
    Builder,
    Replacement,
    Table,
    constant,
    dims,
    is_used,
    made_by,
    operand,
    optional,
    rewrite,
    size_along,
    used_once,
)

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def merge_reshapes(node: ir.Node, build: Builder) -> Replacement:
    """A run of operators that keep the elements in order becomes one Reshape to a constant shape, or nothing.

    That leaves any run-time shape arithmetic unused.
    """
    shape = dims(node.outputs[0])
    if shape is None or shape.count(None) > 1 or 0 in shape or not _keeps_order(node):
        return None
    source = operand(node)
    while dims(source) != shape and (earlier := source.producer()) is not None and _keeps_order(earlier):
        source = operand(earlier)
    if dims(source) == shape:
        return source
    settled = node.op_type in RESHAPES and all(constant(value) is not None for value in node.inputs[1:])
    if settled and source is operand(node):
        return None
    return build("Reshape", source, build.ints([size or -1 for size in shape]))


def _keeps_order(node: ir.Node) -> bool:
    if node.domain or node.op_type not in (*RESHAPES, "Transpose", "Gather"):
        return False
    if node.op_type in RESHAPES:
        return True
    shape = dims(node.inputs[0])
    if shape is None:
        return False
    if node.op_type == "Transpose":
        moved = [axis for axis in _permutation(node, len(shape)) if shape[axis] != 1]
        return moved == sorted(moved)
    index = constant(node.inputs[1])
    return shape[node.attributes.get_int("axis", 0)] == 1 and index is not None and index.size == 1


def _permutation(node: ir.Node, rank: int) -> list[int]:
    return list(node.attributes.get_ints("perm", range(rank)[::-1]))


def merge_transposes(node: ir.Node, build: Builder) -> Replacement:
    earlier, shape = made_by(node.inputs[0], "Transpose"), dims(node.inputs[0])
    if earlier is None or shape is None:
        return None
    first = _permutation(earlier, len(shape))
    order = [first[axis] for axis in _permutation(node, len(shape))]
    return operand(earlier) if order == sorted(order) else build("Transpose", operand(earlier), perm=order)


def drop_same_shape(node: ir.Node, build: Builder) -> Replacement:
    """An Expand or forward Slice that leaves every size as it was."""
    source = operand(node)
    if source.shape is None or source.shape != node.outputs[0].shape or source.shape.has_unknown_dim():
        return None
    return source if node.op_type != "Slice" or _goes_forward(node) else None


def _goes_forward(node: ir.Node) -> bool:
    steps = np.ones(1) if optional(node, 4) is None else constant(node.inputs[4])
    return steps is not None and bool((steps == 1).all())


def span(value: ir.Value) -> tuple[ir.Value, int, range] | None:
    """The tensor, the axis of fixed size and the run along it that a Slice or Split cut `value` from."""
    node = made_by(value, "Slice", "Split")
    shape = None if node is None else dims(node.inputs[0])
    if node is None or not shape:
        return None
    if node.op_type == "Split":
        axis = node.attributes.get_int("axis", 0) % len(shape)
        sizes, index = split_sizes(node), node.outputs.index(value)
        return None if sizes is None else (operand(node), axis, range(sum(sizes[:index]), sum(sizes[: index + 1])))
    start, stop, axes = (constant(optional(node, index)) for index in (1, 2, 3))
    if start is None or stop is None or axes is None or axes.size != 1 or not _goes_forward(node):
        return None
    axis = axes.item() % len(shape)
    size = shape[axis]
    return None if size is None else (operand(node), axis, range(size)[start.item() : stop.item()])


def split_sizes(node: ir.Node) -> list[int] | None:
    if optional(node, 1) is not None:
        sizes = constant(node.inputs[1])
        return None if sizes is None else sizes.tolist()
    total = size_along(node.inputs[0], node.attributes.get_int("axis", 0))
    if total is None:
        return None
    each = -(-total // len(node.outputs))
    return [len(range(total)[index * each : (index + 1) * each]) for index in range(len(node.outputs))]


def _cut(build: Builder, source: ir.Value, axis: int, run: range) -> ir.Value:
    if len(run) == size_along(source, axis):
        return source
    return build("Slice", source, build.ints([run.start]), build.ints([run.stop]), build.ints([axis]))


def slice_from_origin(node: ir.Node, build: Builder) -> Replacement:
    """A Slice of a Slice, or of one part of a Concat, reads what those read."""
    found = span(node.outputs[0])
    if found is None or not found[2]:
        return None
    source, axis, run = found
    if len(run) == size_along(source, axis):
        return source
    if made_by(source, "Slice") and (outer := span(source)) is not None and outer[1] == axis:
        return _cut(build, outer[0], axis, outer[2][run.start : run.stop])
    for part, extent in _concatenated(source, axis):
        if run.start in extent and run.stop <= extent.stop:
            return _cut(build, part, axis, range(run.start - extent.start, run.stop - extent.start))
    return None


def _concatenated(value: ir.Value, axis: int) -> list[tuple[ir.Value, range]]:
    """The parts of a Concat along `axis`, and where each lies."""
    node = made_by(value, "Concat")
    if node is None or _concat_axis(node) != axis:
        return []
    parts = [operand(node, index) for index in range(len(node.inputs))]
    sizes = [size for part in parts if (size := size_along(part, axis)) is not None]
    if len(sizes) != len(parts):
        return []
    return [(part, range(end - size, end)) for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True)]


def _concat_axis(node: ir.Node) -> int | None:
    shape = dims(node.outputs[0])
    return node.attributes["axis"].as_int() % len(shape) if shape else None


def narrow_split(node: ir.Node, build: Builder) -> Replacement:
    """A Split of a constant, or one with a single part in use, becomes Slices, which other rules can fold."""
    if constant(node.inputs[0]) is None and sum(map(is_used, node.outputs)) > 1:
        return None
    spans = [found for value in node.outputs if (found := span(value)) is not None]
    return [_cut(build, *found) for found in spans] or None


def flatten_concat(node: ir.Node, build: Builder) -> Replacement:
    """Take in the parts of inner Concats, and join neighbours that were cut from one tensor."""
    axis = _concat_axis(node)
    if axis is None:
        return None
    parts: list[ir.Value] = []
    for value in filter(None, node.inputs):
        inner = made_by(value, "Concat")
        nested = inner is not None and used_once(value) and _concat_axis(inner) == axis
        for part in filter(None, inner.inputs) if inner is not None and nested else [value]:
            joined = _joined(build, parts[-1], part, axis) if parts else None
            parts[len(parts) - (joined is not None) :] = [joined or part]
    if parts == list(node.inputs):
        return None
    return parts[0] if len(parts) == 1 else build("Concat", *parts, axis=axis)


def _joined(build: Builder, first: ir.Value, second: ir.Value, axis: int) -> ir.Value | None:
    left, right = span(first), span(second)
    if left is None or right is None or not (left[:2] == right[:2] == (left[0], axis)):
        return None
    if not left[2] or not right[2] or left[2].stop != right[2].start:
        return None
    run = range(left[2].start, right[2].stop)
    # Parts that others read too are there anyway, and a new Slice would be one more node.
    free = len(run) == size_along(left[0], axis) or all(len(part.uses()) <= 1 for part in (first, second))
    return _cut(build, left[0], axis, run) if free else None


def split_for_slices(graph: ir.Graph) -> None:
    """Slices that share out most of one tensor become one Split. It comes last, as the rules prefer Slices."""
    groups: dict[tuple[ir.Value, int], dict[ir.Node, range]] = {}
    for node in graph:
        found = span(node.outputs[0]) if node.op_type == "Slice" else None
        if found is not None and found[2] and found[0].dtype == ir.DataType.FLOAT:
            groups.setdefault(found[:2], {})[node] = found[2]
    parts: dict[ir.Node, ir.Value] = {}
    for (source, axis), runs in groups.items():
        total = size_along(source, axis) or 0
        edges = sorted({0, total, *(edge for run in runs.values() for edge in (run.start, run.stop))})
        pieces = [range(start, stop) for start, stop in pairwise(edges)]
        if len(runs) > 1 and set(runs.values()) <= set(pieces) and 2 * sum(map(len, runs.values())) >= total:
            values = Builder(next(iter(runs)), graph.opset_imports[""]).split(source, [*map(len, pieces)], axis)
            parts |= {node: values[pieces.index(run)] for node, run in runs.items()}
    rewrite(graph, lambda node: [lambda node, build: parts.get(node)])


RULES: Table = (
    (merge_reshapes, (*RESHAPES, "Gather", "Transpose")),
    (merge_transposes, ("Transpose",)),
    (drop_same_shape, ("Expand", "Slice")),
    (slice_from_origin, ("Slice",)),
    (narrow_split, ("Split",)),
    (flatten_concat, ("Concat",)),
)
