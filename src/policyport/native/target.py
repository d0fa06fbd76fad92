"""The processor that code is generated for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from policyport.contract.errors import InputError
from policyport.native.errors import UnsupportedGraph


@dataclass(frozen=True)
class VectorUnit:
    """Sizes in float32 lanes and vector registers, chosen so that a tile never spills."""

    name: str
    lanes: int
    tile_rows: int  # a batch keeps tile_rows x tile_vectors sums in registers
    tile_vectors: int
    row_vectors: int  # a single row keeps this many
    sums: int  # and a convolution at most this many


AVX512 = VectorUnit("AVX-512", lanes=16, tile_rows=8, tile_vectors=2, row_vectors=16, sums=20)
AVX2 = VectorUnit("AVX2", lanes=8, tile_rows=4, tile_vectors=3, row_vectors=12, sums=12)
SSE4 = VectorUnit("SSE4", lanes=4, tile_rows=4, tile_vectors=2, row_vectors=8, sums=10)
NEON = VectorUnit("NEON", lanes=4, tile_rows=4, tile_vectors=4, row_vectors=16, sums=20)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    unit: VectorUnit

    def machine(self) -> Any:
        if architecture(self.triple) == architecture(llvm.get_process_triple()):
            llvm.initialize_native_target()  # The others would take 6 MB.
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=2, reloc="pic", codemodel="small"
        )


# The processor levels that `policyport compile` offers; an architecture's first is its default.
LEVELS: dict[str, dict[str, VectorUnit]] = {
    "x86_64": {"x86-64-v3": AVX2, "x86-64-v4": AVX512, "x86-64-v2": SSE4},
    "aarch64": {"generic": NEON},
}


_TRIPLE = re.compile(
    r"(?P<architecture>x86_64|amd64|aarch64|arm64)(?:-(?P<vendor>\w+))??"
    r"-(?P<system>linux(?:-gnu|-musl|-android\d*)?|(?:none-)?elf|none|(?:darwin|macosx?)[\d.]*|windows-(?:msvc|gnu))",
    re.ASCII,
)


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def cross_target(triple: str | None, level: str | None) -> Target:
    """Code for any processor of a level, on this kind of system unless `triple` names another."""
    found = _TRIPLE.fullmatch((triple or llvm.get_process_triple()).strip().lower())
    if not found:
        raise InputError(
            f"Cannot compile for {triple or 'this machine'!r}. Use the triple of a 64-bit x86 or Arm system, "
            "such as x86_64-linux-gnu, aarch64-linux-gnu or aarch64-none-elf."
        )
    name = architecture(found["architecture"])
    levels = LEVELS[name]
    level = next(iter(levels)) if level is None else level.strip().lower()
    if level not in levels:
        raise InputError(f"{name} has no processor level {level!r}. Use one of: {', '.join(levels)}.")
    return Target(f"{name}-{found['vendor'] or 'unknown'}-{found['system']}", level, "", levels[level])


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if architecture(triple) == "aarch64":
        unit = NEON
    elif architecture(triple) != "x86_64" or not features.get("sse4.2"):
        raise UnsupportedGraph(
            f"The native backend runs on aarch64, and on x86-64 with SSE4.2; this is {triple}. Use the onnx backend."
        )
    elif all(features.get(name) for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")):
        unit = AVX512
    else:
        unit = AVX2 if features.get("avx2") and features.get("fma") else SSE4
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), unit)
