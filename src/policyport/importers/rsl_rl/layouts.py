"""Where each version of rsl_rl keeps the parts of its actor."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from policyport.contract.errors import InputError
from policyport.importers.readers.inert import Inert
from policyport.importers.readers.limits import listing
from policyport.importers.state_dict import StateDict

ADVICE = (
    "It is from a fork of rsl_rl or has a CNN. Pass the TorchScript or ONNX file that its project exports, "
    "or load it with its own code and pass the live module to import_policy."
)
# What training uses and acting does not, in rsl_rl and in the forks that add a motion prior.
_TRAINING_ONLY = re.compile(
    r".*(critic|optim|schedul|discriminator|reward|return|value).*|(amp|disc|rnd)(_.*)?|memory_[ct]|infos"
    # Not any name with these words: a fork's actor may read a teacher_encoder or a privileged_encoder.
    r"|teacher(_state_dict)?|(teacher|privileged)_obs_norm.*"
)
# A fork may pickle its normaliser whole, or as arrays.
_STATISTICS = re.compile(
    r"((actor|policy|student|empirical)_)?((obs|observation|state|input)_?)?(norm|rms|scaler|(running_)?mean).*"
)


class Layout(NamedTuple):
    versions: str
    # The checkpoint's key for the weights, and then their prefixes.
    key: str
    mlp: str
    memory: str
    normalizer: str
    # The part of agent.yaml that describes this network, and its keys that depend on the version.
    section: str
    sizes: str
    normalizes: str


LAYOUTS = (
    *(
        Layout(
            "4.x or later",
            f"{role}_state_dict",
            "mlp",
            "rnn.rnn",
            "obs_normalizer",
            role,
            "hidden_dims",
            "obs_normalization",
        )
        for role in ("student", "actor")
    ),
    *(
        Layout(
            "1.x to 3.x",
            "model_state_dict",
            role,
            f"memory_{role[0]}.rnn",
            f"{role}_obs_normalizer",
            "policy",
            f"{role}_hidden_dims",
            f"{role}_obs_normalization",
        )
        for role in ("student", "actor")
    ),
)
# 2.x keeps its normaliser beside the model.
OUTER_NORMALIZER = "obs_norm_state_dict"


def layout_of(contents: Any) -> Layout | None:
    for layout in LAYOUTS:
        saved = contents.get(layout.key) if isinstance(contents, Mapping) else None
        # Other projects use these keys too. A runner always saves its iteration, and a stripped file its noise.
        if isinstance(saved, Mapping) and any(str(key).startswith(f"{layout.mlp}.") for key in saved):
            noise = any(re.fullmatch(r"(distribution\..*|(log_)?std)", str(key)) for key in saved)
            return layout if noise or "iter" in contents else None
    return None


def actor_weights(contents: Mapping[Any, Any], layout: Layout, label: str) -> StateDict:
    """With everything that only training uses accounted for."""
    others = [
        key
        for key, value in contents.items()
        if key not in (layout.key, OUTER_NORMALIZER)
        and _may_act(str(key), value)
        and not _TRAINING_ONLY.fullmatch(str(key))
    ]
    if others:
        raise InputError(f"{label} also holds {listing(others)}, which its actor may depend on. {ADVICE}")
    weights = StateDict(contents[layout.key], label, ADVICE)
    weights.skip(*filter(_TRAINING_ONLY.fullmatch, weights.modules()))
    return weights


def _may_act(key: str, value: Any) -> bool:
    if _STATISTICS.fullmatch(key) and (value if isinstance(value, Mapping) else _has_parts(value)):
        return True
    return isinstance(value, Mapping) and any(isinstance(part, Tensor) for part in value.values())


def _has_parts(value: Any) -> bool:
    return isinstance(value, Inert) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
