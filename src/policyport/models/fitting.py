"""Fits a family to spaces: works out its sizes, its presets, and the form in which it reads observations."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import observation_leaves
from policyport.models.catalogue import Family
from policyport.models.options.base import IMAGE_LAYOUTS, ActionSpace, Flat, Layout, Observation, Options

ImageLayout = Literal["hwc", "chw"]
_MAX_NESTING = 4


class Fit(NamedTuple):
    options: Options
    # The dotted names that the caller set.
    given: frozenset[str]
    # The axes of the environment's image, if it can be read as one, and the form that the network wants.
    found: ImageLayout | None
    wanted: Layout


def fit(
    family: Family,
    observation_space: spaces.Space,
    action_space: spaces.Space | None,
    given: Mapping[str, Any],
    image_layout: ImageLayout | None = None,
) -> Fit:
    observation, found = read_observation(observation_space, image_layout)
    given = _dotted(family, given)
    chosen = family.options.presets(observation, given) | given
    wanted = family.options.layout(chosen)
    shape = (math.prod(observation.shape),) if wanted == "flat" else observation.shape
    if wanted in IMAGE_LAYOUTS:
        if observation.image is None:
            raise InputError(
                f"With these options {family.name} reads images, but observations are "
                f"{spaces.describe_space(observation_space)}. It allows: a Box of [H, W, C], [C, H, W] or [H, W]."
            )
        shape = observation.image if wanted == "hwc" else (observation.image[2], *observation.image[:2])
    sizes = flatten(family.options.from_spaces(shape, _read_action(family, action_space), chosen))
    options = family.parse(nest(chosen | sizes))
    for name in sizes.keys() & given.keys():
        if family.parse(nest(chosen | sizes | {name: given[name]})) != options:
            raise InputError(
                f"{family.name}: {name} is {given[name]!r}, but the spaces make it {sizes[name]!r}. "
                "Give the spaces that the weights and options were made for."
            )
    return Fit(options, frozenset(given), found, wanted)


def _dotted(family: Family, given: Mapping[str, Any]) -> Flat:
    """`backbone="nature_cnn"` is short for its type."""
    typed = {name for name, field in family.options.model_fields.items() if field.discriminator}
    return flatten({name: {"type": x} if name in typed and isinstance(x, str) else x for name, x in given.items()})


def read_observation(space: spaces.Space, layout: ImageLayout | None = None) -> tuple[Observation, ImageLayout | None]:
    leaves = observation_leaves(space).values()
    if layout not in (None, "hwc", "chw"):
        raise InputError(f"Unknown image_layout {layout!r}. Use 'hwc' or 'chw'.")
    if not isinstance(space, spaces.Box):
        return Observation((sum(map(_width, leaves)),)), None
    match space.shape:
        case (height, width):
            side = min(height, width) if space.dtype == "uint8" else 0
            return Observation(space.shape, (height, width, 1), side), "hwc"
        case (first, middle, last):
            layout = layout or ("chw" if first < last and first <= middle else "hwc")
            image = (first, middle, last) if layout == "hwc" else (middle, last, first)
            return Observation(space.shape, image, min(image[:2])), layout
    return Observation(space.shape or (1,)), None


def _width(leaf: spaces.Leaf) -> int:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return sum(spaces.categories(leaf)[0])
    return math.prod(leaf.shape)


def _read_action(family: Family, space: spaces.Space | None) -> ActionSpace | None:
    if not family.actions:
        return None
    if space is None:
        raise InputError(f"{family.name} acts, so it needs an action space. Pass the environment's.")
    readable = not isinstance(space, spaces.Tuple) or "hybrid" in family.actions
    action = ActionSpace.of(space) if readable else None
    if action is None or action.type not in family.actions:
        raise family.wrong_actions(spaces.describe_space(space))
    if isinstance(space, spaces.Box) and not space.dtype.startswith("float"):
        raise InputError(f"{spaces.describe_space(space)} holds whole numbers. Describe those as MultiDiscrete.")
    if isinstance(space, spaces.Tuple) and (count := spaces.hybrid_parts(space)[0].n) != action.width:
        raise InputError(
            f"{family.name} needs a Box of parameters for each of the {count} choices, not {action.width}."
        )
    return action


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    """Nested options by dotted name."""
    if prefix.count(".") > _MAX_NESTING:
        raise InputError(f"The option {prefix[:-1]} is nested too deeply. Options have at most two levels.")
    flat: Flat = {}
    for name, value in nested.items():
        value = dict(value) if isinstance(value, BaseModel) else value
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, dot, inner = name.partition(".")
        if group in nested and not (dot and isinstance(nested[group], dict)):
            raise InputError(f"{group} is a group of options. Set its members, as in {group}.<name>.")
        if dot:
            nested.setdefault(group, {})[inner] = value
        else:
            nested[name] = value
    return nested
