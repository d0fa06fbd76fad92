"""Builds a deployable policy from a family and an environment's spaces."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import nn

import policyport
from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting, Source
from policyport.contract.ports import observation_leaves
from policyport.models.blocks.layers import Permute, Reshape, ToFloat
from policyport.models.catalogue import Family, find_family
from policyport.models.families.base import FamilyNetwork
from policyport.models.fitting import Fit, ImageLayout, fit
from policyport.models.listing import chosen_values
from policyport.models.options.base import IMAGE_LAYOUTS
from policyport.models.step.encoder import Encoder, flat_features
from policyport.models.step.policy import Policy


def build_policy(
    name: str,
    observation_space: Any,
    action_space: Any = None,
    *,
    seed: int | None = None,
    image_layout: ImageLayout | None = None,
    **options: Any,
) -> Policy:
    """A freshly initialised policy of the family `name`. Train `policy.network`, or load weights into it.

    The spaces are gymnasium's. A family that does not act ignores `action_space`. A `seed` fixes the weights
    and leaves torch's own random stream alone. An image's channels are taken to be its shorter end, unless
    `image_layout` says "hwc" or "chw". `policyport families NAME` lists the options.
    """
    family = find_family(name)
    observations = spaces.as_space(observation_space)
    actions = spaces.as_space(action_space) if family.actions and action_space is not None else None
    fitted = fit(family, observations, actions, options, image_layout)
    with nullcontext() if seed is None else _seeded(seed):
        network = family.build(fitted.options)
    source = _source(family, fitted, network, observations, actions)
    return Policy(network, _encoder(observations, fitted), observations, actions, source)


def spaces_of(name: str) -> tuple[spaces.Space, spaces.Space | None]:
    """The observation and action spaces that a family is shown, tested and timed with."""
    return find_family(name).example


def example_policy(name: str, seed: int = 0, **options: Any) -> Policy:
    return build_policy(name, *spaces_of(name), seed=seed, **options)


@contextmanager
def _seeded(seed: object) -> Iterator[None]:
    """On one thread, because the rounding of an orthogonal initialisation depends on their number."""
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 1 << 63):
        raise InputError(f"The seed is {seed!r}. Use a whole number from 0.")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            yield
    finally:
        torch.set_num_threads(threads)


def _encoder(space: spaces.Space, fitted: Fit) -> Encoder:
    if not isinstance(space, spaces.Box) or not space.shape or fitted.wanted == "flat":
        leaves = observation_leaves(space)
        names = [f"obs.{key}" for key in space.spaces] if isinstance(space, spaces.Dict) else list(leaves)
        return Encoder(names, [flat_features(leaves[name])[0] for name in names], joined=True)
    if fitted.wanted == "array":
        return Encoder(["obs"], [ToFloat()])
    # An image keeps its type: whether to divide it by 255 is the network's decision.
    if len(space.shape) == 2:
        return Encoder(["obs"], [Reshape([*space.shape, 1] if fitted.wanted == "hwc" else [1, *space.shape])])
    order = (0, 2, 3, 1) if fitted.wanted == "hwc" else (0, 3, 1, 2)
    return Encoder(["obs"], [nn.Identity() if fitted.found == fitted.wanted else Permute(order)])


def _source(
    family: Family, fitted: Fit, network: FamilyNetwork, observations: spaces.Space, actions: spaces.Space | None
) -> Source:
    settings = [
        Setting(name=name, value=json.dumps(value), origin="given" if name in fitted.given else "default")
        for name, value in chosen_values(fitted.options).items()
    ]
    rule, views = network.action_rule(), network.views()
    remembered = dict.fromkeys(view.data_col or name for name, view in views.items() if view.used_for_compute_actions)
    continuous = isinstance(actions, spaces.Box | spaces.Tuple)
    steps = {
        "encodes observations as one vector": not isinstance(observations, spaces.Box),
        f"reads images as {str(fitted.found).upper()}": fitted.wanted in IMAGE_LAYOUTS,
        "normalises observations": network.statistics() is not None,
        f"remembers {', '.join(remembered)}": bool(remembered),
        "rescales actions from [-1, 1] to their bounds": continuous and rule.rescale,
        "clips actions to their bounds": continuous,
    }
    return Source(
        name=family.name,
        library="policyport",
        version=policyport.__version__,
        model=family.name,
        settings=tuple(settings),
        inside=tuple(step for step, done in steps.items() if done),
    )
