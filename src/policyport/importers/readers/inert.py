"""What stands in for the classes, functions and objects that a pickle names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyport.importers.readers.limits import plain_parts


@dataclass(frozen=True)
class Global:
    """The name of a class or function. It is never imported."""

    module: str
    name: str

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Inert:
    """A call that was not made, and what the pickle then put into its result."""

    # A Global, or an Inert where the class itself was pickled by value.
    kind: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    # What a subclass of list or set, or of dict, was filled with.
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The class's own name, without its module."""
        return name_of(self.kind)

    @property
    def fields(self) -> dict[Any, Any]:
        """The object's attributes."""
        return self.state if isinstance(self.state, dict) else {}

    def __repr__(self) -> str:
        return f"<{self.name}>"


def name_of(kind: Any) -> str:
    """The name of a class, whether a pickle refers to it or holds its code, as cloudpickle does for a script's."""
    match kind:
        case Global(name=name):
            return name
        case Inert(Global(name="_make_skeleton_class"), (_, str(name), *_)):
            return name
        case Inert(Global(name="_rehydrate_skeleton_class"), (Inert(args=(_, str(name), *_)), *_)):
            return name
    return "unnamed object"


def plain(value: Any) -> Any:
    """The dict or list inside a config library's subclass of one, and the Python number inside a NumPy scalar."""
    match value:
        case np.generic():
            return value.item()
        case Inert(args=(dict() | list() as contents,), state=None):
            return contents
        case Inert() if value.entries or value.items:
            return value.entries or value.items
    return value


def parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Inert):
        return (value.kind, value.args, value.state, value.items, value.entries)
    return plain_parts(value)
