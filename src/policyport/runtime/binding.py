"""Buffers for one batch size, allocated once and reused by every step."""

from collections.abc import Callable

import numpy as np

from policyport.contract.alignment import CACHE_LINE, aligned_zeros
from policyport.contract.ports import Array, Arrays, Port, StepSpec


def _lay_out(ports: list[Port], batch: int) -> tuple[dict[str, slice], int]:
    """Each port's aligned byte range in one block, and the block's size."""
    ranges, end = {}, 0
    for port in ports:
        size = batch * port.size * np.dtype(port.dtype).itemsize
        ranges[port.name] = slice(end, end + size)
        end += size + -size % CACHE_LINE
    return ranges, end


class Binding:
    """The caller writes `inputs`, calls `run`, and reads `outputs`. A backend supplies `run`.

    A step changes the memory only when `keep_state` follows it, so a failed step can be dropped.
    """

    run: Callable[[], object]

    def __init__(self, spec: StepSpec, batch: int, allocate: Callable[[int], Array] = aligned_zeros) -> None:
        self.batch = batch
        ports = sorted([*spec.inputs, *spec.outputs], key=lambda port: port.dtype != "float32")
        ranges, size = _lay_out(ports, batch)
        block = allocate(size)
        arrays = {p.name: block[ranges[p.name]].view(p.dtype).reshape(batch, *p.shape) for p in ports}
        self.inputs: Arrays = {name: arrays[name] for name in spec.input_names}
        self.outputs: Arrays = {name: arrays[name] for name in spec.output_names}
        # Every float32 port lies in here, so that one pass finds a NaN in any of them.
        float_bytes = max((ranges[port.name].stop for port in ports if port.dtype == "float32"), default=0)
        self.floats = block[:float_bytes].view(np.float32)

    def keep_state(self) -> None:
        """Make the last step's `next_state` the memory."""
        self.inputs["state"][...] = self.outputs["next_state"]

    def read_state(self) -> Array:
        return self.inputs["state"].copy()

    def write_state(self, state: Array) -> None:
        self.inputs["state"][...] = state

    def clear_state(self, rows: Array) -> None:
        """Start an episode in each row where the boolean `rows` is true."""
        self.inputs["state"][rows] = 0
