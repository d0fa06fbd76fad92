"""Compiled code, loaded into this process."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from os import getpid

import llvmlite.binding as llvm
import numpy as np

from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.ports import Array, StepSpec
from policyport.native import cache as disk
from policyport.native import cpython
from policyport.native.cpython import Call
from policyport.native.image import ACT_SYMBOL, STEP_SYMBOL, Image, Summary
from policyport.native.signature import step_ports
from policyport.native.target import Target

CACHE_LINE, HUGE_PAGE = 64, 2 << 20
# Waking a thread takes some tens of microseconds, so each must get about this many multiply-adds.
THREAD_SHARE = 6_000_000
_STEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def cached_image(key: str) -> Image | None:
    parts = disk.read(key)
    return Image(Summary.model_validate_json(parts[0]), *parts[1:]) if parts else None


def compile_and_cache(key: str, model: bytes, spec: StepSpec, target: Target) -> Image:
    from policyport.native.compiler import compile_step  # It imports onnx, which a cached load does without.

    image = compile_step(model, spec, target)
    disk.write(key, [image.summary.model_dump_json().encode(), image.code, image.constants])
    return image


def aligned(size: int) -> Array:
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size]


def place_constants(constants: bytes) -> Array:
    """Large weights go on huge pages, whose lines spread evenly over the cache's sets."""
    if len(constants) < HUGE_PAGE // 16 or sys.platform != "linux":
        block = aligned(len(constants))
    else:
        size = (len(constants) // HUGE_PAGE + 2) * HUGE_PAGE
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
        block = block[-block.ctypes.data % HUGE_PAGE :][: len(constants)]
    block[:] = np.frombuffer(constants, np.uint8)
    return block


@cache
def _workers(count: int, process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process gets its own pool."""
    return ThreadPoolExecutor(count, "policyport")


class Executable:
    def __init__(self, image: Image, target: Target) -> None:
        self.summary, self._tile_rows = image.summary, target.unit.tile_rows
        self.constants = place_constants(image.constants)
        library = llvm.JITLibraryBuilder().add_object_img(image.code)
        for name, address in cpython.symbols().items():
            library.import_symbol(name, address)
        try:
            llvm.check_jit_execution()
            self._jit = llvm.create_lljit_compiler(target.machine(), use_jit_link=sys.platform != "win32")
            self._library = library.export_symbol(STEP_SYMBOL).export_symbol(ACT_SYMBOL).link(self._jit, "step")
        except (OSError, RuntimeError) as error:
            raise BackendUnavailable(
                f"This system does not let generated code run ({error}). Use the onnx backend."
            ) from error
        self.step = _STEP(self._library[STEP_SYMBOL])
        self.act_address: int = self._library[ACT_SYMBOL]

    def prepare(self, arrays: Sequence[Array], threads: int = 1) -> PreparedStep:
        """A step over these arrays, one for each of `step_ports`, which it then reads and writes in place."""
        rows, ports = len(arrays[0]), step_ports(self.summary.spec)
        for port, array in zip(ports, arrays, strict=True):
            if (array.dtype, array.shape) != (port.dtype, (rows, *port.shape)) or not array.flags.c_contiguous:
                raise InputError(
                    f"{port.name} is {array.dtype}{list(array.shape)}, and the step takes {port} with B = {rows}."
                )
        parts = max(1, min(threads, rows * self.summary.multiply_adds // THREAD_SHARE))
        share = -(-rows // parts)
        if share > self._tile_rows:
            share += -share % self._tile_rows
        return PreparedStep(self, arrays, range(0, max(rows, 1), max(share, 1)), threads)


class PreparedStep:
    """Owns everything whose address the machine code is given."""

    def __init__(self, executable: Executable, arrays: Sequence[Array], starts: range, threads: int) -> None:
        self._owners, self._pool_size, self.threads = (executable, arrays), threads - 1, len(starts)
        self._arenas = [aligned(executable.summary.arena_bytes) for _ in starts]
        rows, constants = len(arrays[0]), executable.constants.ctypes.data
        self.multiply_adds = rows * executable.summary.multiply_adds
        # The words of `Call`.
        self.call = np.array(
            [rows, True, constants, self._arenas[0].ctypes.data, *(array.ctypes.data for array in arrays)], np.uint64
        )
        ports = self.call[Call.PORTS :].ctypes.data
        self._parts: list[Callable[[], None]] = [
            partial(executable.step, ports, start, min(starts.step, rows - start), constants, arena.ctypes.data)
            for start, arena in zip(starts, self._arenas, strict=True)
        ]

    def run(self) -> None:
        """Releases the GIL while it computes."""
        if len(self._parts) == 1:
            self._parts[0]()
            return
        workers = _workers(self._pool_size, getpid())
        others = [workers.submit(self._run_part, n) for n in range(1, len(self._parts))]
        try:
            self._parts[0]()
        finally:
            wait(others)

    def _run_part(self, n: int) -> None:
        """A method, so that a worker keeps the buffers alive even if the caller was interrupted."""
        self._parts[n]()
