"""Finds the attributes in which a TorchScript module remembers earlier steps."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyport.importers.foreign.script_file import attributes_of, nodes_of, owner_of

_WRITES_FIRST_ARGUMENT = re.compile(r"[\w:.]+\([^,]*\(\w!")
_RETURNS_A_VIEW = re.compile(r"[\w:.]+\(Tensor\(a")


class Writes(NamedTuple):
    """Attribute paths that `forward` may change."""

    assigned: list[str]
    in_place: list[str]
    # Assigned before they are read, so they carry nothing over.
    scratch: list[str]


class Snapshot:
    """A module's attributes at the start of an episode."""

    def __init__(self, module: Any) -> None:
        self.module, self._originals = module, attributes_of(module)
        self.values = {path: _copied(value) for path, value in self._originals.items()}
        self._stamps = {path: _stamp(value) for path, value in self._originals.items()}

    def changed(self) -> list[str]:
        return [path for path, value in attributes_of(self.module).items() if _stamp(value) != self._stamps[path]]

    def restore(self) -> None:
        for path in self.changed():
            original = self._originals[path]
            value = original.copy_(self.values[path]) if isinstance(original, Tensor) else _copied(self.values[path])
            owner, name = owner_of(self.module, path)
            owner.setattr(name, value)
            self._stamps[path] = _stamp(owner.getattr(name))


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _stamp(value: Any) -> Any:
    """Differs after any write, even one that leaves the numbers as they were."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value._version
    if isinstance(value, list | tuple | dict):
        return [_stamp(part) for part in (value.values() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, int | float | str | None) else type(value)


def frozen_forward(module: Any, kept: Iterable[str]) -> Any:
    """A copy of the graph in which most attributes that never change are constants."""
    frozen = torch._C._freeze_module(module._c, list(kept))
    return frozen._get_method("forward").graph.copy()


def attribute_path(node: Any) -> str:
    """Of a prim::GetAttr or prim::SetAttr."""
    parent = node.inputsAt(0).node()
    return (f"{attribute_path(parent)}." if parent.kind() == "prim::GetAttr" else "") + node.s("name")


def writes_in(graph: Any) -> Writes:
    """Read from the code, so that a write which only some steps make is found too."""
    writes, seen = Writes([], [], []), set()
    unconditional = set(graph.nodes())
    for node in nodes_of(graph):
        if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
            path = attribute_path(node)
            if node.kind() == "prim::SetAttr":
                writes.assigned.append(path)
                if path not in seen and node in unconditional:
                    writes.scratch.append(path)
            seen.add(path)
        elif _WRITES_FIRST_ARGUMENT.match(node.schema()):
            written = node.inputsAt(0).node()
            while _RETURNS_A_VIEW.match(written.schema()):
                written = written.inputsAt(0).node()
            if written.kind() == "prim::GetAttr":
                writes.in_place.append(attribute_path(written))
    return writes
