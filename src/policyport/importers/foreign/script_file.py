"""Loads a TorchScript file for the CPU, and reads what it holds."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from policyport.contract.errors import InputError
from policyport.importers.foreign.program import Value
from policyport.importers.readers.archive import Archive, map_file
from policyport.importers.readers.weights import read_traced_example

_EXTRA = "extra/"


def load_script(path: Path) -> tuple[Any, dict[str, bytes]]:
    """The module in eval mode with its calls inlined, and the extra files that its author stored with it."""
    archive = Archive(map_file(path), str(path))
    archive.check_unpacked_size()
    extra_files = {name.removeprefix(_EXTRA): archive.read(name) for name in archive.names if name.startswith(_EXTRA)}
    try:
        module = torch.jit.load(path, map_location="cpu")
    except Exception as error:  # torch reports damage through several exception types.
        raise InputError(
            f"torch cannot load {path} as TorchScript ({cause_of(error)}). Copy or export it again."
        ) from error
    if not module._c._has_method("forward"):
        raise InputError(f"{path} has no forward method. Export the policy again with one.")
    for method in module._c._method_names():
        graph = module._c._get_method(method).graph
        with optimized_execution(True):  # Without it, torch inlines only one level of calls.
            torch._C._jit_pass_inline(graph)
        _move_to_cpu(graph)
    return module.eval(), extra_files


def traced_inputs(path: Path) -> dict[str, Value]:
    """The example that torch.jit.trace has stored since torch 2.0, by the name of each argument or its member.

    torch's own `_restore_shapes` loses it if `forward` writes to an input.
    """
    archive = Archive(map_file(path), str(path))
    if "traced_inputs.pkl" not in archive:
        return {}
    examples = read_traced_example(archive.read("traced_inputs.pkl"), str(path)).get("forward", ())
    arguments = torch.jit.load(path, map_location="cpu").forward.schema.arguments[1:]
    pairs = zip(arguments, examples, strict=True) if len(arguments) == len(examples) else ()
    return {value.name: value for argument, example in pairs for value in _values_in(argument.name, example)}


def _values_in(name: str, example: Any) -> Iterator[Value]:
    if isinstance(example, torch.Tensor):
        yield Value(name, str(example.dtype).removeprefix("torch."), tuple(example.shape))
    elif isinstance(example, tuple | list | dict):
        for key, member in example.items() if isinstance(example, dict) else enumerate(example):
            yield from _values_in(f"{name}.{key}", member)


def cause_of(error: Exception) -> str:
    """The interpreter's errors end with their cause, after a traceback of the saved code."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return (lines[-1] if "TorchScript interpreter" in lines[0] else lines[0])[:300]


def nodes_of(block: Any) -> Iterator[Any]:
    """Every node of a graph in order, those in branches and loops included."""
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from nodes_of(inner)


def attributes_of(module: Any) -> dict[str, Any]:
    """Parameters, buffers and plain attributes, by dotted path."""
    named = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {path: value for path, value in named if not isinstance(value, torch._C.ScriptModule)}


def owner_of(module: Any, path: str) -> tuple[Any, str]:
    """The compiled module that holds an attribute, and its name there."""
    *parents, name = path.split(".")
    owner = module._c
    for parent in parents:
        owner = owner.getattr(parent)
    return owner, name


def start_episode(module: Any) -> list[str]:
    """Call the reset methods that need no argument. Returns their names."""
    names = [name for name in module._c._method_names() if re.match(r"(reset|clear)(?!_param)", name)]
    methods = {name: module._c._get_method(name) for name in names}
    called = [name for name in names if all(x.has_default_value() for x in methods[name].schema.arguments[1:])]
    for name in called:
        methods[name]()
    return called


def _move_to_cpu(graph: Any) -> None:
    """A file traced on a GPU names that device in its code, which `map_location` does not change."""
    for node in graph.findAllNodes("prim::Constant"):
        value = node.output()
        names_device = any(use.user.kind() == "aten::device" for use in value.uses())
        if value.type().kind() == "DeviceObjType" or (names_device and value.type().kind() == "StringType"):
            node.s_("value", "cpu")
