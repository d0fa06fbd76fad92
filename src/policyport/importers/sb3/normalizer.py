"""The observation statistics of a VecNormalize, pickled or alive."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Array
from policyport.importers.checkpoint import file_hashes, file_head
from policyport.importers.readers import limits
from policyport.importers.readers.inert import Inert
from policyport.importers.readers.pickles import read_pickle

_METHODS = ("normalize_obs", "_normalize_obs")


class Moments(NamedTuple):
    mean: Array
    # With the epsilon in it.
    std: Array
    # VecNormalize gives an image a float space, and then only its last raw observation shows what it was.
    of_pixels: bool = False


class Normalization(NamedTuple):
    label: str
    # By port. Empty if only rewards were normalised.
    moments: Mapping[str, Moments]
    clip: float | None
    files: Mapping[str, str]

    def with_goals_joined(self) -> "Normalization":
        parts = [self.moments[port] for port in ("obs.observation", "obs.desired_goal") if port in self.moments]
        if len(parts) < 2 or any(part.mean.ndim != 1 for part in parts):
            return self
        joined = Moments(np.concatenate([part.mean for part in parts]), np.concatenate([part.std for part in parts]))
        return self._replace(moments={"obs": joined})


def normalization_of(source: Any) -> Normalization:
    """From the path of a saved VecNormalize, or a live one."""
    if isinstance(source, Path):
        return _read(source.expanduser())
    if not is_a(source, "VecNormalize"):
        raise InputError(f"normalizer is a {type(source).__name__}. Pass a VecNormalize, its saved file, or 'none'.")
    if not all(getattr(type(source), name).__module__.startswith("stable_baselines3.") for name in _METHODS):
        raise InputError(
            f"{type(source).__name__} normalises in a way of its own. Pass normalizer='none' and apply it yourself."
        )
    return _from_fields(vars(source), "the live VecNormalize", {})


def is_a(value: Any, class_name: str) -> bool:
    """isinstance, for a library that need not be installed."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _read(path: Path) -> Normalization:
    file_head(path)
    record = read_pickle(path)
    if not isinstance(record, Inert) or record.name != "VecNormalize":
        raise InputError(
            f"{path} holds {limits.brief(record)}, not a saved VecNormalize. Name the right file with --normalizer. "
            "If it is a subclass, load it and pass the live object as normalizer=."
        )
    return _from_fields(record.fields, str(path), file_hashes(path))


def _from_fields(fields: Mapping[str, Any], label: str, files: Mapping[str, str]) -> Normalization:
    with limits.reading(label, "a VecNormalize"):
        if not isinstance(fields["norm_obs"], int | np.bool_):
            raise ValueError("norm_obs is not a flag")
        if not fields["norm_obs"]:
            return Normalization(label, {}, None, files)
        running, raw = fields["obs_rms"], fields.get("old_obs")
        epsilon, clip = float(fields["epsilon"]), float(fields["clip_obs"])
        if not clip > 0:
            raise ValueError(f"clip_obs is {clip}")
        if isinstance(running, dict):
            keys = fields.get("norm_obs_keys")
            raw = raw if isinstance(raw, dict) else {}
            moments = {
                f"obs.{key}": moments_of(running[key], epsilon, raw.get(key), label)
                for key in (running if keys is None else _names(keys))
            }
        else:
            moments = {"obs": moments_of(running, epsilon, raw, label)}
    return Normalization(label, moments, clip if clip < np.finfo(np.float32).max else None, files)


def _names(keys: Any) -> set[str]:
    keys = keys.args[0] if isinstance(keys, Inert) else keys  # Older pickle protocols spell a set as a call.
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("norm_obs_keys are not names")
    return set(keys)


def moments_of(running: Any, epsilon: float, raw: Any, label: str) -> Moments:
    """From a RunningMeanStd. `raw` is an observation from before it."""
    fields = running.fields if isinstance(running, Inert) else vars(running)
    mean, variance = fields["mean"], fields["var"]
    if not all(isinstance(part, np.ndarray | np.number) for part in (mean, variance)) or mean.shape != variance.shape:
        raise ValueError("its mean and variance are not arrays of one shape")
    mean, variance = np.array(mean, np.float64), np.array(variance, np.float64) + epsilon
    if not (np.isfinite(mean) & np.isfinite(variance) & (variance > 0)).all():
        raise InputError(f"{label} holds NaN, infinity or a negative variance. Use the statistics of an earlier save.")
    return Moments(mean, np.sqrt(variance), isinstance(raw, np.ndarray) and raw.dtype == np.uint8)
