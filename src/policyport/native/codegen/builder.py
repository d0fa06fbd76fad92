"""llvmlite's IR builder, with the loops, vectors and addresses that kernels are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from policyport.native.expressions import BOOL, DType

type Value = Any  # llvmlite has no annotations
type Type = Any
type Index = Any  # a Python int where it is known now, and otherwise an i64 value

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, F64, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()


def element_type(dtype: DType) -> Type:
    if dtype.kind == "f":
        return F32 if dtype.itemsize == 4 else F64
    return I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def vector_type(element: Type, width: int) -> Type:
    return element if width == 1 else ir.VectorType(element, width)


def width_of(value: Value) -> int:
    return int(value.type.count) if isinstance(value.type, ir.VectorType) else 1


def register_width(count: int) -> int:
    """The power of two that holds `count` lanes. LLVM computes other widths lane by lane."""
    return 1 << (count - 1).bit_length()


class Literal(ir.Value):  # type: ignore[misc]
    """A constant in LLVM's own words. llvmlite would spell out every lane, which is slow to print and parse."""

    def __init__(self, kind: Type, text: str) -> None:
        self.type, self._text = kind, text

    def get_reference(self) -> str:
        return self._text

    def __str__(self) -> str:
        return f"{self.type} {self._text}"


def zero(kind: Type) -> Value:
    return Literal(kind, "zeroinitializer")


@cache
def _lane_numbers(order: tuple[int, ...]) -> Value:
    return ir.VectorType(I32, len(order))([I32(lane) for lane in order])


def splat(number: float, dtype: DType, width: int = 1) -> Value:
    scalar = element_type(dtype)(float(number) if dtype.kind == "f" else int(number))
    if width == 1:
        return scalar
    return Literal(ir.VectorType(scalar.type, width), f"splat ({scalar})")


def as_value(index: Index) -> Value:
    return I64(int(index)) if _is_known(index) else index


def _is_known(index: Index) -> bool:
    return isinstance(index, int | np.integer)


