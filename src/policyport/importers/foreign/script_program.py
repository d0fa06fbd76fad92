"""A TorchScript file as a function of one row, with the memory that it hides made inputs and outputs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit._fuser import optimized_execution

from policyport.contract.bundle import file_sha256
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting
from policyport.contract.ports import Array, Arrays
from policyport.importers.foreign import shapes
from policyport.importers.foreign.program import Memory, Program, Shape, Value
from policyport.importers.foreign.script_file import (
    cause_of,
    load_script,
    nodes_of,
    owner_of,
    start_episode,
    traced_inputs,
)
from policyport.importers.foreign.script_memory import Snapshot, frozen_forward, writes_in
from policyport.importers.foreign.script_signature import argument_layouts, filled, names_in, results_of
from policyport.importers.readers.limits import listing, reading
from policyport.runtime.torchscript import without_deprecation_notices

# Hidden memory is the input "self.<path>", which no argument can be called.
SELF, NEXT = "self.", "next."
# With several inputs, every width below this is tried.
_NARROW = 128


@contextmanager
def as_written() -> Iterator[None]:
    """Run TorchScript operator by operator: its optimiser specialises on the shapes of the first calls."""
    with without_deprecation_notices(), torch.no_grad(), optimized_execution(False):
        yield


class ScriptProgram(Program):
    format = "torchscript"

    def __init__(self, path: Path, hints: shapes.ShapeHints) -> None:
        self.name, self.files = path.name, {path.name: file_sha256(path)}
        with as_written(), reading(str(path), "a TorchScript policy"):
            self.module, self.metadata = load_script(path)
            self.schema = self.module.forward.schema
            traced = traced_inputs(path)
            self.arguments = argument_layouts(self.name, self.schema, {**traced, **hints.by_name})
            resets = start_episode(self.module)
            self.start = Snapshot(self.module)
            self.inputs, searched = self._find_inputs(hints, traced)
            self._find_memory(resets)
            has_memory = bool(self.hidden) or len(self.inputs) > 1
            shapes.require_unambiguous(self.name, self.inputs, searched, self._first_step, has_memory)
            self.settings += tuple(
                Setting(name=f"input {x.name}", value=str(list(x.shape)), origin="found by running the file")
                for x in self.inputs
                if x.name in searched
            )
            self.inputs += tuple(memory.input for memory in self.hidden)
            self._find_outputs()

    def run(self, inputs: Arrays, wanted: Collection[str] | None = None) -> Arrays:
        with as_written():
            self._recall(inputs)
            made = {name: _array(tensor) for name, _, tensor in results_of(self._call(inputs))}
            return made | {memory.output: _array(owner.getattr(name)) for owner, name, memory, _ in self._places}

    def weights(self, outputs: Sequence[str]) -> Iterator[Array]:
        return (_array(x.float()) for x in _tensors_in(self.graph, {}).values() if x.is_floating_point())

    def _recall(self, inputs: Arrays) -> None:
        for owner, name, memory, assigned in self._places:
            value, current = torch.tensor(inputs[memory.input.name]), owner.getattr(name)
            if not isinstance(current, Tensor):
                owner.setattr(name, type(current)(value))
            elif assigned:
                owner.setattr(name, value)
            elif current.shape == value.shape:
                current.copy_(value)  # Other attributes may be views of it.
            else:
                raise InputError(f"{self.name} holds {memory.input}, which has no room for {list(value.shape)}.")

    def _call(self, inputs: Arrays) -> Any:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        try:
            return self.module.forward(**filled(self.arguments, tensors))
        except Exception as error:  # The file's own code can raise anything.
            raise InputError(f"{self.name} fails in TorchScript ({cause_of(error)}).") from error

    def _first_step(self, inputs: Arrays) -> Arrays:
        self.start.restore()
        return {name: _array(tensor) for name, _, tensor in results_of(self._call(inputs))}

    def _find_inputs(self, hints: shapes.ShapeHints, traced: dict[str, Value]) -> tuple[shapes.Inputs, list[str]]:
        """The inputs, and the names of those whose shape nothing told us."""
        names = names_in(self.arguments)
        hints.check_names(self.name, names)
        graph = self.module.forward.graph
        weights = _tensors_in(graph, self.start.values)
        dtype = "float32"
        if matrices := [weight for weight in weights.values() if weight.dim() > 1 and weight.is_floating_point()]:
            dtype = str(max(matrices, key=Tensor.numel).dtype).removeprefix("torch.")
        tried = _shapes_of_several_inputs(weights)
        if len(names) == 1:
            tried = list(shapes.shapes_of_one_input(_widths(weights, _sizes_in(graph))))
        told = [_told(name, dtype, hints, traced.get(name)) for name in names]
        choices = [
            known if name in hints.by_name else [*known, *(Value(name, dtype, shape) for shape in dict.fromkeys(tried))]
            for name, known in zip(names, told, strict=True)
        ]
        inputs = shapes.first_accepted(self.name, choices, self._first_step)
        searched = [value.name for value, known in zip(inputs, told, strict=True) if value not in known]
        return shapes.narrowest(inputs, searched, self._first_step), searched

    def _find_memory(self, resets: list[str]) -> None:
        self._first_step(self.example(np.random.default_rng(0)))
        changed = self.start.changed()
        self.start.restore()
        self.graph = frozen_forward(self.module, changed)
        writes = writes_in(self.graph)
        written = {*changed, *writes.assigned, *writes.in_place} - {*writes.scratch}
        self._places = []
        for path, initial in self.start.values.items():
            if path not in written:
                continue
            if not isinstance(initial, Tensor | int | float):
                raise InputError(
                    f"{self.name} remembers earlier steps in {path!r}, which starts as {type(initial).__name__}. "
                    "Keep memory in tensors of a fixed shape, or pass it in and out of forward."
                )
            memory = Memory(Value.of(SELF + path, _array(initial)), NEXT + path, _array(initial))
            self._places.append((*owner_of(self.module, path), memory, path in writes.assigned))
            self.hidden += (memory,)
        if self.hidden:
            start = f"after {listing(f'{name}()' for name in resets)}" if resets else "as the file saved it"
            paths = listing(memory.input.name.removeprefix(SELF) for memory in self.hidden)
            self.settings += (Setting(name="memory", value=paths, origin=f"forward writes it; episodes start {start}"),)

    def _find_outputs(self) -> None:
        inputs = self.example(np.random.default_rng(0))
        # The indices and keys that lead to each output in what `forward` returns.
        self.result_paths = {name: path for name, path, _ in results_of(self._call(inputs))}
        self.start.restore()
        made = self.run(inputs)
        for memory in self.hidden:
            if made[memory.output].shape != memory.input.shape:
                raise InputError(
                    f"{self.name} remembers earlier steps in {memory.input}, which a step turns into shape "
                    f"{list(made[memory.output].shape)}. Give that buffer its final shape from the start."
                )
        self.outputs = tuple(Value.of(name, array) for name, array in made.items())


def _array(value: Any) -> Array:
    return np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _told(name: str, dtype: str, hints: shapes.ShapeHints, example: Value | None) -> list[Value]:
    """What the user or the file's traced example says that an input may be."""
    given = [hints.by_name[name]] if name in hints.by_name else hints.likely(name)
    kinds = [hints.dtypes[name]] if name in hints.dtypes else [dtype, "int64"]
    values = [Value(name, kind, shape) for kind in kinds for shape in given]
    if example is not None and name not in hints.by_name:
        axes = range(min(2, len(example.shape) - 1))  # A recurrent layer has its batch second.
        ones = [(*example.shape[:axis], 1, *example.shape[axis + 1 :]) for axis in axes]
        values += [Value(name, example.dtype, shape) for shape in (*ones, example.shape)]
    return values


