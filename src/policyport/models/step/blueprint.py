"""A policy as JSON and safetensors, so that a bundle rebuilds it in eager mode without a pickle.

A family is stored as its name and options. Any other module is stored as its class name and constructor
arguments, and only the classes listed here are ever built.
"""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from pydantic import JsonValue
from torch import nn

from policyport.contract.actions import ActionRule, StepOptions
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.record import Record
from policyport.contract.spaces import Space
from policyport.models.blocks import layers, routing
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.chain import Chain, Constant, StateDependentLogStd
from policyport.models.network import Network
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy
from policyport.models.step.views import View

_CLASSES: tuple[type[nn.Module], ...] = (
    *layers.ACTIVATIONS.values(),
    *(nn.CELU, nn.Hardswish, nn.Hardtanh, nn.PReLU, nn.ReLU6, nn.Softsign, nn.Softmax),
    *(
        nn.Linear,
        nn.Conv2d,
        nn.MaxPool2d,
        nn.Flatten,
        nn.Dropout,
        nn.LayerNorm,
        nn.BatchNorm1d,
        nn.BatchNorm2d,
    ),
    *(layers.ToFloat, layers.Normalizer, layers.OneHot, layers.Reshape, layers.Permute, layers.Mean),
    *(routing.Branches, routing.Columns, routing.Residual, routing.Bypassed, routing.Log, routing.Share, nn.RMSNorm),
    *(Recurrent, Encoder, Chain, Constant, StateDependentLogStd),
)
_BY_NAME = {kind.__name__: kind for kind in _CLASSES}


class NotRebuildable(Exception):
    """The policy holds someone's own module, whose code a bundle cannot carry."""


class Blueprint(Record):
    network: JsonValue
    encoder: JsonValue
    observation_space: Space
    action_space: Space | None
    source: Source
    options: StepOptions
    float64_ports: tuple[str, ...]


def dump_policy(policy: Policy) -> tuple[bytes, bytes]:
    """The blueprint as JSON, and the weights as safetensors."""
    blueprint = Blueprint(
        network=_describe(policy.network),
        encoder=_describe(policy.step.encoder),
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        source=policy.source,
        options=policy.options,
        float64_ports=policy.float64_ports,
    )
    # Copies, because safetensors refuses tensors that share memory.
    weights = {key: value.contiguous().clone() for key, value in policy.state_dict().items()}
    return blueprint.model_dump_json(indent=1).encode(), safetensors.torch.save(weights)


def load_policy(description: bytes, weights: bytes) -> Policy:
    blueprint = Blueprint.model_validate_json(description)
    with torch.random.fork_rng(devices=[]):  # Initialising layers must not move the caller's random stream.
        policy = Policy(
            _build(blueprint.network),
            _build(blueprint.encoder),
            blueprint.observation_space,
            blueprint.action_space,
            blueprint.source,
            options=blueprint.options,
            float64_ports=blueprint.float64_ports,
        )
    policy.load_state_dict(safetensors.torch.load(weights))
    return policy.eval().requires_grad_(False)


def _describe(value: Any) -> Any:
    if isinstance(value, Network) and value.recipe is not None:
        return {"family": value.recipe[0], "options": value.recipe[1]}
    if type(value) is nn.Sequential:
        return {"sequence": {name: _describe(layer) for name, layer in value._modules.items()}}
    if isinstance(value, Mapping | nn.ModuleDict):
        return {"mapping": {name: _describe(item) for name, item in value.items()}}
    if isinstance(value, list | tuple | nn.ModuleList):
        return [_describe(item) for item in value]
    if isinstance(value, View):
        return {"view": {name: _describe(item) for name, item in dataclasses.asdict(value).items()}}
    if isinstance(value, ActionRule):
        return {"rule": value.model_dump()}
    if isinstance(value, nn.Module):
        return {"layer": type(value).__name__, "arguments": _arguments(value)}
    return value


def _arguments(layer: nn.Module) -> dict[str, Any]:
    if type(layer) not in _CLASSES or layer._forward_hooks or layer._forward_pre_hooks:
        raise NotRebuildable(type(layer).__name__)
    names = [name for name in inspect.signature(type(layer)).parameters if hasattr(layer, name)]
    # torch's layers take `bias` as a flag, and keep the tensor under that name.
    return {name: layer.bias is not None if name == "bias" else _describe(getattr(layer, name)) for name in names}


def _build(description: Any) -> Any:
    match description:
        case {"family": family, "options": options}:
            from policyport.models.catalogue import build_model  # Imported policies need no family.

            return build_model(family, **options)
        case {"sequence": named}:
            return nn.Sequential(OrderedDict((name, _build(layer)) for name, layer in named.items()))
        case {"mapping": named}:
            return {name: _build(item) for name, item in named.items()}
        case {"view": fields}:
            return View(**fields)
        case {"rule": fields}:
            return ActionRule(**fields)
        case {"layer": name, "arguments": arguments} if name in _BY_NAME:
            return _BY_NAME[name](**{key: _build(item) for key, item in arguments.items()})
        case dict():
            raise InputError(f"The bundle describes an unknown layer: {description}. Upgrade policyport.")
        case list():
            return [_build(item) for item in description]
    return description
