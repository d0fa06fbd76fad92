"""Puts weights in the pages that the cache holds best."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from timeit import Timer

import numpy as np

from policyport.contract.alignment import aligned_zeros
from policyport.contract.ports import Array

HUGE_PAGE = 2 << 20
# Weights of this many bytes fill about one L2 cache.
CROWDED = range(384 << 10, 2 << 20)
PLACES, TRIALS = 6, 12


def place_constants(constants: bytes) -> Array:
    """Large weights go on huge pages, whose lines spread evenly over the cache's sets."""
    if len(constants) < HUGE_PAGE // 16 or sys.platform != "linux":
        block = aligned_zeros(len(constants))
    else:
        size = (len(constants) // HUGE_PAGE + 2) * HUGE_PAGE
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
        block = block[-block.ctypes.data % HUGE_PAGE :][: len(constants)]
    block[:] = np.frombuffer(constants, np.uint8)
    return block


def fastest_place(constants: bytes, step: Callable[[int], object]) -> Array:
    """The copy of `constants`, among a few, at whose address `step` runs fastest.

    Without real huge pages, as in most virtual machines, chance decides how many pages compete for the same sets
    of the cache. Weights that nearly fill it are then read up to a third slower.
    """
    places = [place_constants(constants) for _ in range(PLACES)]
    return min(places, key=lambda place: min(Timer(partial(step, place.ctypes.data)).repeat(TRIALS, 2)))