def _tensors_in(graph: Any, attributes: dict[str, Any]) -> dict[str, Tensor]:
    """Weights are attributes, or constants in a frozen file."""
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    found = {path: value for path, value in attributes.items() if isinstance(value, Tensor)}
    return found | {name: tensor for name, _, tensor in results_of(constants)}


def _sizes_in(graph: Any) -> list[int]:
    constants = (node.output().toIValue() for node in nodes_of(graph) if node.kind() == "prim::Constant")
    return [value for value in constants if type(value) is int and 1 < value <= shapes.MAX_INPUT_ELEMENTS >> 8]


def _widths(weights: dict[str, Tensor], others: list[int]) -> list[int]:
    """What a layer reads comes before what only a slice or a reshape mentions."""
    read = [weight.shape[1] for weight in weights.values() if weight.dim() > 1]
    sizes = [size for weight in weights.values() for size in weight.shape]
    return [width for width in dict.fromkeys([*read, *sizes, *sorted(others)]) if width > 1]


def _shapes_of_several_inputs(weights: dict[str, Tensor]) -> list[Shape]:
    """The states of recurrent layers, then rows of the widths that layers read, then narrow rows."""
    states: list[Shape] = []
    for path, weight in weights.items():
        if path.endswith("weight_hh_l0"):
            layers = sum(other.startswith(path[:-1]) for other in weights)
            states.append((layers, 1, weight.shape[1]))
    widths = _widths(weights, list(range(2, _NARROW)))
    steps: list[Shape] = [(1, 1, weight.shape[1]) for path, weight in weights.items() if path.endswith("weight_ih_l0")]
    return [*states, *steps, *((1, width) for width in widths), (1, 1)]
