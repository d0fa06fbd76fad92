"""The whole pipeline: an ONNX file in, an object file and its constants out."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from google.protobuf.message import DecodeError

from policyport.contract.errors import InputError
from policyport.contract.ports import SPEC_KEY, Port, StepSpec
from policyport.native.codegen.c_entry import emit_c_entry
from policyport.native.codegen.memory import ConstantPool
from policyport.native.codegen.python_entry import emit_entry
from policyport.native.codegen.step import assemble, emit_step, new_module
from policyport.native.errors import UnsupportedGraph
from policyport.native.image import Image, Summary
from policyport.native.lowering.graph import lower_graph
from policyport.native.program import Program
from policyport.native.rewrites import optimise
from policyport.native.signature import step_ports
from policyport.native.target import Target


def parse_model(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_from_string(data)
    except DecodeError as error:
        raise InputError(f"This is not an ONNX file ({error}). Export it again.") from error


def spec_text(data: bytes) -> str | None:
    """The signature that our own files embed."""
    return next((entry.value for entry in parse_model(data).metadata_props if entry.key == SPEC_KEY), None)


def build_program(data: bytes, inputs: Sequence[Port], outputs: Sequence[Port]) -> Program:
    """Buffers are allocated from the ports, so the graph must agree with them to the byte."""
    program, tensors = lower_graph(parse_model(data), [port.name for port in outputs])
    names = [port.name for port in (*inputs, *outputs)]
    if sorted(names) != sorted(tensors):
        raise _mismatch(f"its ports are {', '.join(tensors)}", ", ".join(names))
    for port in (*inputs, *outputs):
        found = tensors[port.name]
        if (found.dtype.name, found.shape[1:]) != (port.dtype, port.shape):
            raise _mismatch(f"{port.name} has rows of {found.dtype}{list(found.shape[1:])}", str(port))
    ordered = {port.name: program.inputs[port.name] for port in inputs}
    return optimise(Program(ordered, program.outputs, program.kernels))


def step_program(data: bytes, spec: StepSpec) -> Program:
    state, following = spec.input("state"), [port for port in spec.outputs if port.name == "next_state"]
    if state and [(port.dtype, port.shape) for port in following] != [(state.dtype, state.shape)]:
        raise _mismatch("no next_state fits it", str(state))
    return build_program(data, spec.inputs, step_ports(spec)[len(spec.inputs) :])


def compile_step(data: bytes, spec: StepSpec, target: Target) -> Image:
    """Code for this process: the step function, and `act` around it."""
    program, module, pool = step_program(data, spec), new_module(target), ConstantPool()
    step, arena_bytes = emit_step(module, program, target.unit, pool)
    emit_entry(module, spec, step, pool, target.unit.lanes)
    summary = Summary(
        spec=spec, arena_bytes=arena_bytes, multiply_adds=program.multiply_adds, weight_bytes=program.weight_bytes
    )
    return Image(summary, assemble(module, target.machine()), memoryview(pool.data))


def compile_object(data: bytes, spec: StepSpec, target: Target, symbol: str) -> tuple[bytes, int]:
    """An object file for a C program, with the weights inside, and the bytes of workspace that it needs."""
    program, module, pool = step_program(data, spec), new_module(target), ConstantPool()
    step, arena_bytes = emit_step(module, program, target.unit, pool, batched=False)
    before_arena = emit_c_entry(module, symbol, spec, step, pool, target.unit.lanes)
    return assemble(module, target.machine()), before_arena + arena_bytes


def _mismatch(found: str, described: str) -> UnsupportedGraph:
    return UnsupportedGraph(
        f"The ONNX graph is not the step that it describes ({described}): {found}. Export it again."
    )
