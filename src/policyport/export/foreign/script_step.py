"""Writes policy.pt around a pure TorchScript function for one row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution

from policyport.contract.ports import Array
from policyport.export import torchscript
from policyport.export.foreign.script_batching import batched
from policyport.export.foreign.step import build_step
from policyport.importers.foreign.program import Shape
from policyport.importers.foreign.script_program import ScriptProgram
from policyport.importers.foreign.wiring import Wiring


def to_torchscript(function: Any, program: ScriptProgram, wiring: Wiring) -> bytes:
    outputs = {value.name: value for value in program.outputs}
    file = batched(function, program, [outputs[name] for name in wiring.used_outputs])
    step, spec = _Step(file, [value.name for value in program.inputs], wiring), wiring.spec()
    with optimized_execution(True):  # Freezing needs it to inline nested calls.
        return torchscript.save(torchscript.traced(step, spec), spec, program.metadata)


class _Step(nn.Module):
    """It is traced: only the batch size varies, and the file's own code stays scripted."""

    def __init__(self, file: nn.Module, input_names: list[str], wiring: Wiring) -> None:
        super().__init__()
        self.file, self.input_names, self.wiring = file, input_names, wiring

    def forward(self, ports: dict[str, Tensor]) -> dict[str, Tensor]:
        return build_step(_TorchOperations(), self.wiring, ports, self._run_file)

    def _run_file(self, fed: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.wiring.used_outputs, self.file([fed[name] for name in self.input_names]), strict=True))


class _TorchOperations:
    def convert(self, x: Tensor, dtype: str, shape: Shape) -> Tensor:
        x = x if x.dtype == getattr(torch, dtype) else x.type(getattr(torch, dtype))
        return x if _row_shape(x) == shape else x.reshape(-1, *shape)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x if stop - start == math.prod(_row_shape(x)) else x.narrow(1, start, stop - start)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)

    def add(self, x: Tensor, constant: Array) -> Tensor:
        return x + torch.from_numpy(constant) if constant.any() else x

    def clip(self, x: Tensor, low: Array, high: Array) -> Tensor:
        return x.clamp(torch.from_numpy(low), torch.from_numpy(high))

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(1)

    def select(self, flag: Tensor, if_set: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(flag > 0.5, if_set, otherwise)


def _row_shape(x: Tensor) -> Shape:
    """While tracing, sizes are tensors."""
    return tuple(int(size) for size in x.shape[1:])
