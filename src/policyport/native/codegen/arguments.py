"""Generated code that recognises well-formed Python arguments and copies them into ports.

It never rejects anything. What it does not recognise goes to the agent's Python code, which alone
decides what is an error and how to say so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from policyport.contract.ports import Port
from policyport.native import cpython
from policyport.native.codegen.builder import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    Builder,
    Index,
    Literal,
    Value,
    register_width,
    splat,
    width_of,
)
from policyport.native.codegen.primitives import convert, operate
from policyport.native.expressions import INT64, DType

# The types that a port takes here; the others are left to NumPy.
SOURCE_TYPES = {"float32": ("float32", "float64"), "float64": ("float64", "float32")}


def python_object(builder: Builder, name: str) -> Value:
    """The address of one of `cpython.symbols`."""
    symbol = f"py.{name}"
    found = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, I8, symbol)
    return Literal(POINTER, found.get_reference())


def field(builder: Builder, pointer: Value, offset: Index, kind: object = POINTER) -> Value:
    return builder.load(builder.offset(pointer, offset), typ=kind)


def copy_rows(
    builder: Builder,
    lanes: int,
    rows: Value,
    size: int,
    source: tuple[Value, DType],
    target: tuple[Value, DType] | None,
) -> Value:
    """Converts rows into `target`, if there is one. The result is true if every value is finite.

    Each row is cut into vectors as the kernels cut it, so their loads are served by these stores.
    """
    (start, dtype), (end, wanted) = source, target or source

    def one_vector(row: Index, count: int, vector: Index, finite: Value) -> Sequence[Value]:
        at = builder.plus(builder.times(row, size), builder.times(vector, lanes))
        x = builder.read(builder.offset(start, at, dtype.itemsize), dtype, count)
        x = x if dtype == wanted else convert(builder, x, dtype, wanted)
        if target:
            builder.write(x, builder.offset(end, at, wanted.itemsize), wanted, count)
        if wanted.kind != "f":
            return [finite]
        infinity = splat(np.inf, wanted, register_width(count))
        inside = operate(builder, "<", wanted, builder.intrinsic("fabs", x), infinity)
        bits = builder.bitcast(inside, ir.IntType(width_of(inside)))
        return [builder.and_(finite, builder.icmp_unsigned("==", bits, bits.type(-1)))]

    def one_row(row: Index, *finite: Value) -> Sequence[Value]:
        whole, rest = divmod(size, lanes)
        so_far = builder.loop(whole, partial(one_vector, row, lanes), *finite)
        return one_vector(row, rest, whole, *so_far) if rest else so_far

    return builder.loop(rows, one_row, I1(1))[0]


class Arguments:
    """Writes checks into `builder`; each that fails jumps to `fallback`."""

    def __init__(self, builder: Builder, fallback: Value, lanes: int) -> None:
        self.builder, self._fallback, self._lanes = builder, fallback, lanes
        self._integer, self._overflow = builder.stack(I64), builder.stack(I32)

    def require(self, condition: Value) -> None:
        passed = self.builder.append_basic_block("passed")
        self.builder.cbranch(condition, passed, self._fallback).set_weights([1000, 1])
        self.builder.position_at_end(passed)

    def equal(self, a: Value, b: Value) -> Value:
        return self.builder.icmp_unsigned("==", a, b)

    def is_object(self, value: Value, name: str) -> Value:
        return self.equal(value, python_object(self.builder, name))

    def has_type(self, value: Value, name: str) -> Value:
        return self.is_object(field(self.builder, value, cpython.TYPE), name)

    def parse(self, values: Value, count: Value, keywords: Value) -> list[Value]:
        """The value of each of `cpython.PARAMETERS`; None where it was left out."""
        builder, names = self.builder, cpython.PARAMETERS
        found = [builder.stack(POINTER) for _ in names]
        self.require(builder.icmp_unsigned("<=", count, I64(len(names))))
        for position, place in enumerate(found):
            builder.store(python_object(builder, "None"), place)
            with builder.if_then(builder.icmp_signed(">", count, I64(position))):
                builder.store(field(builder, values, 8 * position), place)

        def one_keyword(n: Index) -> None:
            name = field(builder, builder.offset(keywords, n, 8), cpython.TUPLE_ITEMS)
            value, known = field(builder, values, builder.times(builder.add(count, n), 8)), I1(0)
            for position, place in enumerate(found):
                free = builder.icmp_signed("<=", count, I64(position))
                match = builder.and_(free, self.is_object(name, names[position]))
                builder.store(builder.select(match, value, field(builder, place, 0)), place)
                known = builder.or_(known, match)
            self.require(known)

        with builder.if_then(builder.not_(self.equal(keywords, POINTER(None)))):
            builder.loop(field(builder, keywords, cpython.SIZE, I64), one_keyword)
        return [field(builder, place, 0) for place in found]

    def feed(self, value: Value, port: Port, target: Value, rows: Value, allows: Callable[[Value], Value]) -> None:
        """Copies an array or a number into a port. `allows` judges its count of leading axes."""
        builder = self.builder
        data, scalar_type = builder.stack(POINTER), builder.stack(POINTER)
        with builder.if_else(self.has_type(value, "ndarray")) as (array, number):
            with array:
                self._open_array(value, port.shape, rows, allows, data, scalar_type)
            with number:
                self.require(allows(I64(0)) if port.shape == () else I1(0))
                self._open_number(value, data, scalar_type)
        done = builder.append_basic_block("fed")
        for name in SOURCE_TYPES.get(port.dtype, (port.dtype,)):
            with builder.if_then(self.is_object(field(builder, scalar_type, 0), name)):
                source = field(builder, data, 0), np.dtype(name)
                destination = target, np.dtype(port.dtype)
                self.require(copy_rows(builder, self._lanes, rows, port.size, source, destination))
                builder.branch(done)
        builder.branch(self._fallback)
        builder.position_at_end(done)

    def _open_array(
        self,
        array: Value,
        shape: tuple[int, ...],
        rows: Value,
        allows: Callable[[Value], Value],
        data: Value,
        scalar_type: Value,
    ) -> None:
        builder = self.builder
        leading = builder.sub(builder.sext(field(builder, array, cpython.RANK, I32), I64), I64(len(shape)))
        self.require(allows(leading))
        sizes = field(builder, array, cpython.SHAPE)
        with builder.if_then(self.equal(leading, I64(1))):
            self.require(self.equal(field(builder, sizes, 0, I64), rows))
        for axis, size in enumerate(shape):
            self.require(self.equal(field(builder, builder.offset(sizes, leading, 8), 8 * axis, I64), I64(size)))
        flags = builder.and_(field(builder, array, cpython.FLAGS, I32), I32(cpython.C_CONTIGUOUS))
        self.require(self.equal(flags, I32(cpython.C_CONTIGUOUS)))
        descriptor = field(builder, array, cpython.DESCRIPTOR)
        self.require(builder.not_(self.equal(field(builder, descriptor, cpython.BYTE_ORDER, I8), I8(ord(">")))))
        builder.store(field(builder, array, cpython.DATA), data)
        builder.store(field(builder, descriptor, cpython.SCALAR_TYPE), scalar_type)

    def _open_number(self, number: Value, data: Value, scalar_type: Value) -> None:
        """A Python float and NumPy's scalars hold their value where an array holds its pointer."""
        builder = self.builder
        kind = field(builder, number, cpython.TYPE)
        builder.store(builder.offset(number, cpython.DATA), data)
        builder.store(
            builder.select(self.is_object(kind, "float"), python_object(builder, "float64"), kind), scalar_type
        )
        with builder.if_then(self.is_object(kind, "int")):
            builder.store(builder.external("PyLong_AsLongLongAndOverflow", I64, number, self._overflow), self._integer)
            self.require(self.equal(field(builder, self._overflow, 0, I32), I32(0)))
            builder.store(self._integer, data)
            builder.store(python_object(builder, "int64"), scalar_type)

    def require_within(self, values: Value, rows: Value, size: int, bounds: Value) -> None:
        """`bounds` holds the lowest and highest integer for each of a row's elements."""
        builder = self.builder

        def one_element(n: Index) -> None:
            value = builder.read(builder.offset(values, n, 8), INT64)
            limits = builder.offset(bounds, builder.divide(n, size)[1], 16)
            self.require(builder.icmp_signed(">=", value, field(builder, limits, 0, I64)))
            self.require(builder.icmp_signed("<=", value, field(builder, limits, 8, I64)))

        builder.loop(builder.times(rows, size), one_element)

    def require_a_choice(self, mask: Value, rows: Value, choices: Sequence[int]) -> None:
        """Each block of each row allows something."""
        builder = self.builder

        def one_flag(block: Value, n: Index, allowed: Value) -> Sequence[Value]:
            return [builder.or_(allowed, field(builder, block, n, I8))]

        def one_row(row: Index) -> None:
            block = builder.offset(mask, row, sum(choices))
            for size in choices:
                [allowed] = builder.loop(size, partial(one_flag, block), I8(0))
                self.require(builder.not_(self.equal(allowed, I8(0))))
                block = builder.offset(block, size)

        builder.loop(rows, one_row)
