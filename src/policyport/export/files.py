"""A policy in every format that it can take, as bytes by file name."""

import torch

from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, WEIGHTS
from policyport.contract.progress import Progress, silent
from policyport.export import onnx
from policyport.export.program import capture
from policyport.export.pt2 import to_pt2
from policyport.models.step.blueprint import NotRebuildable, dump_policy
from policyport.models.step.policy import Policy


def model_files(
    policy: Policy, opset: int | None = None, target: str | None = None, progress: Progress = silent
) -> dict[str, bytes]:
    _check_weights(policy)
    policy = policy.deployed()
    spec, files = policy.spec(), {}
    try:
        files[FORMAT_FILES["eager"]], files[WEIGHTS] = dump_policy(policy)
        holds_foreign_code = False
    except NotRebuildable:
        holds_foreign_code = True

    progress("Writing ONNX")
    program = capture(policy.step, spec)
    files[FORMAT_FILES["onnx"]] = onnx.finish(onnx.from_program(program), spec, opset, target)
    progress("Writing PT2")
    files[FORMAT_FILES["pt2"]] = to_pt2(program, spec)
    # TorchScript is deprecated. On a torch without its compiler, the other formats are still written.
    if hasattr(getattr(torch, "jit", None), "script"):
        from policyport.export.torchscript import to_torchscript

        progress("Writing TorchScript")
        files[FORMAT_FILES["torchscript"]] = to_torchscript(policy.step, spec, may_trace=holds_foreign_code)
    return files


def _check_weights(policy: Policy) -> None:
    for name, weight in policy.network.named_parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            raise InputError(f"The weight {name} is {weight.dtype}. Call policy.network.float() before exporting.")
    for name, weight in policy.state_dict().items():
        if not weight.isfinite().all():
            raise InputError(
                f"The weight {name.removeprefix('step.network.')} holds NaN or infinity: training diverged. "
                "Export an earlier checkpoint."
            )
