"""Walks an ONNX graph: folds what is constant, and lowers the rest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import Buffer
from policyport.native.lowering.operators import OPERATORS, SHAPE_INPUTS
from policyport.native.lowering.tensor import BATCH, Tensor, batch_axis, mixes_rows
from policyport.native.lowering.trace import Trace, allocate
from policyport.native.program import Program

OPSETS = range(9, 24)
DTYPES = frozenset(map(np.dtype, ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]))
STANDARD_DOMAINS = ("", "ai.onnx")
# These only pick elements, so their result holds the batch size only if it can be seen there.
SELECTIONS = frozenset({"Gather", "Shape", "Slice", "Split"})


def lower_graph(model: onnx.ModelProto, outputs: Sequence[str]) -> tuple[Program, dict[str, Tensor]]:
    """The program for the named values, which may be inner ones, and the tensor of each port."""
    walk = _Walk(model)
    inputs = {port.name: _input_tensor(port) for port in model.graph.input if port.name not in walk.values}
    walk.values.update(inputs)
    for node in _needed_nodes(model.graph, outputs):
        walk.visit(node)
    results = {name: walk.output(name) for name in outputs}
    program = Program(_buffers(inputs), _buffers(results), tuple(walk.trace.kernels))
    return program, inputs | results


class _Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.trace = Trace(_opset(model))
        self.values = {weights.name: Tensor.constant(_array(weights)) for weights in model.graph.initializer}
        self.batch_sized: set[str] = set()  # constants that were computed from the batch size

    def visit(self, node: onnx.NodeProto) -> None:
        try:
            inputs = [self._value(name) if name else None for name in node.input]
            foldable = all(x is None or x.is_constant for x in inputs) and not self._grows(node)
            results = self._fold(node) if foldable else self._lower(node, inputs)
        except (UnsupportedGraph, TypeError, ValueError, LookupError, ArithmeticError) as error:
            # NumPy's complaints about shapes and ranges, and Python's about keywords, are refusals too.
            raise UnsupportedGraph(
                f"The native compiler cannot take {node.op_type} ({node.name or node.output[0]}): "
                f"{error}. Use the onnx backend for this policy."
            ) from error
        for name, result in zip(node.output, results, strict=False):
            self.values[name] = result
            if result.is_constant and self._depends_on_batch_size(node, result):
                self.batch_sized.add(name)

    def output(self, name: str) -> Tensor:
        value = self._value(name)
        if batch_axis(value.shape) != 0 or value.shape[0] != BATCH:
            raise UnsupportedGraph(
                f"The native compiler needs the batch axis first, and the output {name} lacks it. "
                "Use the onnx backend for this policy."
            )
        return self.trace.contiguous(value)

    def _value(self, name: str) -> Tensor:
        if name not in self.values:
            raise UnsupportedGraph(f"the value {name} is not computed")
        return self.values[name]

    def _grows(self, node: onnx.NodeProto) -> bool:
        """Whether folding would build an array as long as the traced batch."""
        grows = node.op_type in ("ConstantOfShape", "Expand", "Range", "Tile")
        return grows and not self.batch_sized.isdisjoint(node.input[node.op_type != "ConstantOfShape" :])

    def _depends_on_batch_size(self, node: onnx.NodeProto, result: Tensor) -> bool:
        if node.op_type != "Shape" and self.batch_sized.isdisjoint(node.input):
            return False
        source = self.values[node.input[0]]
        if node.op_type == "Shape" or (node.op_type in SELECTIONS and _shows_batch(source)):
            return _shows_batch(result)
        return True

    def _fold(self, node: onnx.NodeProto) -> list[Tensor]:
        from onnx.reference import ReferenceEvaluator  # It takes 20 MB, and our own files are already folded.

        if node.domain not in STANDARD_DOMAINS or re.match("Random|Bernoulli|Multinomial|Dropout", node.op_type):
            raise UnsupportedGraph("the operator is not supported")
        if any(entry.type == entry.GRAPH for entry in node.attribute):
            raise UnsupportedGraph("the operator is not supported")  # Its body may read values that are no constants.
        feeds = {name: self.values[name].value for name in node.input if name}
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(node, opsets={node.domain: self.trace.opset}).run(None, feeds)
        except Exception as error:  # The evaluator's exceptions share no base class.
            raise UnsupportedGraph(f"it cannot be evaluated ({error})") from error
        if not all(isinstance(value, np.ndarray | np.generic) for value in results):
            raise UnsupportedGraph("its result is not a tensor")
        return [Tensor.constant(np.asarray(value)) for value in results]

    def _lower(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> Sequence[Tensor]:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in OPERATORS:
            raise UnsupportedGraph("the operator is not supported")
        for position, name in enumerate(node.input):
            if name in self.batch_sized and SHAPE_INPUTS.get(node.op_type) != position:
                raise mixes_rows()
        self.trace.output_count = len(node.output)
        attributes = {_snake_case(entry.name): _attribute(entry) for entry in node.attribute}
        result = OPERATORS[node.op_type](self.trace, *inputs, **attributes)
        results = [result] if isinstance(result, Tensor) else result
        for tensor in (*filter(None, inputs), *results):
            if tensor.dtype not in DTYPES:
                raise UnsupportedGraph(f"the type {tensor.dtype} is not supported")
        return results


def _shows_batch(sizes: Tensor) -> bool:
    return sizes.dtype.kind == "i" and bool((np.abs(sizes.cells) > BATCH // 2).any())


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not versions or versions[0] not in OPSETS:
        raise UnsupportedGraph(
            f"The native compiler takes opsets {OPSETS[0]} to {OPSETS[-1]}, and the file has "
            f"{versions[0] if versions else 'none'}. Use the onnx backend for this policy."
        )
    return int(versions[0])


def _needed_nodes(graph: onnx.GraphProto, outputs: Sequence[str]) -> list[onnx.NodeProto]:
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(filter(None, node.output)):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1]


def _input_tensor(port: onnx.ValueInfoProto) -> Tensor:
    declared = port.type.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim]
    fixed = [size for size in sizes[1:] if size is not None]
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type) if declared.elem_type else None
    if sizes != [None, *fixed] or dtype is None or dtype not in DTYPES:
        raise UnsupportedGraph(
            f"The native compiler needs numeric inputs whose first axis alone is free, and "
            f"{port.name} is {dtype} {sizes}. Run policyport export on the file to free its batch axis."
        )
    return allocate((BATCH, *fixed), dtype)


def _buffers(tensors: dict[str, Tensor]) -> dict[str, Buffer]:
    return {name: tensor.buffer for name, tensor in tensors.items() if tensor.buffer}


def _array(tensor: onnx.TensorProto) -> np.ndarray[Any, Any]:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedGraph(
            f"The native compiler needs the weights inside the file, and {tensor.name} is outside. "
            "Run policyport export on the file to bring them in."
        )
    return numpy_helper.to_array(tensor)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRING:
        return value.decode()
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    return _array(value) if attribute.type == attribute.TENSOR else value


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", name).lower()
