"""The function that a C program calls: int step(workspace, inputs..., outputs...), for one row.

Results are made in the workspace and copied out once they are known to be finite. So a failed
step changes no output, and `next_state` may be the same array as `state`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from policyport.contract.alignment import CACHE_LINE
from policyport.contract.ports import Array, StepSpec
from policyport.native.codegen.builder import I8, I32, I64, POINTER, Literal, Value, new_function
from policyport.native.codegen.guards import Guards
from policyport.native.codegen.memory import ConstantPool, round_up
from policyport.native.signature import Status, step_ports

# No C function can have this name.
_CONSTANTS = "policyport.constants"


def emit_c_entry(module: Any, symbol: str, spec: StepSpec, step: Any, pool: ConstantPool, lanes: int) -> int:
    """Returns the bytes of workspace that come before the arena. `scores` is the first thing in them."""
    step.linkage = "internal"
    ports = [*spec.inputs, *spec.outputs]
    builder = new_function(module, symbol, I32, [POINTER] * (1 + len(ports)))
    workspace, *arguments = builder.function.args
    given, constants = dict(zip(ports, arguments, strict=True)), Literal(POINTER, f'@"{_CONSTANTS}"')

    def constant(array: Array) -> Value:
        return builder.offset(constants, pool.add(array))

    guards = Guards(builder, builder.append_basic_block("refused"), lanes, constant)
    guards.require(guards.are_finite(1, spec.inputs, given.__getitem__))
    for port, space in spec.observations():
        guards.require_categories(given[port], 1, port, space)
    if mask := spec.input("mask"):
        guards.require_a_choice(given[mask], 1, mask, spec.choices)

    places, used = {port: given[port] for port in spec.inputs}, 0
    for port in sorted(step_ports(spec)[len(spec.inputs) :], key=lambda port: port.name != "scores"):
        places[port] = builder.offset(workspace, used)
        used += round_up(port.size * np.dtype(port.dtype).itemsize, CACHE_LINE)
    table = builder.stack(ir.ArrayType(POINTER, len(places)))
    for number, port in enumerate(step_ports(spec)):
        builder.store(places[port], builder.offset(table, number, 8))
    builder.call(step, [table, I64(0), I64(1), constants, builder.offset(workspace, used)])

    with builder.if_then(builder.not_(guards.are_finite(1, spec.outputs, places.__getitem__)), likely=False):
        builder.ret(I32(Status.NOT_FINITE.value))
    for port in spec.outputs:
        dtype = np.dtype(port.dtype)
        guards.copy(1, port.size, (places[port], dtype), (given[port], dtype))
    builder.ret(I32(Status.OK.value))
    builder.position_at_end(guards.failed)
    builder.ret(I32(Status.BAD_INPUT.value))
    _define_constants(module, pool)
    return used


def _define_constants(module: Any, pool: ConstantPool) -> None:
    variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(pool.data)), _CONSTANTS)
    # In hexadecimal, as llvmlite would escape the bytes one at a time.
    escaped = pool.data and "\\" + pool.data.hex("\\")
    variable.initializer = Literal(variable.value_type, f'c"{escaped or ""}"')
    variable.linkage, variable.global_constant, variable.align = "internal", True, CACHE_LINE
