"""Reads `obs_rms.npy`, which XuanCe saves beside a checkpoint when it normalises observations."""

import io
from pathlib import Path

import numpy as np

from policyport.contract.ports import Array
from policyport.importers.readers import limits
from policyport.importers.readers.pickles import unpickle

FILE = "obs_rms.npy"
_EPSILON = 1e-8


def read_statistics(path: Path) -> tuple[Array, Array]:
    """The mean, and the deviation with its epsilon. The file is a pickled dict inside an array of one object."""
    stream = io.BytesIO(limits.read_limited(path, limits.RATIO_ALLOWANCE))
    with limits.reading(str(path), "XuanCe's statistics of a Box"):
        np.lib.format.read_magic(stream)
        np.lib.format.read_array_header_1_0(stream)
        (saved,) = unpickle(stream, str(path)).state[-1]
        mean, variance = (saved[name].astype(np.float64) for name in ("mean", "var"))
        if mean.shape != variance.shape or not np.isfinite([mean, variance]).all() or (variance < 0).any():
            raise ValueError("its numbers are not a mean and a variance")
    return mean, np.sqrt(variance) + _EPSILON
