"""The importer of any nn.Module that maps observations to actions, such as a CleanRL agent."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from policyport.contract import spaces
from policyport.contract.actions import StepOptions
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting, Source
from policyport.importers.live.environment import surroundings_of, unwrapped_spaces
from policyport.importers.live.network import OwnNetwork, Reading, recurrence_of
from policyport.importers.live.own_code import OwnCode, running
from policyport.importers.live.probes import probe_rows, random_observations
from policyport.importers.live.reading import read_call
from policyport.importers.options import ImportOptions
from policyport.importers.sb3.features import sequence
from policyport.importers.sb3.observations import Observation, plan_observations
from policyport.importers.sb3.step import described, policy_around, with_normalizer
from policyport.models.chain import Chain
from policyport.models.network import Network
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy

# Methods that return the action first. They go before `forward`, which in a SAC actor stops short of the tanh.
_ACTING_METHODS = ("get_action_and_value", "get_action", "act_inference")
_ADVICE = "Check observation_space, or name the method that acts with method=."


def recognises(source: Any) -> bool:
    return isinstance(source, nn.Module)


def load(module: nn.Module, options: ImportOptions) -> Policy:
    if isinstance(module, Policy):
        options.refuse_others((), "a policy that is already built")
        return module
    name, method = type(module).__name__, _method(module, options.method)
    space, actions = _spaces(name, options)
    if (options.frame_stack or 1) > 1 and options.frame_padding is None:
        raise InputError(
            "With frame_stack, give frame_padding: repeat for gymnasium's wrapper, zeros for VecFrameStack."
        )
    normalization, origin, wrappers = surroundings_of(None if isinstance(options.env, str) else options.env, options)
    observations = [
        dataclasses.replace(each, one_hot=False) for each in plan_observations(space, normalization, wrappers, options)
    ]
    network = _network(module, method, space, observations, actions)
    setting = Setting(name="method", value=method, origin="option" if options.method else "the module's own")
    source = Source(name=name.lower(), library="torch", version=str(torch.__version__), model=name, settings=(setting,))
    source = described(
        with_normalizer(source, normalization, origin), observations, wrappers, options, actions, network.action_rule()
    )
    return policy_around(network, observations, actions, source, StepOptions())


def _method(module: nn.Module, given: str | None) -> str:
    if type(module).__module__.startswith("torch.jit"):
        raise InputError("This is a TorchScript module. Save it with torch.jit.save and pass the file.")
    has_forward = type(module).forward is not nn.Module.forward
    for name in [given] if given else [*_ACTING_METHODS, *["forward"] * has_forward]:
        if callable(getattr(module, name, None)):
            return name
    missing = given or f"forward, {', '.join(_ACTING_METHODS)}"
    raise InputError(f"{type(module).__name__} has no method {missing}. Name the one that acts with method=.")


def _spaces(name: str, options: ImportOptions) -> tuple[spaces.Space, spaces.Leaf]:
    of_env = (None, None) if options.env is None else unwrapped_spaces(options.env)
    observations, actions = options.observation_space or of_env[0], options.action_space or of_env[1]
    if observations is None or actions is None:
        raise InputError(f"A {name} does not say what it reads. Pass env=, or observation_space= and action_space=.")
    if not isinstance(actions, spaces.Leaf):
        raise InputError(
            f"A live module cannot act in {spaces.describe_space(actions)}. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary."
        )
    return observations, actions


def _network(
    module: nn.Module, method: str, space: spaces.Space, observations: Sequence[Observation], actions: spaces.Leaf
) -> Network:
    names, layers = (
        [each.column for each in observations],
        [sequence(each.preprocessing(False)) for each in observations],
    )
    history = {name: view for each in observations for name, view in each.views().items()}
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
    code, recurrence = OwnCode(module, method), recurrence_of(module, getattr(module, method))
    network = OwnNetwork(Encoder(names, layers), keys, code, recurrence, actions, history)
    label, inputs = f"{type(module).__name__}.{method}", _probe_inputs(network, observations)
    with torch.no_grad(), running(label, _ADVICE):
        call, rows = network.call(inputs), len(inputs[names[0]])
        network.reading = read_call(call, rows, actions, label, action_first=method in _ACTING_METHODS)
        _require_pure(network, inputs, label)
    if _is_plain(module) and keys is None and network.reading == Reading() and call.outputs[0].dim() == 2:
        # A bundle can describe these, so it keeps its eager format.
        features = Encoder(names, layers, joined=True)
        return Chain(features, None, nn.Identity(), code.module, network.action_rule(), history=history)
    return network


def _is_plain(module: nn.Module) -> bool:
    only_torch = all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules())
    return only_torch and isinstance(module, nn.Sequential | nn.Linear)


def _probe_inputs(network: OwnNetwork, observations: Sequence[Observation]) -> dict[str, Tensor]:
    random, rows, inputs = np.random.default_rng(0), probe_rows([each.space for each in observations]), {}
    for each in observations:
        count = 1 if each.stack is None else each.stack.count
        frames = each.encoder(False)(torch.from_numpy(random_observations(each.port_space(), rows * count, random)))
        inputs[each.column] = frames if each.stack is None else frames.unflatten(0, (rows, count))
    if network.recurrence is not None:
        inputs["state_in_0"] = torch.from_numpy(random.normal(0, 0.5, (rows, network.recurrence.size))).float()
    return inputs


def _require_pure(network: OwnNetwork, inputs: dict[str, Tensor], label: str) -> None:
    """The step is a function of each row's own inputs."""
    first, again = network.act(inputs, False), network.act(inputs, False)
    if not first["scores"].isfinite().all():
        raise InputError(f"{label} returns NaN or infinity for ordinary observations. Check its weights.")
    if not all(first[name].equal(again[name]) for name in first):
        raise InputError(
            f"{label} answers the same observation differently each time: it keeps memory in the module, or draws "
            "noise that is not a torch distribution's. Take the memory as an argument and return it last."
        )
    fewer = network.act({name: value[:2] for name, value in inputs.items()}, False)
    scale = float(first["scores"].abs().max())
    if not torch.allclose(fewer["scores"], first["scores"][:2], rtol=1e-3, atol=1e-4 * scale):
        raise InputError(f"{label} mixes the rows of a batch. Make each row's action depend on that row alone.")
