"""Builds an ONNX graph whose values have a free batch axis and a known shape for each row."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from policyport.contract.ports import Array
from policyport.export.onnx_passes import BATCH
from policyport.importers.foreign.program import Shape


class Rows(NamedTuple):
    """A graph value of shape [batch, *shape]."""

    value: ir.Value
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def data_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


class RowGraph:
    """Its public operations are those that `step.Operations` lists."""

    def __init__(self, opset_imports: dict[str, int]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports=opset_imports, name="step")
        self._numbers = count()
        # The value that each Reshape started from, so that two in a row become one, or none.
        self._reshaped: dict[ir.Value, Rows] = {}

    def input(self, dtype: str, shape: Shape) -> Rows:
        rows = self.declared(ir.Value(name=self._name()), dtype, shape)
        self.graph.inputs.append(rows.value)
        return rows

    def constant(self, array: Array, name: str | None = None) -> ir.Value:
        name = self._name() if name is None or name in self.graph.initializers else name
        tensor = ir.tensor(np.array(array, order="C"), name=name)
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int = 1) -> list[ir.Value]:
        """An input is `Rows`, a graph value, an array, or None where it is left out."""
        values = [
            x.value if isinstance(x, Rows) else self.constant(x) if isinstance(x, np.ndarray) else x for x in inputs
        ]
        node = ir.node(op, values, attributes, outputs=[ir.Value(name=self._name()) for _ in range(outputs)])
        self.graph.append(node)
        return list(node.outputs)

    def emit(self, op: str, inputs: Sequence[Any], dtype: str, shape: Shape, /, **attributes: Any) -> Rows:
        return self.declared(self.node(op, inputs, attributes)[0], dtype, shape)

    def reshape(self, x: Rows, shape: Shape) -> Rows:
        if x.shape == shape:
            return x
        x = self._reshaped.get(x.value, x)
        if x.shape == shape:
            return x
        result = self.emit("Reshape", [x, np.array([-1, *shape], np.int64)], x.dtype, shape)
        self._reshaped[result.value] = x
        return result

    def flat(self, x: Rows) -> Rows:
        return self.reshape(x, (x.size,))

    def repeated(self, row: Array) -> Rows:
        """The same constant in every row."""
        (batch,) = self.node("Shape", [self.graph.inputs[0]], {"end": 1})
        (shape,) = self.node("Concat", [batch, np.array([row.size], np.int64)], {"axis": 0})
        return self.emit("Expand", [row.reshape(1, -1), shape], row.dtype.name, (row.size,))

    def convert(self, x: Rows, dtype: str, shape: Shape) -> Rows:
        if x.dtype != dtype:
            x = self.emit("Cast", [x], dtype, x.shape, to=int(data_type(dtype)))
        return self.reshape(x, shape)

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        if stop - start == x.size:
            return self.flat(x)
        bounds = (np.array([bound], np.int64) for bound in (start, stop, 1))
        return self.emit("Slice", [self.flat(x), *bounds], x.dtype, (stop - start,))

    def join(self, parts: Sequence[Rows]) -> Rows:
        parts = [self.flat(part) for part in parts]
        if len(parts) == 1:
            return parts[0]
        return self.emit("Concat", parts, parts[0].dtype, (sum(part.size for part in parts),), axis=1)

    def add(self, x: Rows, constant: Array) -> Rows:
        return self.emit("Add", [x, constant], x.dtype, x.shape) if constant.any() else x

    def clip(self, x: Rows, low: Array, high: Array) -> Rows:
        if (low == low[0]).all() and (high == high[0]).all():
            return self.emit("Clip", [x, np.array(low[0]), np.array(high[0])], x.dtype, x.shape)
        return self.emit("Min", [self.emit("Max", [x, low], x.dtype, x.shape), high], x.dtype, x.shape)

    def argmax(self, x: Rows) -> Rows:
        return self.emit("ArgMax", [x], "int64", (), axis=1, keepdims=0)

    def select(self, flag: Rows, if_set: Rows, otherwise: Rows) -> Rows:
        is_set = self.emit("Greater", [flag, np.array(0.5, flag.dtype)], "bool", flag.shape)
        return self.emit("Where", [is_set, if_set, otherwise], if_set.dtype, if_set.shape)

    @staticmethod
    def declared(value: ir.Value, dtype: str, shape: Shape) -> Rows:
        value.type, value.shape = ir.TensorType(data_type(dtype)), ir.Shape([BATCH, *shape])
        return Rows(value, dtype, shape)

    def _name(self) -> str:
        return f"row_{next(self._numbers)}"
