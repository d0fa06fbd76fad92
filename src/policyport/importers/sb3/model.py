"""What the importer knows of a Stable-Baselines3 model, whether it came from a zip or is alive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from policyport.contract import spaces
from policyport.contract.manifest import Source
from policyport.importers.sb3.kinds import PolicyKind
from policyport.importers.state_dict import StateDict

LIBRARY = "stable-baselines3"


@dataclass(frozen=True)
class Model:
    kind: PolicyKind
    # `policy_kwargs`, without those that are None.
    arguments: Mapping[str, Any]
    activation: Callable[[], nn.Module]
    weights: StateDict
    observation_space: spaces.Space
    action_space: spaces.Space
    source: Source
    # Major and minor. Zips from before 0.11 do not say, and count as (0, 0).
    version: tuple[int, ...]
    exploration_rate: float | None = None
    # A live model's own features extractor with the width of its result, and its own hidden layers.
    own_extractor: tuple[nn.Module, int] | None = None
    own_trunk: nn.Module | None = None

    def with_source(self, source: Source) -> "Model":
        return replace(self, source=source)


@dataclass(frozen=True)
class Wrappers:
    """What stood between the environment and the model in training, other than the normaliser."""

    # Where this was read.
    origin: str = ""
    names: tuple[str, ...] = ()
    frame_stack: int | None = None
    # A live model came without its environment.
    unseen: bool = False
