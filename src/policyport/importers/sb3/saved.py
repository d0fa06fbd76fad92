"""Reads what `model.save` wrote: a zip, or the folder that it was unpacked into."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting, Source
from policyport.importers.checkpoint import Checkpoint, file_hashes, file_head
from policyport.importers.readers import limits
from policyport.importers.readers.archive import Archive, map_file
from policyport.importers.readers.inert import plain
from policyport.importers.readers.pickles import read_pickle
from policyport.importers.readers.spaces import read_space
from policyport.importers.readers.weights import read_weights
from policyport.importers.sb3 import kinds
from policyport.importers.sb3.model import LIBRARY, Model
from policyport.importers.state_dict import StateDict
from policyport.models.blocks import layers

DATA, WEIGHTS, VERSION = "data", "policy.pth", "_stable_baselines3_version"


class SavedModel:
    """Only `data`, the version and the policy's weights are read. Optimiser state is never unpacked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.name = checkpoint.path, checkpoint.name
        self._archive = None if checkpoint.kind == "folder" else Archive(map_file(self.path), str(self.path))
        self._refuse_packed_statistics()
        self.data = self._read_data()
        text = self._member(VERSION)[:40].decode(errors="replace") if self._holds(VERSION) else ""
        self.version_text = text.strip() if re.fullmatch(r"\d+\.\d+[\w.+]*", text.strip()) else None
        self.version = version_numbers(self.version_text or "0.0")

    def field(self, name: str) -> Any:
        """An attribute of the model. Those that JSON cannot hold are pickles, read only when asked for."""
        value, label = self.data.get(name), f"{name} in {self.path}"
        if not isinstance(value, dict) or ":serialized:" not in value:
            return value
        with limits.reading(label, "a pickle"):
            return read_pickle(base64.b64decode(value[":serialized:"]), label)

    @property
    def flattens_goals(self) -> bool:
        """Before 1.1, HER was a wrapper that fed its model `observation` and `desired_goal`, joined."""
        return "model_class" in self.data and "n_sampled_goal" in self.data

    def model(self, activation_option: str | None) -> Model:
        policy_class = self.field("policy_class")
        kind = kinds.kind_of(policy_class)
        if kind is None:
            raise self._own_class("policy class", policy_class)
        arguments = self._arguments()
        extractor = arguments.get("features_extractor_class")
        if extractor is not None and kinds.has_own_extractor(extractor):
            raise self._own_class("features extractor", extractor)
        activation, setting = self._activation(arguments.get("activation_fn"), kind, activation_option)
        hindsight = self.flattens_goals or "HerReplayBuffer" in repr(self.field("replay_buffer_class"))
        source = Source(
            name=self.name,
            library=LIBRARY,
            version=self.version_text,
            model=kinds.algorithm_of(kind, self.data) + " with HER" * hindsight,
            files=file_hashes(*([self.path] if self._archive else [self.path / DATA, self.path / WEIGHTS])),
            settings=(Setting(name="policy class", value=policy_class.name, origin=self.path.name), setting),
        )
        label, rate = f"{WEIGHTS} in {self.path}", self.field("exploration_rate")
        return Model(
            kind,
            arguments,
            activation,
            StateDict(read_weights(self._member(WEIGHTS), label), label),
            _with_usable_bounds(self._space("observation_space")),
            self._action_space(),
            source,
            self.version,
            exploration_rate=float(rate) if isinstance(rate, float | np.floating) and 0 <= rate <= 1 else None,
        )

    def _holds(self, name: str) -> bool:
        return (self.path / name).is_file() if self._archive is None else name in self._archive

    def _member(self, name: str) -> bytes:
        if not self._holds(name):
            raise InputError(f"{self.path} has no {name}, which every saved model has. Copy or save it again.")
        if self._archive is not None:
            return self._archive.read(name)
        file_head(self.path / name)
        return limits.read_limited(self.path / name, limits.MAX_UNPACKED)

    def _refuse_packed_statistics(self) -> None:
        packed = [name for name in self._archive.names if name.lower().endswith(".pkl")] if self._archive else []
        if packed:
            raise InputError(
                f"{self.path} also holds {limits.listing(packed)}, so it was zipped again by hand. "
                "Unpack it and pass the folder."
            )

    def _read_data(self) -> dict[str, Any]:
        text, label = self._member(DATA), f"{DATA} in {self.path}"
        if text.count(b",") + text.count(b"[") + text.count(b"{") > limits.MAX_VALUES:
            raise limits.over_limit(label, f"holds more than {limits.MAX_VALUES:,} values")
        with limits.reading(label, "the JSON that Stable-Baselines3 saves"):
            data = json.loads(text)
            if not isinstance(data, dict) or "policy_class" not in data:
                raise ValueError("it names no policy class")
        limits.check_depth(data, label)
        return data

    def _space(self, name: str) -> spaces.Space:
        return read_space(self.field(name), f"{name} in {self.path}")

    def _action_space(self) -> spaces.Space:
        space = self._space("action_space")
        if _with_usable_bounds(space) != space:
            raise InputError(f"action_space in {self.path} has a low bound above its high one. Save the model again.")
        return space

    def _arguments(self) -> dict[str, Any]:
        recorded = plain(self.field("policy_kwargs"))
        if recorded is None:
            return {}
        if not isinstance(recorded, dict):
            raise InputError(f"policy_kwargs in {self.path} is {limits.brief(recorded)}. {kinds.LIVE_ROUTE}")
        arguments = {name: plain(value) for name, value in recorded.items() if value is not None}
        kinds.check_arguments(arguments, str(self.path))
        return arguments

    def _activation(
        self, recorded: Any, kind: kinds.PolicyKind, option: str | None
    ) -> tuple[Callable[[], nn.Module], Setting]:
        known = kind.activation if recorded is None else kinds.activation_of(recorded)
        given = None if option is None else type(layers.activation(option))
        make = known or given
        if make is None:
            raise InputError(
                f"{self.path} uses the activation {kinds.describe_class(recorded)}, which is not one that policyport "
                f"can rebuild. If it is a plain one, name it with --activation. {kinds.LIVE_ROUTE}"
            )
        with limits.reading(f"activation_fn in {self.path}", "an activation"):
            layer = make()
            layer(torch.zeros(1))
        if given is not None and type(layer) is not given:
            raise InputError(f"{self.path} was trained with {layer}, not {option}. Drop the activation option.")
        origin = "option" if known is None else "the policy class's default" if recorded is None else "policy_kwargs"
        return make, Setting(name="activation", value=str(layer).removesuffix("()"), origin=origin)

    def _own_class(self, role: str, recorded: Any) -> InputError:
        return InputError(
            f"{self.path} uses the {role} {kinds.describe_class(recorded)}, which is not part of Stable-Baselines3 "
            f"or sb3-contrib. {kinds.LIVE_ROUTE}"
        )


def _with_usable_bounds(space: spaces.Space) -> spaces.Space:
    """Nothing enforces an observation's bounds, so environments get them wrong. Those elements are unbounded."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict(spaces={key: _with_usable_bounds(part) for key, part in space.spaces.items()})
    if not isinstance(space, spaces.Box):
        return space
    low, high = space.bounds()
    wrong = low > high
    return spaces.Box.between(np.where(wrong, -np.inf, low), np.where(wrong, np.inf, high), space.shape, space.dtype)


def version_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))
