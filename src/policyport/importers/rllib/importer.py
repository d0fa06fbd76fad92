"""Imports an RLlib checkpoint. It acts as the algorithm does on raw observations with `explore=False`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from policyport.contract import spaces
from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.contract.manifest import Source
from policyport.contract.record import Record
from policyport.importers.actor import Head, constant, halves
from policyport.importers.checkpoint import Checkpoint, file_hashes
from policyport.importers.options import ImportOptions
from policyport.importers.precision import with_port_precision
from policyport.importers.readers.limits import listing, reading
from policyport.importers.readers.pickles import read_pickle
from policyport.importers.rllib.inputs import encoder_for, flat_width, read_inputs
from policyport.importers.rllib.networks import Model, ModelReader
from policyport.importers.rllib.saved import ADVICE, ALGORITHM, MODULE, Saved, read_module, read_policy, state_files
from policyport.importers.rllib.values import as_tensors
from policyport.importers.settings import RunSettings, own_options
from policyport.importers.state_dict import StateDict
from policyport.models.chain import Chain
from policyport.models.step.policy import Policy

_SAC_LOG_STD = (-5.0, 2.0)
_WEIGHT_MARKS = ("._model.0.weight", "action_branch.weight", "pi.net.mlp.0.weight")


class RllibOptions(Record):
    # The id of one of several policies.
    policy: str | None = None
    # For weights alone, which do not record these settings.
    normalize_actions: bool | None = None
    lstm_use_prev_action: bool | None = None
    lstm_use_prev_reward: bool | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    if checkpoint.kind == "folder":
        return bool(state_files(checkpoint.path))
    if checkpoint.path.name in (ALGORITHM, MODULE) and state_files(checkpoint.path.parent):
        return True
    contents = checkpoint.contents
    return isinstance(contents, Mapping) and (
        "policy_spec" in contents or _is_weights(contents) or _is_weights_by_policy(contents)
    )


def _is_weights(value: Any) -> bool:
    return isinstance(value, Mapping) and any(str(key).endswith(_WEIGHT_MARKS) for key in value)


def _is_weights_by_policy(contents: Mapping[Any, Any]) -> bool:
    """What an algorithm's `get_weights` returns."""
    return bool(contents) and all(map(_is_weights, contents.values()))


def load(checkpoint: Checkpoint, options: ImportOptions) -> Policy:
    own = own_options(RllibOptions, options)
    with reading(str(checkpoint.path), "an RLlib checkpoint of a supported version"):
        saved = _read(checkpoint, own.policy)
        weights = StateDict(as_tensors(saved.weights), str(saved.files[0]), ADVICE)
    if options.normalizer not in (None, False) or (saved.lacks_filter and options.normalizer is None):
        raise InputError(
            f"RLlib keeps its observation filter in the algorithm's checkpoint, and {saved.files[0]} is not inside "
            "one. Pass that whole folder, or --normalizer none if training used no filter."
        )
    statistics = saved.filter if options.normalizer is None else None
    given = options.given_spaces()
    observations, actions = given[0] or saved.observation_space, given[1] or saved.action_space
    if observations is None or actions is None:
        raise InputError(
            f"{checkpoint.path} holds weights alone. Give their spaces with --env ID, or pass the checkpoint."
        )
    width = flat_width(observations)
    if statistics is not None and statistics.mean.size != width:
        raise InputError(f"The filter has {statistics.mean.size} features, and observations {width}. Check the space.")

    run = RunSettings(saved.config or {}, None if saved.config is None else "the checkpoint's config")
    run.note("normalizer", "none" if statistics is None else "MeanStdFilter", saved.files[-1].name)
    reader = ModelReader(weights, run, options.activation, actions)
    model = reader.read()
    weights.require_all_used()
    action, reward = (
        run.choose(name, getattr(own, name), *reader.keys(name), kind=bool) if model.side_inputs else None
        for name in ("lstm_use_prev_action", "lstm_use_prev_reward")
    )
    inputs = read_inputs(model, width, actions, run, (action, reward), options.frame_padding)
    head = _head(model, actions, run, own.normalize_actions, reader.is_sac, "DQN" in (saved.kind or ""))
    trunk = nn.Sequential(*inputs.joined, *model.trunk)
    network = Chain(inputs.features, model.core, trunk, head.scores, head.rule, head.log_std, history=inputs.history)
    steps = {
        "flattening obs": not isinstance(observations, spaces.Box),
        "normalising obs": statistics,
        f"remembering {', '.join(network.views())}": network.views(),
        "rescaling the action from [-1, 1]": head.rule.rescale,
        "clipping the action to its bounds": isinstance(actions, spaces.Box),
    }
    source = Source(
        name=checkpoint.name,
        library="rllib",
        model=saved.kind,
        files=file_hashes(*saved.files),
        settings=tuple(run.notes),
        inside=tuple(step for step, present in steps.items() if present),
        left_to_caller=("any observation filter, which weights alone do not hold",) * (saved.config is None),
    )

    def build(float64_ports: tuple[str, ...]) -> Policy:
        encoder = encoder_for(observations, statistics, bool(float64_ports))
        return Policy(network, encoder, observations, actions, source, float64_ports=float64_ports)

    # Only a Box reaches the filter in float64: flattening rounds it first.
    return (with_port_precision(build) if isinstance(observations, spaces.Box) else build(())).eval()