def new_function(module: Any, name: str, result: Type, arguments: Sequence[Type]) -> Builder:
    function = ir.Function(module, ir.FunctionType(result, arguments), name)
    function.attributes.add("nounwind")
    return Builder(function.append_basic_block())


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def plus(self, a: Index, b: Index) -> Index:
        if _is_known(a) and (a == 0 or _is_known(b)):
            return b if a == 0 else a + b
        return a if _is_known(b) and b == 0 else self.add(as_value(a), as_value(b))

    def times(self, index: Index, factor: int) -> Index:
        if factor == 0 or _is_known(index):
            return factor and index * factor
        return index if factor == 1 else self.mul(index, as_value(factor))

    def least(self, a: Index, b: Index) -> Index:
        if _is_known(a) and _is_known(b):
            return min(a, b)
        return self.intrinsic("smin", as_value(a), as_value(b))

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder."""
        if divisor == 1 or _is_known(index):
            return (index, 0) if divisor == 1 else divmod(index, divisor)
        return self.udiv(index, I64(divisor)), self.urem(index, I64(divisor))

    def offset(self, pointer: Value, index: Index, itemsize: int = 1) -> Value:
        distance = self.times(index, itemsize)
        if _is_known(distance) and distance == 0:
            return pointer
        return self.gep(pointer, [as_value(distance)], source_etype=I8)

    def field(self, pointer: Value, offset: Index, kind: Type = POINTER) -> Value:
        return self.load(self.offset(pointer, offset), typ=kind)

    def loop(self, count: Index, body: Callable[..., Sequence[Value] | None], *carried: Value) -> Sequence[Value]:
        """Runs body(i, *carried) for each i < count; it returns the values to carry on."""
        if _is_known(count) and count <= 1:
            return (body(0, *carried) or ()) if count else carried
        count, before = as_value(count), self.block
        inside, after = self.append_basic_block("loop"), self.append_basic_block("done")
        self.cbranch(self.icmp_signed(">", count, I64(0)), inside, after)
        self.position_at_end(inside)
        initial = [I64(0), *carried]
        current = [self._merge((value, before)) for value in initial]
        updated = body(*current) or ()
        following, last = self.add(current[0], I64(1), flags=["nuw", "nsw"]), self.block
        for phi, value in zip(current, [following, *updated], strict=True):
            phi.add_incoming(value, last)
        self.cbranch(self.icmp_signed("<", following, count), inside, after)
        self.position_at_end(after)
        return [self._merge((a, before), (b, last)) for a, b in zip(carried, updated, strict=True)]

    def _merge(self, *sources: tuple[Value, Any]) -> Value:
        phi = self.phi(sources[0][0].type)
        for value, block in sources:
            phi.add_incoming(value, block)
        return phi

    def stack(self, kind: Type) -> Value:
        """A local variable."""
        here = self.block
        self.position_at_start(self.function.entry_basic_block)
        variable = self.alloca(kind)
        self.position_at_end(here)
        variable.type = POINTER  # llvmlite would give it a typed pointer
        return variable

    def intrinsic(self, name: str, *args: Value) -> Value:
        """An LLVM intrinsic whose result has the type of its first argument."""
        kind, width = args[0].type, width_of(args[0])
        suffix = kind.intrinsic_name if width == 1 else f"v{width}{kind.element.intrinsic_name}"
        return self.external(f"llvm.{name}.{suffix}", kind, *args)

    def external(self, name: str, result: Type, *args: Value) -> Value:
        """Calls a function, and declares it on first use."""
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self.call(function, args)

    def prefetch(self, pointer: Value) -> None:
        """Asks for a cache line. It is only a hint, and harmless at any address."""
        reading, keep, data = I32(0), I32(3), I32(1)
        self.external("llvm.prefetch.p0", VOID, pointer, reading, keep, data)

    def lanes(self, vector: Value, order: Sequence[int]) -> Value:
        """The lanes in `order`; one past the last lane is zero."""
        if width_of(vector) == 1:
            if len(order) == 1:
                return vector
            vector = self.insert_element(zero(ir.VectorType(vector.type, 2)), vector, I32(0))
        if len(order) == 1:
            return self.extract_element(vector, I32(order[0]))
        return self.shuffle(vector, zero(vector.type), order)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        """The lanes in `order`, where those of `second` are numbered after those of `first`."""
        return self.shuffle_vector(first, second, _lane_numbers(tuple(order)))

    def broadcast(self, scalar: Value, width: int) -> Value:
        if width == 1:
            return scalar
        kind = ir.VectorType(scalar.type, width)
        first = self.insert_element(zero(kind), scalar, I32(0))
        return self.lanes(first, [0] * width)

    def resized(self, vector: Value, width: int) -> Value:
        """The first `width` lanes, or all of them followed by zeros."""
        have = width_of(vector)
        return vector if have == width else self.lanes(vector, [min(n, have) for n in range(width)])

    def blend(self, first: Value, second: Value, count: int) -> Value:
        """`count` lanes of `first`, and the others from `second`."""
        width = width_of(first)
        return self.shuffle(first, second, [lane if lane < count else width + lane for lane in range(width)])

    def read(self, pointer: Value, dtype: DType, count: int = 1, stride: int = 1) -> Value:
        """Reads exactly `count` elements, into a vector of `register_width(count)` lanes."""
        width = register_width(count)
        if stride == 0:
            return self.broadcast(self.read(pointer, dtype), width)
        if stride != 1 and count > 1:
            vector = splat(0, dtype, width)
            for lane in range(count):
                element = self.read(self.offset(pointer, lane * stride, dtype.itemsize), dtype)
                vector = self.insert_element(vector, element, I32(lane))
            return vector
        stored = vector_type(I8 if dtype == BOOL else element_type(dtype), count)
        value = self.resized(self.load(pointer, typ=stored, align=1), width)
        return self.icmp_unsigned("!=", value, zero(value.type)) if dtype == BOOL else value

    def write(self, value: Value, pointer: Value, dtype: DType, count: int = 1, stride: int = 1) -> None:
        """Writes exactly the first `count` lanes."""
        if stride != 1 and count > 1:
            for lane in range(count):
                place = self.offset(pointer, lane * stride, dtype.itemsize)
                self.write(self.lanes(value, [lane]), place, dtype)
            return
        if dtype == BOOL:
            value = self.zext(value, vector_type(I8, width_of(value)))
        self.store(self.resized(value, count), pointer, align=1)
