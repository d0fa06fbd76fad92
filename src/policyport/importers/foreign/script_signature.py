"""The tensors that a TorchScript `forward` takes and returns, however they are nested, as flat named values."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from policyport.contract.errors import InputError

# A name for a tensor, or a tuple, list or dict of layouts.
Layout = Any


def argument_layouts(label: str, schema: Any, named: Collection[str]) -> dict[str, Layout]:
    """The arguments to pass. A list or dict has the members that `named` gives it, such as `images.0`.

    An optional argument is passed only if the file returns more than its action: it may then be memory.
    """
    returns_more = schema.returns[0].type.kind() != "TensorType"
    layouts = {}
    for argument in schema.arguments[1:]:
        layout = _layout(argument.name, argument.type, named)
        is_named = any(name.partition(".")[0] == argument.name for name in named)
        if layout is not None and (not argument.has_default_value() or returns_more or is_named):
            layouts[argument.name] = layout
        elif not argument.has_default_value():
            advice = "Export the policy again with tensors as its only arguments."
            if argument.type.kind() in ("ListType", "DictType"):
                member = f"{argument.name}.{'0' if argument.type.kind() == 'ListType' else 'KEY'}"
                advice = f"Name its members, as in --input-shapes '{{{member}: [1, 48]}}'."
            raise InputError(f"{label} takes the argument {argument.name!r}, a {argument.type}. {advice}")
    if not layouts:
        raise InputError(f"{label} takes no tensor, so it is not a policy. Export it again.")
    return layouts


def _layout(name: str, kind: Any, named: Collection[str]) -> Layout | None:
    members = [each for each in named if each.startswith(f"{name}.")]
    match kind.kind():
        case "TensorType":
            return name
        case "OptionalType":
            return _layout(name, kind.getElementType(), named)
        case "TupleType":
            parts = tuple(_layout(f"{name}.{index}", part, named) for index, part in enumerate(kind.elements()))
            return None if None in parts else parts
        case "ListType" if kind.getElementType().kind() == "TensorType" and members:
            return [f"{name}.{index}" for index in range(len(members))]
        case "DictType" if kind.getValueType().kind() == "TensorType" and members:
            return {member.removeprefix(f"{name}."): member for member in members}
    return None


def names_in(layout: Layout) -> list[str]:
    if isinstance(layout, str):
        return [layout]
    return [name for part in (layout.values() if isinstance(layout, dict) else layout) for name in names_in(part)]


def filled(layout: Layout, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(layout, str):
        return tensors[layout]
    if isinstance(layout, dict):
        return {key: filled(part, tensors) for key, part in layout.items()}
    return type(layout)(filled(part, tensors) for part in layout)


def results_of(
    result: Any, name: str = "", path: tuple[Any, ...] = ()
) -> Iterator[tuple[str, tuple[Any, ...], Tensor]]:
    """Each returned tensor: its name, the indices and keys that lead to it, and its value."""
    if isinstance(result, torch.Tensor):
        yield (name if name[:1].isalpha() else f"output_{name}".rstrip("_")), path, result
    elif isinstance(result, dict | tuple | list):
        members = result.items() if isinstance(result, dict) else enumerate(result)
        for key, member in members:
            label = result._fields[key] if hasattr(result, "_fields") else key
            yield from results_of(member, f"{name}_{label}" if name else str(label), (*path, key))
