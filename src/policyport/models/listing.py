"""The options that a user may set, with their defaults and allowed values."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic_core import to_jsonable_python

from policyport.models.catalogue import Family
from policyport.models.fitting import read_observation
from policyport.models.options.base import Flat, Options


class OptionRow(NamedTuple):
    name: str
    # What `build_policy` uses for the family's example spaces.
    default: Any
    # The allowed values, where they can be listed.
    choices: list[Any]
    # The types of backbone or representation that have this option. Empty for any other option.
    types: list[str]


def option_rows(family: Family) -> list[OptionRow]:
    presets = _presets(family, {})
    rows: list[OptionRow] = []
    for name in family.options.free_names():
        field = family.options.model_fields[name]
        groups = [x for x in _alternatives(field.annotation) if isinstance(x, type) and issubclass(x, Options)]
        if not groups:
            rows.append(_row(family.options, name, name, presets))
        elif field.discriminator is None:
            rows += [_row(groups[0], inner, f"{name}.{inner}", presets) for inner in groups[0].free_names()]
        else:
            rows += _typed_rows(family, name, groups)
    return rows


def _presets(family: Family, given: Flat) -> Flat:
    return family.options.presets(read_observation(family.example[0])[0], given)


def _typed_rows(family: Family, name: str, groups: list[type[Options]]) -> list[OptionRow]:
    by_type = {group.model_fields["type"].default: group for group in groups}
    rows = [OptionRow(f"{name}.type", _presets(family, {})[f"{name}.type"], list(by_type), [])]
    for kind, group in by_type.items():
        presets = _presets(family, {f"{name}.type": kind})
        for inner in group.free_names():
            if inner != "type":
                rows.append(_row(group, inner, f"{name}.{inner}", presets)._replace(types=[kind]))
    return rows


def _row(group: type[Options], name: str, dotted: str, presets: Flat) -> OptionRow:
    field = group.model_fields[name]
    parts = list(_alternatives(field.annotation))
    listed = not any(isinstance(part, type) or get_origin(part) for part in parts)
    return OptionRow(dotted, to_jsonable_python(presets.get(dotted, field.default)), parts if listed else [], [])


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The literal values and the other types that an annotation is a union of."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (None, tuple):
        yield None if annotation is type(None) else annotation
    else:
        for argument in arguments:
            yield from _alternatives(argument)


def chosen_values(options: Options, prefix: str = "") -> Flat:
    """By dotted name, the value of each option that the spaces do not decide."""
    values: Flat = {}
    for name in options.free_names():
        value = getattr(options, name)
        values |= chosen_values(value, f"{prefix}{name}.") if isinstance(value, Options) else {prefix + name: value}
    return values
