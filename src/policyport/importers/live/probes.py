"""Observations on which a live model is tried while it is imported."""

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array

_ROWS, _IMAGE_ROWS, _IMAGE_ELEMENTS = 128, 8, 2048


def probe_rows(leaves: list[spaces.Leaf]) -> int:
    return _IMAGE_ROWS if any(np.prod(leaf.shape) > _IMAGE_ELEMENTS for leaf in leaves) else _ROWS


def random_observations(leaf: spaces.Leaf, rows: int, random: np.random.Generator) -> Array:
    shape = (rows, *leaf.shape)
    if not isinstance(leaf, spaces.Box):
        choices, start = (np.reshape(values, leaf.shape) for values in spaces.categories(leaf))
        return start + random.integers(0, choices, shape)
    low, high = leaf.bounds()
    if leaf.dtype == "uint8":
        return random.uniform(low, high, shape).astype(np.uint8)
    return random.normal(size=shape).clip(low, high).astype(np.float32)
