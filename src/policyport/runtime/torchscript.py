"""The TorchScript backend."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from policyport.contract.bundle import Artifact
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.ports import SPEC_KEY, StepSpec
from policyport.runtime.runner import Placement, embedded_spec
from policyport.runtime.torch_runner import TorchRunner, torch_device


@contextmanager
def without_deprecation_notices() -> Iterator[None]:
    """Every torch.jit call warns that TorchScript is deprecated, which a user who asked for it cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit.*(deprecated|not supported)")
        yield


class TorchScriptRunner(TorchRunner):
    def __init__(self, module: Any, spec: StepSpec, placement: Placement) -> None:
        """`module` is on the placement's device, and has our ports."""
        super().__init__("torchscript", spec, placement)
        self.module = module
        self._forward = module.forward

    def step(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._forward(*inputs)

    def step_scores(self, inputs: list[Tensor]) -> Tensor:
        return self.module.scores(*inputs)


def from_bytes(data: bytes, placement: Placement) -> TorchScriptRunner:
    device, extra_files = torch_device(placement), {SPEC_KEY: b""}
    try:
        with without_deprecation_notices():
            module = torch.jit.load(io.BytesIO(data), map_location=device, _extra_files=extra_files)
    except RuntimeError as error:
        raise InputError(
            f"torch cannot load this file as TorchScript ({str(error).splitlines()[0]}). "
            "If it is a checkpoint, make a bundle of it with `policyport export`."
        ) from error
    return TorchScriptRunner(module, embedded_spec(extra_files[SPEC_KEY]), placement)


def load(artifact: Artifact, placement: Placement) -> TorchRunner:
    return from_bytes(artifact.read(FORMAT_FILES["torchscript"]), placement)