def _read(checkpoint: Checkpoint, policy: str | None) -> Saved:
    path = checkpoint.path
    if checkpoint.kind == "folder" or (path.name in (ALGORITHM, MODULE) and state_files(path.parent)):
        path = _chosen(state_files(path if checkpoint.kind == "folder" else path.parent), policy, path)
        return read_module(path) if path.name == MODULE else read_policy(path, read_pickle(path))
    contents = checkpoint.contents
    if "policy_spec" in contents:
        return read_policy(path, contents)
    return Saved(_chosen(contents, policy, path) if _is_weights_by_policy(contents) else contents, [path])


def _chosen[Member](by_id: Mapping[str, Member], policy: str | None, source: Path) -> Member:
    if policy not in by_id and (policy is not None or len(by_id) > 1):
        raise InputError(f"{source} holds the policies {listing(by_id)}. Choose one with --policy.")
    return by_id[policy or next(iter(by_id))]


def _head(
    model: Model, space: spaces.Space, run: RunSettings, normalizes: bool | None, is_sac: bool, is_dqn: bool
) -> Head:
    last = model.last
    outputs = [layer for layer in last.modules() if isinstance(layer, nn.Linear)][-1].out_features
    if not isinstance(space, spaces.Box):
        if model.form != "q" and (
            not isinstance(space, spaces.Countable) or outputs != sum(spaces.categories(space)[0])
        ):
            raise _misfit(outputs, space)
        return Head(
            last, space, ActionRule(sampling="epsilon_greedy" if is_dqn or model.form == "q" else "distribution")
        )
    normalizes = run.choose("normalize_actions", normalizes, "normalize_actions", kind=bool)
    if normalizes is None:
        raise InputError(
            "These weights do not record whether RLlib rescaled their actions, as it does by default. "
            "Give --normalize-actions true or false."
        )
    if is_sac and run.get("_use_beta_distribution", bool):
        raise InputError(f"This SAC policy draws from a Beta distribution, which is not supported. {ADVICE}")
    is_bounded = bool(np.isfinite(np.stack(space.bounds())).all())
    rule = ActionRule(squash=is_sac and normalizes, rescale=normalizes and is_bounded)
    if outputs != space.size * (1 if model.form == "action" or model.log_std is not None else 2):
        raise _misfit(outputs, space)
    if model.form == "action":
        return Head(last, space, rule.model_copy(update={"sampling": "none"}))
    if model.log_std is not None:
        return Head(last, space, rule, constant(model.log_std))
    linear, *after = last if isinstance(last, nn.Sequential) else [last]
    assert isinstance(linear, nn.Linear)
    mean, spread = halves(linear)
    bound = run.get("log_std_clip_param", float)
    limits = _SAC_LOG_STD if rule.squash else bound and (-bound, bound)
    clip = [nn.Hardtanh(*limits)] if limits else []
    return Head(nn.Sequential(mean, *after), space, rule, nn.Sequential(spread, *after, *clip))


def _misfit(outputs: int, space: spaces.Space) -> InputError:
    return InputError(
        f"The model gives {outputs} numbers, which does not fit {spaces.describe_space(space)}. "
        "Give the action space that training saw."
    )
