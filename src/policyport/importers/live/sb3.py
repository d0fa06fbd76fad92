"""The importer of a live Stable-Baselines3 model or policy, with any features extractor."""

import sys
from typing import Any

import numpy as np
import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting, Source
from policyport.contract.ports import example_inputs, observation_leaves
from policyport.importers.live.environment import surroundings_of
from policyport.importers.live.own_code import OwnCode, running
from policyport.importers.live.probes import probe_rows, random_observations
from policyport.importers.options import ImportOptions
from policyport.importers.readers.inert import Global
from policyport.importers.sb3 import kinds
from policyport.importers.sb3.actors import EXTRACTORS
from policyport.importers.sb3.model import LIBRARY, Model, Wrappers
from policyport.importers.sb3.normalizer import is_a
from policyport.importers.sb3.policy import assemble
from policyport.importers.sb3.saved import version_numbers
from policyport.importers.sb3.step import with_normalizer
from policyport.importers.state_dict import StateDict
from policyport.models.step.policy import Policy, evaluating

_MODULE_ROUTE = (
    "Wrap what maps an observation to its action in an nn.Module, and pass that: "
    "import_policy(module, env=model.get_env())."
)
_STEPS, _TOLERANCE, _NEAR_TIES = 3, 1e-3, 0.01


def recognises(source: Any) -> bool:
    return is_a(source, "BaseAlgorithm") or _kind(source) is not None


def load(source: Any, options: ImportOptions) -> Policy:
    algorithm, policy = (source, source.policy) if is_a(source, "BaseAlgorithm") else (None, source)
    env = options.env if options.env is not None else getattr(algorithm, "env", None)
    if env is None and options.normalizer is None and _lost_its_normalizer(algorithm):
        raise InputError(
            "This model was trained behind VecNormalize and loaded without it. Pass the statistics as normalizer= "
            "(the VecNormalize or its file), or normalizer='none' if observations were not normalised."
        )
    normalization, origin, wrappers = surroundings_of(env, options)
    model = _model(algorithm, policy)
    _require_same_actions(assemble(model, None, Wrappers(), ImportOptions()), policy)
    model = model.with_source(with_normalizer(model.source, normalization, origin))
    return assemble(model, normalization, wrappers, options)


def _lost_its_normalizer(algorithm: Any) -> bool:
    """On-policy algorithms keep an original observation only behind a VecNormalize."""
    return getattr(algorithm, "_last_original_obs", None) is not None and not hasattr(algorithm, "buffer_size")


def _named(kind: type) -> Global:
    return Global(kind.__module__, kind.__name__)


def _kind(policy: Any) -> kinds.PolicyKind | None:
    return next(filter(None, (kinds.kind_of(_named(kind)) for kind in type(policy).__mro__)), None)


def _model(algorithm: Any, policy: Any) -> Model:
    kind, name = _kind(policy), type(policy).__name__
    if kind is None:
        raise InputError(f"{name} derives from none of Stable-Baselines3's policy classes. {_MODULE_ROUTE}")
    extractor = policy.get_submodule(EXTRACTORS[kind.layout])
    own_extractor = not all(map(_is_stock, extractor.modules()))
    trunk = getattr(policy, "mlp_extractor", None)
    own_trunk = trunk is not None and not _named(type(trunk)).module.startswith("stable_baselines3.")
    version = str(getattr(sys.modules.get("stable_baselines3"), "__version__", "0.0"))
    settings = [Setting(name="policy class", value=name, origin="the live model")]
    if own_extractor:
        settings.append(Setting(name="features extractor", value=type(extractor).__name__, origin="its own code"))
    called = kind.algorithm if algorithm is None else type(algorithm).__name__
    return Model(
        kind,
        _arguments(policy),
        getattr(policy, "activation_fn", kind.activation),
        StateDict(policy.state_dict(), f"The live {name}", _MODULE_ROUTE),
        spaces.as_space(policy.observation_space),
        spaces.as_space(policy.action_space),
        Source(name=called.lower(), library=LIBRARY, version=version, model=called, settings=tuple(settings)),
        version_numbers(version),
        exploration_rate=getattr(algorithm, "exploration_rate", None),
        own_extractor=(OwnCode(extractor), extractor.features_dim) if own_extractor else None,
        own_trunk=OwnCode(trunk, "forward_actor") if trunk is not None and own_trunk else None,
    )


def _is_stock(layer: nn.Module) -> bool:
    """Whether it can be part of one of the library's own extractors, which are rebuilt from their weights."""
    containers = (nn.ModuleDict, nn.Sequential, nn.Conv2d, nn.Linear, nn.ReLU, nn.Flatten)
    return type(layer) in containers or not kinds.has_own_extractor(_named(type(layer)))


def _arguments(policy: Any) -> dict[str, Any]:
    """From the policy's attributes, since a subclass may have set what `policy_kwargs` does not show."""
    found = vars(policy) | getattr(policy, "actor_kwargs", {}) | (getattr(policy, "dist_kwargs", None) or {})
    found["squash_output"] = policy.squash_output
    if hasattr(policy, "lstm_actor"):
        found["n_lstm_layers"] = policy.lstm_actor.num_layers
    if is_a(policy, "ARSPolicy"):
        found["with_bias"] = any(key.endswith("bias") for key in policy.action_net.state_dict())
    return {name: value for name, value in found.items() if name in (*kinds.ARGUMENT_TYPES, "full_std")}


def _require_same_actions(ours: Policy, theirs: Any) -> None:
    """A subclass can override anything, so the rebuilt actor is compared with its `predict`."""
    leaves, random = observation_leaves(ours.observation_space), np.random.default_rng(0)
    rows, memory = probe_rows(list(leaves.values())), None
    inputs = example_inputs(ours.input_ports(), rows)
    for _ in range(_STEPS):
        inputs |= {port: random_observations(leaf, rows, random) for port, leaf in leaves.items()}
        obs = inputs.get("obs", {port.removeprefix("obs."): inputs[port] for port in leaves})
        with running(f"{type(theirs).__name__}", _MODULE_ROUTE), evaluating(theirs):
            expected, memory = theirs.predict(obs, memory, deterministic=True)
            made = ours({name: torch.from_numpy(value) for name, value in inputs.items()})
        close = np.isclose(made["action"].numpy(), expected, _TOLERANCE, _TOLERANCE)
        if 1 - close.mean() > (0 if isinstance(ours.action_space, spaces.Box) else _NEAR_TIES):
            raise InputError(f"{type(theirs).__name__} does not act as the class that it derives from. {_MODULE_ROUTE}")
        if "next_state" in made:
            inputs["state"] = made["next_state"].numpy()
