"""Loads a family's weights, in our layout or upstream's, and saves them with the options that they need."""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.contract.record import first_problem
from policyport.models.catalogue import find_family
from policyport.models.families.base import FamilyNetwork
from policyport.models.fitting import flatten
from policyport.models.step.policy import Policy

# What DistributedDataParallel, torch.compile and Policy put before a network's own keys.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|step\.network\.)+")
_NAMED = 6
_CONFIG = TypeAdapter(dict[str, Any])


def upstream_names(network: nn.Module) -> dict[str, str]:
    """Upstream's key for each of ours."""
    return {key: re.sub(r"cells\.(\d+)\.(\w+)$", r"\2_l\1", _rename(network, key)) for key in network.state_dict()}


def _rename(module: nn.Module, key: str) -> str:
    """A module's `key_map` gives upstream's name for paths below it. The longest path that fits is taken."""
    key_map: dict[str, str] = getattr(module, "key_map", {})
    path = max((x for x in key_map if f"{key}.".startswith(f"{x}.")), key=len, default=key.partition(".")[0])
    inner = _rename(module.get_submodule(path), key[len(path) + 1 :]) if path != key else ""
    return ".".join(filter(None, [key_map.get(path, path), inner]))


def load_upstream(network: FamilyNetwork, state_dict: Mapping[str, Any]) -> None:
    """Load the upstream class's state_dict. Any missing, extra or misshapen weight is refused by name."""
    _load(network, state_dict, upstream_only=True)


def load_weights(policy: Policy, state_dict: Mapping[str, Any]) -> None:
    """Load the state_dict of a policy, of its network, or of the upstream class. A refusal loads nothing."""
    network = _family_network(policy)
    before = dict(_recipe(network)[1])
    _load(network, state_dict, upstream_only=False)
    decided = {name: json.dumps(value) for name, value in _recipe(network)[1].items() if value != before[name]}
    settings = [
        x.model_copy(update={"value": decided[x.name], "origin": "the weights"}) if x.name in decided else x
        for x in policy.source.settings
    ]
    policy.source = policy.source.model_copy(update={"settings": tuple(settings)})


def save_weights(policy: Policy, path: str | PathLike[str]) -> None:
    """Write safetensors that also name the family and its options, so that nobody has to guess an activation."""
    network = _family_network(policy)
    family, config = _recipe(network)
    weights = {key: value.cpu().contiguous().clone() for key, value in network.state_dict().items()}
    safetensors.torch.save_file(weights, path, {"family": family, "config": json.dumps(config)})


def saved_options(path: str | PathLike[str], family: str) -> dict[str, Any]:
    """The options that `save_weights` recorded, by dotted name, for `build_policy`. Other files record none."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return {}
    if not {"family", "config"} <= metadata.keys():
        return {}
    if metadata["family"] != family:
        raise InputError(f"{path} holds weights of {metadata['family']}, not {family}. Name that family instead.")
    try:
        config = _CONFIG.validate_json(metadata["config"])
    except ValidationError as error:
        raise InputError(f"The options in {path} are damaged ({first_problem(error)}). Save it again.") from error
    return flatten(find_family(family).parse(config).model_dump(mode="json"))


def _family_network(policy: Policy) -> FamilyNetwork:
    if not isinstance(policy.network, FamilyNetwork):
        raise InputError("This policy was imported, and has its checkpoint's weights. Pass one from build_policy.")
    return policy.network


def _recipe(network: FamilyNetwork) -> tuple[str, dict[str, Any]]:
    return network.recipe or (type(network).__name__, {})


def _load(network: FamilyNetwork, state_dict: Mapping[str, Any], upstream_only: bool) -> None:
    found = {_WRAPPERS.sub("", str(key)): value for key, value in state_dict.items()}
    if len(found) != len(state_dict):
        raise InputError("The state_dict holds a weight twice, under different wrappers. Save one network alone.")
    found = {key: value for key, value in found.items() if not any(map(key.startswith, network.unused_keys))}
    with network.adapted_to(found.keys()):
        current = network.state_dict()
        layouts = [upstream_names(network), *([] if upstream_only else [{key: key for key in current}])]
        names = min(layouts, key=lambda layout: len(found.keys() ^ set(layout.values())))
        expected = {names[key]: value for key, value in current.items()}
        _check(_recipe(network)[0], found, expected, network.optional_keys)
        network.load_state_dict({key: found.get(names[key], value) for key, value in current.items()})


def _check(family: str, found: dict[str, Any], expected: dict[str, Tensor], optional: tuple[str, ...]) -> None:
    shared = [key for key in expected if key in found]
    problems = {
        "missing": [key for key in expected if key not in found and key not in optional],
        "extra": [key for key in found if key not in expected],
        "not tensors": [key for key in shared if not torch.is_tensor(found[key])],
        "wrong shape": [
            f"{key} is {list(found[key].shape)}, not {list(expected[key].shape)}"
            for key in shared
            if torch.is_tensor(found[key]) and found[key].shape != expected[key].shape
        ],
    }
    if any(problems.values()):
        listed = " ".join(f"{kind.capitalize()}: {_some(keys)}." for kind, keys in problems.items() if keys)
        raise InputError(
            f"These weights do not fit {family} as it was built. {listed} "
            f"Give the spaces and options that they were trained with; `policyport families {family}` lists them."
        )


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return "; ".join(names[:_NAMED]) + (f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
