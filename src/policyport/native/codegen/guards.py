"""The checks of a step's values that both entry points make, the one for Python and the one for C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from policyport.contract import spaces
from policyport.contract.ports import Port
from policyport.native.codegen.builder import I1, I8, I64, Builder, Index, Value, register_width, splat, width_of
from policyport.native.codegen.primitives import convert, operate
from policyport.native.expressions import INT64, Array, DType

Rows = tuple[Value, DType]  # an address, and the type of the elements there


class Guards:
    """Writes checks of `rows` rows into `builder`; each that fails jumps to the block `failed`."""

    def __init__(self, builder: Builder, failed: Value, lanes: int, constant: Callable[[Array], Value]) -> None:
        self.builder, self.failed, self._lanes, self._constant = builder, failed, lanes, constant

    def require(self, condition: Value) -> None:
        passed = self.builder.append_basic_block("passed")
        self.builder.cbranch(condition, passed, self.failed).set_weights([1000, 1])
        self.builder.position_at_end(passed)

    def copy(self, rows: Index, size: int, source: Rows, target: Rows | None) -> Value:
        """Converts rows into `target`, if there is one. The result is true if every value is finite.

        Each row is cut into vectors as the kernels cut it, so their loads are served by these stores.
        """
        builder, (start, dtype), (end, wanted) = self.builder, source, target or source

        def one_vector(row: Index, count: int, vector: Index, finite: Value) -> Sequence[Value]:
            at = builder.plus(builder.times(row, size), builder.times(vector, self._lanes))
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
            whole, rest = divmod(size, self._lanes)
            so_far = builder.loop(whole, partial(one_vector, row, self._lanes), *finite)
            return one_vector(row, rest, whole, *so_far) if rest else so_far

        return builder.loop(rows, one_row, I1(1))[0]

    def are_finite(self, rows: Index, ports: Sequence[Port], address: Callable[[Port], Value]) -> Value:
        finite = I1(1)
        for port in ports:
            if port.dtype.startswith("float"):
                checked = self.copy(rows, port.size, (address(port), np.dtype(port.dtype)), None)
                finite = self.builder.and_(finite, checked)
        return finite

    def require_categories(self, values: Value, rows: Index, port: Port, space: spaces.Leaf) -> None:
        """Each index lies in its space. An unknown one would be a one-hot code of zeros."""
        if isinstance(space, spaces.Box):
            return
        builder = self.builder
        sizes, starts = (np.array(numbers, np.int64) for numbers in spaces.categories(space))
        self.require(I1(port.dtype == "int64" and len(sizes) == port.size))
        bounds = self._constant(np.stack([starts, starts + sizes - 1], axis=1))

        def one_element(n: Index) -> None:
            value = builder.read(builder.offset(values, n, 8), INT64)
            limits = builder.offset(bounds, builder.divide(n, port.size)[1], 16)
            self.require(builder.icmp_signed(">=", value, builder.field(limits, 0, I64)))
            self.require(builder.icmp_signed("<=", value, builder.field(limits, 8, I64)))

        builder.loop(builder.times(rows, port.size), one_element)

    def require_a_choice(self, mask: Value, rows: Index, port: Port, choices: Sequence[int]) -> None:
        """Each block of each row allows something."""
        builder = self.builder
        self.require(I1(port.dtype == "bool" and sum(choices) == port.size))

        def one_flag(block: Value, n: Index, allowed: Value) -> Sequence[Value]:
            return [builder.or_(allowed, builder.field(block, n, I8))]

        def one_row(row: Index) -> None:
            block = builder.offset(mask, row, sum(choices))
            for size in choices:
                [allowed] = builder.loop(size, partial(one_flag, block), I8(0))
                self.require(builder.icmp_unsigned("!=", allowed, I8(0)))
                block = builder.offset(block, size)

        builder.loop(rows, one_row)
