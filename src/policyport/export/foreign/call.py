"""One operator of a one-row ONNX graph, as a batching rule sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from policyport.contract.ports import Array
from policyport.export.foreign.rows import RowGraph, Rows
from policyport.importers.foreign.program import Shape


class NoRule(Exception):
    """An operator, or this use of it, can only run one row at a time."""


class Operand(NamedTuple):
    # Its value in the one-row run.
    array: Array
    # None for a constant. The elements are the array's, in order, in any shape.
    rows: Rows | None
    name: str | None = None


class Call(NamedTuple):
    graph: RowGraph
    node: ir.Node
    inputs: list[Operand | None]
    results: list[Array]

    def operand(self, index: int) -> Operand:
        operand = self.inputs[index]
        assert operand is not None
        return operand

    def constant(self, index: int) -> Array | None:
        operand = self.inputs[index] if index < len(self.inputs) else None
        if operand is not None and operand.rows is not None:
            raise NoRule
        return None if operand is None else operand.array

    def constants(self, start: int) -> list[ir.Value | None]:
        """The inputs from `start` on, which must be the same for every row."""
        present = [index for index in range(start, len(self.inputs)) if self.constant(index) is not None]
        return [self.weight(index) if index in present else None for index in range(start, len(self.inputs))]

    def weight(self, index: int, shape: Shape | None = None) -> ir.Value:
        operand = self.operand(index)
        return self.graph.constant(operand.array if shape is None else operand.array.reshape(shape), operand.name)

    def rows(self, index: int, shape: Shape) -> Rows:
        operand = self.operand(index)
        return self.graph.reshape(operand.rows or self.graph.repeated(operand.array), shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def again(self, inputs: Sequence[Any], shapes: Sequence[Shape], **changed: Any) -> list[Rows]:
        """The same operator on other inputs. `shapes` are those of its results' rows."""
        values = self.graph.node(self.node.op_type, inputs, {**self.node.attributes, **changed}, len(shapes))
        return [self.graph.declared(x, y.dtype.name, s) for x, y, s in zip(values, self.results, shapes, strict=False)]
