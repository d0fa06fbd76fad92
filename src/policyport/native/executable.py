"""Compiled code, loaded into this process."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from os import getpid

import llvmlite.binding as llvm
import numpy as np

from policyport.contract.alignment import aligned_zeros
from policyport.contract.errors import BackendUnavailable, InputError
from policyport.contract.ports import Array, StepSpec
from policyport.native import cache as disk
from policyport.native import cpython
from policyport.native.cpython import Call
from policyport.native.image import ACT_SYMBOL, STEP_SYMBOL, Image, Summary
from policyport.native.placement import CROWDED, fastest_place, place_constants
from policyport.native.signature import step_ports
from policyport.native.target import Target

# Waking a thread takes some tens of microseconds, so each must get about this many multiply-adds.
THREAD_SHARE = 6_000_000
_STEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def cached_image(key: str) -> Image | None:
    parts = disk.read(key)
    return Image(Summary.model_validate_json(bytes(parts[0])), bytes(parts[1]), parts[2]) if parts else None


def compile_and_cache(key: str, model: bytes, spec: StepSpec, target: Target) -> Image:
    from policyport.native.compiler import compile_step  # It imports onnx, which a cached load does without.

    image = compile_step(model, spec, target)
    disk.write(key, [image.summary.model_dump_json().encode(), image.code, image.constants])
    return image


@cache
def _workers(count: int, process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process gets its own pool."""
    return ThreadPoolExecutor(count, "policyport")


class Executable:
    def __init__(self, image: Image, target: Target) -> None:
        self.summary, self._tile_rows = image.summary, target.unit.tile_rows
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
        if self.summary.weight_bytes in CROWDED:
            self.constants = aligned_zeros(0)  # The trial is told where each candidate lies.
            trial = self.prepare([port.zeros(1) for port in step_ports(self.summary.spec)])
            self.constants = fastest_place(image.constants, partial(trial.run_rows, 0))
        else:
            self.constants = place_constants(image.constants)

    def prepare(self, arrays: Sequence[Array], threads: int = 1) -> PreparedStep:
        """A step over these arrays, one for each of `step_ports`, which it then reads and writes in place."""
        rows, ports = len(arrays[0]), step_ports(self.summary.spec)
        for port, array in zip(ports, arrays, strict=True):
            if array.dtype != port.dtype or array.shape != (rows, *port.shape) or not array.flags.c_contiguous:
                raise InputError(
                    f"{port.name} is {array.dtype}{list(array.shape)}, and the step takes {port} with B = {rows}."
                )
        parts = max(1, min(threads, rows * self.summary.multiply_adds // THREAD_SHARE))
        share = -(-rows // parts)
        if share > self._tile_rows:
            share += -share % self._tile_rows
        return PreparedStep(self, arrays, range(0, max(rows, 1), max(share, 1)), threads)


class PreparedStep:
    """Owns everything whose address the machine code is given. Each thread takes the rows from one of `starts`."""

    def __init__(self, executable: Executable, arrays: Sequence[Array], starts: range, threads: int) -> None:
        self._arenas = [aligned_zeros(executable.summary.arena_bytes) for _ in starts]
        self._owners = executable, executable.constants, arrays
        self._step, self._pool_size, self.threads = executable.step, threads - 1, len(starts)
        rows, self._constants = len(arrays[0]), executable.constants.ctypes.data
        self.multiply_adds = rows * executable.summary.multiply_adds
        arenas = [arena.ctypes.data for arena in self._arenas]
        # The words of `Call`.
        self.call = np.array([rows, True, self._constants, arenas[0], *(x.ctypes.data for x in arrays)], np.uint64)
        self._ports = self.call[Call.PORTS :].ctypes.data
        self._parts = [
            (start, min(starts.step, rows - start), arena) for start, arena in zip(starts, arenas, strict=True)
        ]

    def run(self) -> None:
        """Releases the GIL while it computes."""
        if self.threads == 1:
            self.run_rows(0, self._constants)
            return
        workers = _workers(self._pool_size, getpid())
        # A worker holds this object, and so the buffers, even if the caller is interrupted.
        others = [workers.submit(self.run_rows, part, self._constants) for part in range(1, self.threads)]
        try:
            self.run_rows(0, self._constants)
        finally:
            wait(others)

    def run_rows(self, part: int, constants: int) -> None:
        first, rows, arena = self._parts[part]
        self._step(self._ports, first, rows, constants, arena)
