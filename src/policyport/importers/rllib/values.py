"""RLlib's own encodings of arrays, spaces and running statistics."""

import base64
import io
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import Array
from policyport.importers.readers import limits
from policyport.importers.readers.inert import Global, Inert
from policyport.importers.readers.spaces import read_space

_EPSILON = 1e-6
_SPACE_CLASSES = {"box": "Box", "discrete": "Discrete", "multi-discrete": "MultiDiscrete", "dict": "Dict"}


class Filter(NamedTuple):
    """A MeanStdFilter. `std` includes its epsilon."""

    mean: Array
    std: Array
    clip: float | None


def fields(value: Any) -> Mapping[Any, Any]:
    """Of a dict, or of an object that was pickled whole."""
    return value.fields if isinstance(value, Inert) else value


def read_array(value: Any) -> Array:
    """An array, or its .npy file compressed and in base64."""
    if isinstance(value, str):
        data = zlib.decompressobj().decompress(base64.b64decode(value), limits.RATIO_ALLOWANCE)
        value = np.load(io.BytesIO(data), allow_pickle=False)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise ValueError(f"it holds {limits.brief(value)} where numbers should be")
    return value


def as_tensors(weights: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in weights.items()}


def space_of(value: Any, label: str) -> spaces.Space:
    """What the environment emits: a policy also records the space from before RLlib flattened it."""
    if isinstance(value, Mapping) and isinstance(value["space"], Mapping):
        if "original_space" not in value:
            return space_of(value["space"], label)
        original = space_of(value["original_space"], label)
        if isinstance(original, spaces.Box):
            raise InputError(
                f"{label} was preprocessed as an Atari game's, which is not supported. Pass the live model."
            )
        return original
    return read_space(_as_pickled(value), label)


def _as_pickled(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    state = {key: read_array(part) if key in ("low", "high", "nvec") else part for key, part in value.items()}
    if "dtype" in state:
        state["dtype"] = np.dtype(state["dtype"])
    if value["space"] == "dict":
        state["spaces"] = {key: _as_pickled(part) for key, part in sorted(value["spaces"].items())}
    return Inert(Global("gymnasium.spaces", _SPACE_CLASSES.get(value["space"], str(value["space"]))), state=state)


def read_filter(record: Any) -> Filter:
    """From the filter or the state of its connector, whose names differ between versions."""
    saved = fields(record)
    running = _first(saved, "running_stats", "rs")
    (running,) = running if isinstance(running, list) else [running]
    count = _first(fields(running), "num_pushes", "_n")
    mean = read_array(_first(fields(running), "mean_array", "_M")).astype(np.float64).ravel()
    squares = read_array(_first(fields(running), "sum_sq_diff_array", "std_array", "_S")).astype(np.float64).ravel()
    if count < 2 or mean.shape != squares.shape or not np.isfinite(np.stack([mean, squares])).all():
        raise ValueError("its observation filter has no usable statistics")
    std = np.sqrt(np.maximum(squares / (count - 1), 0)) + _EPSILON
    return Filter(
        mean * bool(_first(saved, "demean", "de_mean_to_zero")),
        std if _first(saved, "destd", "de_std_to_one") else np.ones_like(std),
        float(_first(saved, "clip", "clip_by_value") or 0) or None,
    )


def _first(saved: Mapping[Any, Any], *names: str) -> Any:
    return saved[next((name for name in names if name in saved), names[0])]
