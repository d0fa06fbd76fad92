"""Calling a file with a batch of flat rows, wherever its own tensors keep their batch axis."""

from collections.abc import Collection

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Array, Arrays
from policyport.contract.tolerance import concatenate
from policyport.importers.foreign.program import Program, Value

# The batch axis of three-dimensional observations, and of three-dimensional memory such as [layers, batch, width].
_LAYOUTS = ((0, 1), (1, 1), (0, 0))
_TRIAL_ROWS = 3


class Caller:
    def __init__(self, program: Program, memory_names: Collection[str], one_row_at_a_time: bool) -> None:
        self.program, self._memory_names, self.one_row_at_a_time = program, memory_names, one_row_at_a_time
        self._row_shapes = {value.name: value.shape for value in program.outputs}
        self._layout = _LAYOUTS[0]
        if not one_row_at_a_time:
            self._layout = next(filter(self._works, _LAYOUTS), _LAYOUTS[0])

    def __call__(self, inputs: Arrays, wanted: Collection[str]) -> Arrays:
        """[rows, size] arrays in and out, by the file's own names. An output of a wrong size stays as it is."""
        rows = len(next(iter(inputs.values())))
        if self.one_row_at_a_time and rows > 1:
            return concatenate([self({k: x[row : row + 1] for k, x in inputs.items()}, wanted) for row in range(rows)])
        made = self.program.run({x.name: self._shaped(x, inputs[x.name]) for x in self.program.inputs}, wanted)
        return {name: self._flat(name, made[name], rows) for name in wanted}

    def _shaped(self, value: Value, flat: Array) -> Array:
        array = flat.astype(value.dtype).reshape(-1, *value.shape)
        if len(array) == 1:
            return array[0, ...]
        axis = self._layout[value.name in self._memory_names] if value.shape[1:2] == (1,) and array.ndim == 4 else 0
        return np.concatenate(array, axis) if value.shape[axis : axis + 1] == (1,) else array

    def _flat(self, name: str, array: Array, rows: int) -> Array:
        if array.size % rows:
            return array
        own = self._row_shapes.get(name, ())
        grown = [axis for axis in range(array.ndim) if len(own) == array.ndim and array.shape[axis] != own[axis]]
        return (np.moveaxis(array, grown[0], 0) if grown else array).reshape(rows, -1)

    def _works(self, layout: tuple[int, int]) -> bool:
        self._layout = layout
        try:
            made = self({x.name: np.zeros((_TRIAL_ROWS, x.size)) for x in self.program.inputs}, self._row_shapes)
        except InputError:
            return False
        return all(made[x.name].size in (x.size, _TRIAL_ROWS * x.size) for x in self.program.outputs)
