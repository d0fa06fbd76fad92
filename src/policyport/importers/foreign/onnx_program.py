"""An ONNX file as a function of one row, run by ONNX Runtime."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from policyport.contract.bundle import file_sha256
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting
from policyport.contract.ports import Array, Arrays
from policyport.importers.foreign import shapes
from policyport.importers.foreign.onnx_file import read_onnx
from policyport.importers.foreign.program import Program, Shape, Value
from policyport.importers.readers.limits import listing, reading
from policyport.runtime.onnx import open_session

# What exporters put between an argmax and the output.
_KEEPS_AN_INDEX = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class OnnxProgram(Program):
    format = "onnx"

    def __init__(self, path: Path, hints: shapes.ShapeHints) -> None:
        self.name = path.name
        self._proto, files = read_onnx(path)
        self.files = {file.name: file_sha256(file) for file in files}
        self.producer = f"{self._proto.producer_name} {self._proto.producer_version}".strip() or None
        self.metadata = {entry.key: entry.value.encode() for entry in self._proto.metadata_props}
        self._output_names = tuple(dict.fromkeys(value.name for value in self._proto.graph.output))
        self._sessions: dict[tuple[str, ...], Any] = {}
        with reading(str(path), "an ONNX model"):
            _drop_weights_from_inputs(self._proto)
            graph = ir.from_proto(self._proto).graph
            # As the file declares each input: None for a free size, or for an unknown rank.
            self.declared = {str(value.name): _declared_shape(value) for value in graph.inputs}
            self._argmax_sources = {value.name: _argmax_source(value) for value in graph.outputs}
            self._session(self._output_names)
            self.inputs = self._find_inputs(graph, hints)
        self._find_outputs()

    def _find_outputs(self) -> None:
        made = self.run(self.example(np.random.default_rng(0)))
        self.outputs = tuple(Value.of(name, array) for name, array in made.items())

    def run(self, inputs: Arrays, wanted: Collection[str] | None = None) -> Arrays:
        names = self._output_names if wanted is None else tuple(wanted)
        session = self._session(names)
        try:
            made = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise InputError(f"{self.name} fails in ONNX Runtime ({' '.join(str(error).split())[:300]}).") from error
        return {name: value for name, value in zip(names, made, strict=True) if isinstance(value, np.ndarray)}

    def weights(self, outputs: Sequence[str]) -> Iterator[Array]:
        graph = self.model(outputs).graph
        for value in (*graph.initializers.values(), *(output for node in graph for output in node.outputs)):
            if (tensor := ir.convenience.get_const_tensor(value)) is not None:
                yield tensor.numpy()

    def before_argmax(self, output: str) -> Value | None:
        name = self._argmax_sources.get(output)
        if name is None:
            return None
        made = self.run(self.example(np.random.default_rng(0)), [output, name])
        return Value.of(name, made[name]) if made[output].size == 1 and made[name].dtype.kind == "f" else None

    def model(self, outputs: Sequence[str]) -> ir.Model:
        """A copy that computes only these values, which may be inner ones."""
        model = ir.from_proto(copy.deepcopy(self._proto))  # The IR shares its tensors with the message.
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in outputs)
        common.RemoveUnusedNodesPass()(model)
        return model

    def _session(self, outputs: tuple[str, ...]) -> Any:
        """An output that is not wanted cannot fail the run, as a lookup in a motion table does past its end."""
        if outputs not in self._sessions:
            self._sessions[outputs] = open_session(ir.to_proto(self.model(outputs)).SerializeToString())
        return self._sessions[outputs]

    def _find_inputs(self, graph: ir.Graph, hints: shapes.ShapeHints) -> shapes.Inputs:
        if not graph.inputs:
            raise InputError(f"{self.name} takes no input, so it is not a policy. Export it again.")
        hints.check_names(self.name, [str(value.name) for value in graph.inputs])
        sizes = {size for weight in self._proto.graph.initializer for size in weight.dims if size > 1}
        choices = [self._choices(value, hints, sorted(sizes)) for value in graph.inputs]
        inputs = shapes.first_accepted(self.name, choices, self.run)
        searched = [x.name for x, each in zip(inputs, choices, strict=True) if len(each) > 1]
        searched = [x.name for x in inputs if x.name in searched and x.shape not in hints.likely(x.name)]
        shapes.require_unambiguous(self.name, inputs, searched, self.run, has_memory=len(inputs) > 1)
        return inputs

    def _choices(self, value: ir.Value, hints: shapes.ShapeHints, widths: list[int]) -> list[Value]:
        """A free size is a batch or time axis, and so one, unless it is the last."""
        name = str(value.name)
        dtype = value.dtype.numpy() if isinstance(value.type, ir.TensorType) and value.dtype else None
        if dtype is None or dtype.kind not in "fiub":
            raise InputError(f"The input {name!r} of {self.name} is {value.type}. Export it with tensors of numbers.")
        options: list[Shape]
        if name in hints.by_name:
            options = [hints.by_name[name]]
        elif (fixed := self.declared[name]) is None:
            options = [*hints.likely(name), *shapes.shapes_of_one_input(widths)]
        else:
            ones = tuple(size or 1 for size in fixed)
            options = [shape for shape in hints.likely(name) if _fits(shape, fixed)]
            if len(fixed) > 1 and fixed[-1] is None:
                options += [(*ones[:-1], width) for width in (*widths, *range(2, shapes.MAX_SEARCHED_WIDTH + 1))]
            options.append(ones)
        return [Value(name, dtype.name, shape) for shape in dict.fromkeys(options)]

    def reduce_to_one_row(self) -> None:
        """A file exported for N environments runs for one, if its graph allows that and its rows are independent."""
        rows = {value.shape[0] if len(value.shape) > 1 else 1 for value in self.inputs}
        if len(rows) > 1 or rows == {1}:
            return
        inputs = self.example(np.random.default_rng(0))
        together = self.run(inputs)
        if any(set(array.shape[:1]) != rows for array in together.values()):
            return
        graph, self._sessions = self._proto.graph, {}
        graph.ClearField("value_info")
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.ClearField("shape")
        try:
            alone = self.run({name: array[-1:] for name, array in inputs.items()})
        except InputError:
            alone = {}
        if not alone or not all(_close(alone[name], together[name][-1:]) for name in together):
            raise InputError(
                f"{self.name} takes {listing(self.inputs)}, and that batch size is built into its graph. "
                "Export it again with a batch of 1 or a free batch axis."
            )
        self.inputs = tuple(replace(value, shape=(1, *value.shape[1:])) for value in self.inputs)
        self._find_outputs()
        self.settings += (Setting(name="batch", value="any", origin=f"the file fixes it at {rows.pop()}"),)


def _drop_weights_from_inputs(model: onnx.ModelProto) -> None:
    """Before IR version 4 every initializer was also an input, and some exporters still list them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in weights:
            del model.graph.input[index]
    model.ir_version = max(model.ir_version, 4)


def _declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape)


def _argmax_source(value: ir.Value | None) -> str | None:
    while value is not None and (node := value.producer()) is not None:
        value = node.inputs[0] if node.inputs else None
        if node.op_type == "ArgMax" and value is not None:
            return None if node.attributes.get_int("select_last_index") else value.name
        if node.op_type not in _KEEPS_AN_INDEX:
            break
    return None


def _fits(shape: Shape, fixed: tuple[int | None, ...]) -> bool:
    return len(shape) == len(fixed) and all(size in (None, own) for own, size in zip(shape, fixed, strict=True))


def _close(first: Any, second: Any) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-3)
