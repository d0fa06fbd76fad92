"""Exporting a policy as a checked bundle."""

from collections.abc import Sequence
from pathlib import Path

from policyport.contract.actions import StepOptions
from policyport.contract.bundle import StrPath
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.progress import Progress, silent
from policyport.export.bundle import Contents, Exported, write_bundle
from policyport.export.files import model_files
from policyport.export.folder import require_replaceable
from policyport.export.targets import validate
from policyport.importers.foreign import ForeignPolicy
from policyport.models.step.policy import Policy
from policyport.parity.reference import Reference


def export_policy(
    policy: Policy | ForeignPolicy,
    folder: StrPath,
    *,
    sample: bool | None = None,
    mask: bool | None = None,
    outputs: Sequence[str] | str | None = None,
    opset: int | None = None,
    target: str | None = None,
    progress: Progress = silent,
) -> Exported:
    """Write every format, reload and check each, and only then put the bundle in `folder`.

    `sample`, `mask` and `outputs` add ports to the step; one that is not given stays as the policy has it.
    The policy keeps its weights, mode and device. Raises CheckFailed if a file does not act as it does.
    """
    if not isinstance(policy, Policy | ForeignPolicy):
        raise InputError(
            f"export_policy takes a policy, and got a {type(policy).__name__}. "
            "Make one with import_policy or build_policy."
        )
    folder = Path(folder).expanduser()
    require_replaceable(folder)
    validate(opset, target)
    policy = policy.with_options(_step_options(policy, sample, mask, outputs))
    if isinstance(policy, Policy):
        files, rule = model_files(policy, opset, target, progress), policy.network.action_rule()
        reference = Reference.of_policy(policy)
    else:
        from policyport.export.foreign import convert

        progress("Converting the file")
        files, rule = {FORMAT_FILES[name]: data for name, data in convert(policy, opset, target).items()}, None
        reference = Reference.of_runner(policy.reference_runner())
    return write_bundle(Contents(files, reference, policy.source, rule, target), folder, progress)


def _step_options(
    policy: Policy | ForeignPolicy, sample: bool | None, mask: bool | None, outputs: Sequence[str] | str | None
) -> StepOptions:
    own = policy.options if isinstance(policy, Policy) else StepOptions()
    if isinstance(outputs, str):
        outputs = outputs.replace(",", " ").split()
    return StepOptions(
        sample=own.sample if sample is None else sample,
        mask=own.mask if mask is None else mask,
        outputs=own.outputs if outputs is None else tuple(outputs),
    )
