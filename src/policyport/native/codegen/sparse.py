"""Lists the inputs of a layer that are not zero, without a branch that could be mispredicted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyport.native.codegen.builder import I8, I32, I64, Builder, Index, Value, as_value
from policyport.native.codegen.memory import Frame
from policyport.native.expressions import FLOAT32, INT32

GROUP = 8
# For each pattern of eight bits, the positions of the set ones come first.
SET_BITS_FIRST = np.argsort(
    np.unpackbits(~np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), kind="stable"
).astype(np.uint8)


@dataclass(frozen=True)
class NonZeros:
    builder: Builder
    positions: Value
    count: Value

    def position(self, n: Index) -> Value:
        builder = self.builder
        return builder.zext(builder.read(builder.offset(self.positions, n, 4), INT32), I64)


def list_non_zeros(frame: Frame, values: Value, length: int) -> NonZeros:
    """NaN counts as non-zero, so it still reaches the result."""
    builder = frame.builder
    table = frame.constant(SET_BITS_FIRST)
    # Each group writes eight positions, of which the next overwrites those that were not set.
    positions = frame.workspace(4 * (length + GROUP))

    def one_group(group: Index, count: Value, size: int = GROUP) -> Sequence[Value]:
        first = builder.times(group, GROUP)
        x = builder.resized(builder.read(builder.offset(values, first, 4), FLOAT32, size), GROUP)
        pattern = builder.zext(builder.bitcast(builder.fcmp_unordered("!=", x, x.type(None)), I8), I64)
        found = builder.read(builder.offset(table, pattern, GROUP), SET_BITS_FIRST.dtype, GROUP)
        base = builder.broadcast(builder.trunc(as_value(first), I32), GROUP)
        found = builder.add(builder.zext(found, base.type), base)
        builder.write(found, builder.offset(positions, count, 4), INT32, GROUP)
        return [builder.add(count, builder.intrinsic("ctpop", pattern))]

    [count] = builder.loop(length // GROUP, one_group, I64(0))
    if length % GROUP:
        [count] = one_group(length // GROUP, count, length % GROUP)
    return NonZeros(builder, positions, count)
