"""Writes policy.pt: the step scripted, given our positional ports, and frozen."""

import io
import re
import warnings
import zipfile
from typing import Any

import torch
from torch import nn

from policyport.contract.errors import ExportError
from policyport.contract.ports import SPEC_KEY, StepSpec
from policyport.export.program import Positional, example_tensors, first_line
from policyport.export.torchscript_passes import resolve_containers
from policyport.runtime.torchscript import without_deprecation_notices


def to_torchscript(step: nn.Module, spec: StepSpec, may_trace: bool = False) -> bytes:
    """`step` maps a dict of input ports to a dict with the output ports and `scores`.

    `may_trace` is for a user's own module, which need not be written for scripting.
    """
    with without_deprecation_notices():
        try:
            module = _scripted(step, spec)
        except Exception as error:  # Compiling runs the user's class definitions, which can raise anything.
            if not may_trace:
                raise ExportError(f"TorchScript cannot compile this policy: {first_line(error)}") from error
            module = traced(step, spec)
        return save(module, spec)


def save(module: Any, spec: StepSpec, extra_files: dict[str, bytes] | None = None) -> bytes:
    """Freeze and store a ScriptModule that already has our ports. Freezing drops weights that go unused."""
    buffer = io.BytesIO()
    other_methods = ["scores"] * (spec.scores is not None)
    with without_deprecation_notices():
        # torch 2.13's numeric passes fold a BatchNorm into the Linear before it even if others read that Linear.
        frozen = torch.jit.freeze(module.eval(), preserved_attrs=other_methods, optimize_numerics=False)
        for method in ("forward", *other_methods):
            resolve_containers(getattr(frozen, method).graph)
        torch.jit.save(frozen, buffer, _extra_files={**(extra_files or {}), SPEC_KEY: spec.model_dump_json()})
    return _without_source_paths(buffer)


def _scripted(step: nn.Module, spec: StepSpec) -> Any:
    return _with_ports(torch.jit.script(step), spec)


def traced(step: nn.Module, spec: StepSpec) -> Any:
    names = spec.output_names + ["scores"] * (spec.scores is not None)
    with warnings.catch_warnings():
        # Whether the trace holds for other inputs is settled by the check, which runs on the saved file.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        module = torch.jit.trace(Positional(step, spec.input_names, names), example_tensors(spec), check_trace=False)
    return _with_ports(module, spec, positional=True)


def _with_ports(step: Any, spec: StepSpec, positional: bool = False) -> Any:
    """The signature depends on the ports, so its two methods are generated.

    Port names hold users' Dict keys. They reach the source only as sanitised identifiers; the keys of the
    step's dicts are looked up from attributes.
    """
    arguments = [_identifier(name, index) for index, name in enumerate(spec.input_names)]
    named = ", ".join(f"self.input_names[{index}]: {argument}" for index, argument in enumerate(arguments))
    call = f"self.step({', '.join(arguments)})" if positional else f"self.step({{{named}}})"
    keys = [str(i) if positional else f"self.result_names[{i}]" for i in range(len(spec.outputs) + 1)]
    signature = ", ".join(f"{argument}: Tensor" for argument in arguments)

    # A new class each time: like modules of one class share a compiled type, whose methods are defined only once.
    module: Any = type("Policy", (_Ports,), {})(step, spec)
    results = "".join(f"made[{key}], " for key in keys[:-1])
    module.define(f"def forward(self, {signature}):\n    made = {call}\n    return ({results})\n")
    if spec.scores is not None:
        module.define(f"def scores(self, {signature}):\n    return {call}[{keys[-1]}]\n")
    return module


class _Ports(torch.jit.ScriptModule):
    __constants__ = ("input_names", "result_names")

    def __init__(self, step: Any, spec: StepSpec) -> None:
        super().__init__()
        self.step = step
        self.input_names, self.result_names = tuple(spec.input_names), (*spec.output_names, "scores")


def _identifier(port: str, index: int) -> str:
    """`obs.goal` becomes `obs_goal`. A key with other characters gets its position instead."""
    return port.replace(".", "_") if re.fullmatch(r"[a-z]+(\.\w+)?", port, re.ASCII) else f"input_{index}"


def _without_source_paths(archive: io.BytesIO) -> bytes:
    """The debug members hold absolute paths, and loading does not need them."""
    reader, cleaned = zipfile.ZipFile(archive), io.BytesIO()
    with zipfile.ZipFile(cleaned, "w") as writer:
        for member in reader.infolist():
            if not member.filename.endswith(".debug_pkl"):
                writer.writestr(zipfile.ZipInfo(member.filename), reader.read(member))
    return cleaned.getvalue()
