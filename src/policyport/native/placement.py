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
PLACES, TRIALS = 8, 6


def place_constants(constants: memoryview) -> Array:
    block = _pages(len(constants))[: len(constants)]
    block[:] = np.frombuffer(constants, np.uint8)
    return block


def fastest_place(constants: memoryview, step: Callable[[int], object]) -> Array:
    """`constants` at the address, among a few, where `step` runs fastest.

    Without real huge pages, as in most virtual machines, chance decides how many pages compete for the same sets
    of the cache. Weights that nearly fill it are then read up to a third slower.
    """
    pages = _pages(len(constants) + HUGE_PAGE)
    stride = (len(pages) - len(constants)) // (PLACES - 1) // mmap.PAGESIZE * mmap.PAGESIZE

    def placed(n: int) -> Array:
        block = pages[n * stride :][: len(constants)]
        block[:] = np.frombuffer(constants, np.uint8)
        return block

    return placed(min(range(PLACES), key=lambda n: min(Timer(partial(step, placed(n).ctypes.data)).repeat(TRIALS, 2))))


def _pages(size: int) -> Array:
    """At least `size` bytes. Large weights get huge pages, whose lines spread evenly over the cache's sets."""
    if size < HUGE_PAGE // 16 or sys.platform != "linux":
        return aligned_zeros(size)
    size += -size % HUGE_PAGE
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]
