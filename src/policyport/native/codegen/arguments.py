"""Generated code that recognises well-formed Python arguments and copies them into ports.

It never rejects anything. What it does not recognise goes to the agent's Python code, which alone
decides what is an error and how to say so.
"""

from __future__ import annotations

from collections.abc import Callable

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
)
from policyport.native.codegen.guards import Guards

# The types that a port takes here; the others are left to NumPy.
SOURCE_TYPES = {"float32": ("float32", "float64"), "float64": ("float64", "float32")}


def python_object(builder: Builder, name: str) -> Value:
    """The address of one of `cpython.symbols`."""
    symbol = f"py.{name}"
    found = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, I8, symbol)
    return Literal(POINTER, found.get_reference())


class Arguments(Guards):
    """What fails a check here goes to Python."""

    def equal(self, a: Value, b: Value) -> Value:
        return self.builder.icmp_unsigned("==", a, b)

    def is_object(self, value: Value, name: str) -> Value:
        return self.equal(value, python_object(self.builder, name))

    def has_type(self, value: Value, name: str) -> Value:
        return self.is_object(self.builder.field(value, cpython.TYPE), name)

    def parse(self, values: Value, count: Value, keywords: Value) -> list[Value]:
        """The value of each of `cpython.PARAMETERS`; None where it was left out."""
        builder, names = self.builder, cpython.PARAMETERS
        found = [builder.stack(POINTER) for _ in names]
        self.require(builder.icmp_unsigned("<=", count, I64(len(names))))
        for position, place in enumerate(found):
            builder.store(python_object(builder, "None"), place)
            with builder.if_then(builder.icmp_signed(">", count, I64(position))):
                builder.store(builder.field(values, 8 * position), place)

        def one_keyword(n: Index) -> None:
            name = builder.field(builder.offset(keywords, n, 8), cpython.TUPLE_ITEMS)
            value, known = builder.field(values, builder.times(builder.add(count, n), 8)), I1(0)
            for position, place in enumerate(found):
                free = builder.icmp_signed("<=", count, I64(position))
                match = builder.and_(free, self.is_object(name, names[position]))
                builder.store(builder.select(match, value, builder.field(place, 0)), place)
                known = builder.or_(known, match)
            self.require(known)

        with builder.if_then(builder.not_(self.equal(keywords, POINTER(None)))):
            builder.loop(builder.field(keywords, cpython.SIZE, I64), one_keyword)
        return [builder.field(place, 0) for place in found]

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
            with builder.if_then(self.is_object(builder.field(scalar_type, 0), name)):
                source = builder.field(data, 0), np.dtype(name)
                destination = target, np.dtype(port.dtype)
                self.require(self.copy(rows, port.size, source, destination))
                builder.branch(done)
        builder.branch(self.failed)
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
        leading = builder.sub(builder.sext(builder.field(array, cpython.RANK, I32), I64), I64(len(shape)))
        self.require(allows(leading))
        sizes = builder.field(array, cpython.SHAPE)
        with builder.if_then(self.equal(leading, I64(1))):
            self.require(self.equal(builder.field(sizes, 0, I64), rows))
        for axis, size in enumerate(shape):
            self.require(self.equal(builder.field(builder.offset(sizes, leading, 8), 8 * axis, I64), I64(size)))
        flags = builder.and_(builder.field(array, cpython.FLAGS, I32), I32(cpython.C_CONTIGUOUS))
        self.require(self.equal(flags, I32(cpython.C_CONTIGUOUS)))
        descriptor = builder.field(array, cpython.DESCRIPTOR)
        self.require(builder.not_(self.equal(builder.field(descriptor, cpython.BYTE_ORDER, I8), I8(ord(">")))))
        builder.store(builder.field(array, cpython.DATA), data)
        builder.store(builder.field(descriptor, cpython.SCALAR_TYPE), scalar_type)

    def _open_number(self, number: Value, data: Value, scalar_type: Value) -> None:
        """A Python float and NumPy's scalars hold their value where an array holds its pointer."""
        builder = self.builder
        kind = builder.field(number, cpython.TYPE)
        builder.store(builder.offset(number, cpython.DATA), data)
        builder.store(
            builder.select(self.is_object(kind, "float"), python_object(builder, "float64"), kind), scalar_type
        )
        with builder.if_then(self.is_object(kind, "int")):
            integer, overflow = builder.stack(I64), builder.stack(I32)
            builder.store(builder.external("PyLong_AsLongLongAndOverflow", I64, number, overflow), integer)
            self.require(self.equal(builder.field(overflow, 0, I32), I32(0)))
            builder.store(integer, data)
            builder.store(python_object(builder, "int64"), scalar_type)
