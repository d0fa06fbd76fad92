"""The step function: void step(void *ports[], i64 first_row, i64 rows, constants, arena).

It takes the rows a block at a time, so that a block's activations stay in the cache from one
kernel to the next, and gives odd rows to a second function that is tuned for a single row.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from policyport.contract.alignment import CACHE_LINE
from policyport.native.codegen.builder import (
    I1,
    I8,
    I64,
    POINTER,
    VOID,
    Builder,
    Index,
    as_value,
    new_function,
)
from policyport.native.codegen.dense import emit_dense
from policyport.native.codegen.loops import emit_map, emit_reduce
from policyport.native.codegen.memory import (
    ConstantPool,
    Frame,
    plan_arena,
    row_bytes,
    scratch_stride,
)
from policyport.native.image import STEP_SYMBOL
from policyport.native.program import STREAMING_BYTES, Dense, Map, Program
from policyport.native.target import Target, VectorUnit

SIGNATURE = (POINTER, I64, I64, POINTER, POINTER)
BLOCK_BYTES = 128 * 1024  # activations of one block: a small part of any L2 cache
BLOCK_ROWS = (16, 64)  # enough that weights are reused, even where rows are large


def emit_step(
    module: Any, program: Program, unit: VectorUnit, pool: ConstantPool, *, batched: bool = True
) -> tuple[Any, int]:
    """The function, and the bytes of arena that it needs.

    Without `batched`, rows run one at a time: half the code and weights, and a small arena.
    """
    single, arena_bytes = _emit_rows(module, program, unit, pool, 1)
    builder = new_function(module, STEP_SYMBOL, VOID, SIGNATURE)
    ports, first, rows, *memory = builder.function.args
    tiled: Index = 0
    if batched:
        block = _block_rows(program, unit)
        many, block_bytes = _emit_rows(module, program, unit, pool, block)
        arena_bytes = max(arena_bytes, block_bytes)
        # A tile costs the same however few of its rows are real; one or two run faster alone.
        odd = builder.urem(rows, I64(unit.tile_rows))
        few = builder.icmp_unsigned("<=", odd, I64(unit.tile_rows // 4))
        tiled = builder.select(few, builder.sub(rows, odd), rows)

        def one_block(n: Index) -> None:
            done = builder.times(n, block)
            count = builder.least(builder.sub(tiled, done), block)
            builder.call(many, [ports, builder.add(first, done), count, *memory])

        builder.loop(builder.divide(builder.plus(tiled, block - 1), block)[0], one_block)

    def one_row(n: Index) -> None:
        builder.call(single, [ports, builder.plus(first, builder.plus(tiled, n)), I64(1), *memory])

    builder.loop(builder.sub(rows, as_value(tiled)), one_row)
    builder.ret_void()
    return builder.function, arena_bytes


def _block_rows(program: Program, unit: VectorUnit) -> int:
    _, bytes_per_row = plan_arena(program, 1)
    rows = min(max(BLOCK_BYTES // max(bytes_per_row, 1), BLOCK_ROWS[0]), BLOCK_ROWS[1])
    return rows - rows % unit.tile_rows


def _emit_rows(module: Any, program: Program, unit: VectorUnit, pool: ConstantPool, capacity: int) -> tuple[Any, int]:
    """A function that runs up to `capacity` rows, and the arena that it needs."""
    builder = new_function(module, f"rows_{capacity}", VOID, SIGNATURE)
    builder.function.linkage = "internal"
    ports, first, rows, constants, arena = builder.function.args
    offsets, size = plan_arena(program, capacity)
    places = {
        buffer: (builder.offset(arena, CACHE_LINE + offset), scratch_stride(buffer))
        for buffer, offset in offsets.items()
    }
    for number, port in enumerate(program.ports):
        start = builder.field(ports, 8 * number)
        places[port] = builder.offset(start, first, row_bytes(port)), row_bytes(port)
    rows = 1 if capacity == 1 else rows
    streams, backwards = program.weight_bytes > STREAMING_BYTES, _take_turn(builder, arena)
    frame = Frame(builder, unit, rows, capacity, pool, constants, arena, CACHE_LINE + size, places, streams, backwards)
    for kernel in program.kernels:
        if isinstance(kernel, Dense):
            emit_dense(frame, kernel)
        elif isinstance(kernel, Map):
            builder.loop(rows, partial(emit_map, frame, kernel))
        else:
            builder.loop(rows, partial(emit_reduce, frame, kernel))
    builder.ret_void()
    return builder.function, frame.arena_bytes


def _take_turn(builder: Builder, arena: Any) -> Any:
    """Flips the arena's first bit, so that each call starts on the weights that the last ended on.

    Weights that overflow a cache would otherwise each be evicted just before they are needed.
    Panels do not depend on each other, so the direction changes no result.
    """
    turn = builder.add(builder.load(arena, typ=I8), I8(1))
    builder.store(turn, arena)
    return builder.trunc(turn, I1)


def new_module(target: Target) -> Any:
    module = ir.Module("policy")
    module.triple = target.triple
    return module


def assemble(module: Any, machine: Any) -> bytes:
    """The object file. The kernels are already tiled and vectorised, so few passes are needed."""
    module.data_layout = str(machine.target_data)
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(parsed))
