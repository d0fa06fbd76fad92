"""What every rewrite is written with: a rule looks at one node, and may return values to use in its place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from policyport.contract.ports import Array

# A size that is known only at run time is None.
Dims = tuple[int | None, ...]


class Builder:
    """Adds nodes in front of the node that is being rewritten."""

    def __init__(self, anchor: ir.Node, opset: int) -> None:
        self.anchor, self.opset = anchor, opset

    def __call__(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        node = ir.node(op_type, inputs, attributes, num_outputs=outputs)
        self.anchor.prepend(node)
        return node

    def array(self, array: Array) -> ir.Value:
        tensor = ir.tensor(np.array(array, order="C"))
        value = self("Constant", value=tensor)
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(array.shape)
        return value

    def ints(self, numbers: ArrayLike) -> ir.Value:
        return self.array(np.asarray(numbers, np.int64))

    def like(self, model: ir.Value, numbers: ArrayLike) -> ir.Value:
        """A constant of `model`'s type."""
        return self.array(np.asarray(numbers, (model.dtype or ir.DataType.FLOAT).numpy()))

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self.node("Split", [value, self.ints(sizes)], {"axis": axis}, len(sizes)).outputs

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Any reduction but ReduceSum, which took its axes as an input sooner. The axes stay, with size one."""
        return self(op_type, value, self.ints(axes)) if self.opset >= 18 else self(op_type, value, axes=axes)

    def again(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """`node`'s operator and attributes on other inputs."""
        return self.node(node.op_type, inputs, node.attributes).outputs[0]


Replacement = ir.Value | Sequence[ir.Value] | None
Rule = Callable[[ir.Node, Builder], Replacement]
# Rules in the order to try them, each with the operators that it is for.
Table = tuple[tuple[Rule, tuple[str, ...]], ...]


def rewrite(graph: ir.Graph, rules: Callable[[ir.Node], Sequence[Rule]]) -> bool:
    """Replace each standard node by the result of the first of its rules that has one. True if any did."""
    changed = False
    for node in list(graph.all_nodes()):
        if node.domain or node.graph is None or not any(map(is_used, node.outputs)):
            continue
        build = Builder(node, graph.opset_imports[""])
        for rule in rules(node):
            made = rule(node, build)
            if made is not None:
                # Any outputs beyond those made must be unused.
                for old, new in zip(node.outputs, [made] if isinstance(made, ir.Value) else made, strict=False):
                    _redirect(old, new, build)
                node.graph.remove(node, safe=True)
                changed = True
                break
    return changed


def _redirect(old: ir.Value, new: ir.Value, build: Builder) -> None:
    if new.shape is None:
        new.shape = old.shape
    if new.type is None and old.dtype is not None:
        new.dtype = old.dtype
    if old.is_graph_output():
        # A graph's output must be its own: no input, no second output, and no value of an outer graph.
        new = build("Identity", new)
        new.shape, new.type = old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def is_set(node: ir.Node, flag: str) -> bool:
    return node.attributes.get_int(flag, 0) != 0


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def dims(value: ir.Value | None) -> Dims | None:
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def size_along(value: ir.Value | None, axis: int) -> int | None:
    shape = dims(value)
    return shape[axis] if shape else None


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def reduced_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes, from its attribute or its input; empty if it names none, None if they are not constant."""
    if optional(node, 1) is None:
        return list(node.attributes.get_ints("axes", ()))
    axes = constant(node.inputs[1])
    return None if axes is None else axes.ravel().tolist()
