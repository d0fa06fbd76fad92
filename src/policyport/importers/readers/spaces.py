"""A pickled space of gym or gymnasium, of any version, as one of ours."""

import math
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.readers import limits
from policyport.importers.readers.inert import Inert


def read_space(record: Any, label: str) -> spaces.Space:
    """A Box's bounds are as recorded, even where low exceeds high: old gym did not check."""
    with limits.reading(label, "a space"):
        if isinstance(record, Inert) and record.name == "Dict":
            parts = record.fields["spaces"]
            if not parts or not all(isinstance(key, str) for key in parts):
                raise ValueError("its keys are not names")
            _require_small(sum(_size(part) for part in parts.values()), label)
            return spaces.Dict(spaces={key: _leaf(part, label) for key, part in parts.items()})
        _require_small(_size(record), label)
        return _leaf(record, label)


def _size(record: Any) -> int:
    """Elements of a Box, or choices of the others, found without building anything."""
    fields = record.fields if isinstance(record, Inert) else {}
    if "nvec" in fields:
        return sum(_counts(fields["nvec"]))
    if "n" in fields:
        return math.prod(_counts(fields["n"]))
    return fields["low"].size if "low" in fields else 0


def _counts(value: Any) -> tuple[int, ...]:
    counts = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    counts = counts if isinstance(counts, list | tuple) else [counts]
    if not counts or not all(isinstance(count, int | np.integer) and 0 < count < 1 << 40 for count in counts):
        raise ValueError(f"it has {limits.brief(value)} choices")
    return tuple(map(int, counts))


def _require_small(size: int, label: str) -> None:
    if size > limits.MAX_SPACE_SIZE:
        raise limits.over_limit(label, f"has more than {limits.MAX_SPACE_SIZE:,} elements or choices")


def _leaf(record: Any, label: str) -> spaces.Leaf:
    name, fields = (record.name, record.fields) if isinstance(record, Inert) else ("", {})
    match name, fields:
        # By its fields, because environments subclass Box to change how it samples.
        case _, {"low": np.ndarray() as low, "high": np.ndarray() as high, "dtype": np.dtype() as dtype}:
            if not low.size or low.shape != high.shape:
                raise ValueError("its bounds do not agree")
            return spaces.Box.between(low, high, low.shape, dtype)
        case "Discrete", {"n": n}:
            return spaces.Discrete(n=math.prod(_counts(n)), start=int(fields.get("start", 0)))
        case "MultiDiscrete", {"nvec": np.ndarray() as nvec}:
            start = fields.get("start")
            starts = start.ravel().tolist() if isinstance(start, np.ndarray) else [0] * nvec.size
            return spaces.MultiDiscrete(nvec=_counts(nvec), start=tuple(starts), shape=nvec.shape)
        case "MultiBinary", {"n": n}:
            return spaces.MultiBinary(shape=_counts(n))
    raise InputError(
        f"{label} is {limits.brief(record)}, not a Box, Discrete, MultiDiscrete, MultiBinary or a flat Dict of those. "
        "If it is a subclass of one, load the model with its own code and pass it live to import_policy."
    )
