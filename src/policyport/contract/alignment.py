"""Memory that vector instructions read at full speed."""

import numpy as np

from policyport.contract.ports import Array

CACHE_LINE = 64


def aligned_zeros(size: int) -> Array:
    """`size` zero bytes that start on a cache line."""
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size]
