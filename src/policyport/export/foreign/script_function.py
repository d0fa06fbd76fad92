"""Turns a TorchScript module's `forward` into a pure function, with its hidden memory passed in and out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from policyport.contract.errors import ExportError
from policyport.importers.foreign.script_file import nodes_of
from policyport.importers.foreign.script_memory import attribute_path, writes_in
from policyport.importers.foreign.script_program import NEXT, SELF, ScriptProgram
from policyport.importers.foreign.script_signature import Layout

# torch._C's graph classes have no usable annotations.
type Graph = Any
type Value = Any

_FROM_TENSOR = {bool: "aten::Bool", int: "aten::Int", float: "aten::Float"}
_TENSOR: Any = torch._C.TensorType.get()


def pure_function(program: ScriptProgram, outputs: Sequence[str]) -> Any:
    """A ScriptFunction from a list of the program's inputs to a list of these outputs. It changes nothing."""
    graph: Graph = program.graph.copy()
    _, *arguments = graph.inputs()
    listed = graph.addInput("inputs").setType(torch._C.ListType.ofTensors())
    graph.setInsertPoint(next(graph.nodes(), graph.return_node()))
    unpacked = graph.insertNode(graph.create("prim::ListUnpack", [listed], len(program.inputs))).outputs()
    tensors = {x.name: value.setType(_TENSOR) for x, value in zip(program.inputs, unpacked, strict=True)}
    if any("!" in node.schema() for node in nodes_of(graph)):  # It works in place, perhaps on what it is given.
        tensors = {name: graph.insert("aten::clone", [value]) for name, value in tensors.items()}
    for value, argument in zip(arguments, program.schema.arguments[1:], strict=True):
        layout = program.arguments.get(argument.name)
        built = _constant(graph, argument.default_value) if layout is None else _nested(graph, layout, tensors)
        value.replaceAllUsesWith(built)
    attributes = _starting_attributes(graph, program, tensors)
    _forward_attributes(graph, attributes, program.name)

    graph.setInsertPoint(graph.return_node())
    results = [
        _as_tensor(graph, attributes[name.removeprefix(NEXT)])
        if name not in program.result_paths
        else _member(graph, next(graph.outputs()), program.result_paths[name])
        for name in outputs
    ]
    graph.return_node().replaceInput(0, _construct(graph, "List", results, torch._C.ListType.ofTensors()))
    torch._C._jit_pass_dce(graph)
    for _ in range(1 + len(arguments)):
        graph.eraseInput(0)
    return torch._C._create_function_from_graph("row", graph)


def _starting_attributes(graph: Graph, program: ScriptProgram, tensors: dict[str, Value]) -> dict[str, Value]:
    """Memory comes from the inputs. What else freezing left as an attribute is a constant."""
    read = [attribute_path(node) for node in graph.findAllNodes("prim::GetAttr")]
    scratch, attributes = writes_in(graph).scratch, {}
    for path, initial in program.start.values.items():
        if (tensor := tensors.get(SELF + path)) is not None:
            attributes[path] = (
                tensor if isinstance(initial, Tensor) else graph.insert(_FROM_TENSOR[type(initial)], [tensor])
            )
        elif path in read and path not in scratch:
            attributes[path] = _constant(graph, initial)
    return attributes


def _forward_attributes(block: Any, attributes: dict[str, Value], label: str) -> None:
    """Replace each read of an attribute by the value last stored in it."""
    for node in list(block.nodes()):
        if node.kind() == "prim::SetAttr":
            attributes[attribute_path(node)] = node.inputsAt(1)
            node.destroy()
            continue
        if node.kind() == "prim::GetAttr" and attribute_path(node) in attributes:
            node.output().replaceAllUsesWith(attributes[attribute_path(node)])
        branches = [(inner, dict(attributes)) for inner in node.blocks()]
        for inner, stored in branches:
            _forward_attributes(inner, stored, label)
        for path, before in attributes.items():
            if all(stored[path] is before for _, stored in branches):
                continue
            if node.kind() != "prim::If":
                raise ExportError(f"{label} assigns {path!r} inside a loop. Assign it once, after the loop.")
            for inner, stored in branches:
                inner.registerOutput(stored[path])
            attributes[path] = node.addOutput().setType(_TENSOR if _is_tensor(before) else before.type())


def _is_tensor(value: Value) -> bool:
    return bool(value.type().kind() == "TensorType")


def _as_tensor(graph: Graph, value: Value) -> Value:
    return value if _is_tensor(value) else graph.insert("prim::NumToTensor", [value])


def _construct(graph: Graph, container: str, members: list[Value], kind: Any) -> Value:
    return graph.insertNode(graph.create(f"prim::{container}Construct", members)).output().setType(kind)


def _constant(graph: Graph, value: Any) -> Value:
    if isinstance(value, list) and value and all(isinstance(member, Tensor) for member in value):
        return _construct(graph, "List", [_constant(graph, member) for member in value], torch._C.ListType.ofTensors())
    return graph.insertConstant(value.detach() if isinstance(value, Tensor) else value)


def _nested(graph: Graph, layout: Layout, tensors: dict[str, Value]) -> Value:
    if isinstance(layout, str):
        return tensors[layout]
    if isinstance(layout, dict):
        members = [x for key, name in layout.items() for x in (graph.insertConstant(key), tensors[name])]
        return _construct(graph, "Dict", members, torch._C.DictType(torch._C.StringType.get(), _TENSOR))
    members = [_nested(graph, part, tensors) for part in layout]
    if isinstance(layout, list):
        return _construct(graph, "List", members, torch._C.ListType.ofTensors())
    return _construct(graph, "Tuple", members, torch._C.TupleType([member.type() for member in members]))


def _member(graph: Graph, value: Value, path: tuple[Any, ...]) -> Value:
    """The tensor that these indices and keys lead to."""
    kind = value.type()
    if kind.kind() == "OptionalType":
        cast = graph.insertNode(graph.create("prim::unchecked_cast", [value]))
        return _member(graph, cast.output().setType(kind.getElementType()), path)
    if not path:
        return value
    if kind.kind() == "TupleType":
        node = graph.insertNode(graph.create("prim::TupleUnpack", [value], len(kind.elements())))
        members = [member.setType(own) for member, own in zip(node.outputs(), kind.elements(), strict=True)]
        return _member(graph, members[path[0]], path[1:])
    return _member(graph, graph.insert("aten::__getitem__", [value, graph.insertConstant(path[0])]), path[1:])
