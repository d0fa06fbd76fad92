"""What a checkpoint, family, bundle or model file holds."""

from pathlib import Path
from typing import Any, Literal

from policyport.contract.actions import ActionRule
from policyport.contract.bundle import Bundle
from policyport.contract.manifest import MANIFEST, Format, OnnxInfo, Source
from policyport.contract.ports import StepSpec
from policyport.contract.record import Record


class Inspection(Record):
    kind: Literal["bundle", "policy", "model file"]
    source: Source
    step: StepSpec
    action_rule: ActionRule | None = None
    parameters: int | None = None
    # The rest is known for a bundle alone.
    formats: tuple[Format, ...] = ()
    onnx: OnnxInfo | None = None
    versions: dict[str, str] | None = None
    # Bytes by file name. None for a file that the manifest lists and the folder lacks.
    sizes: dict[str, int | None] | None = None


def inspect_bundle(bundle: Bundle) -> Inspection:
    manifest = bundle.manifest
    return Inspection(
        kind="bundle",
        source=manifest.source,
        step=manifest.step,
        action_rule=manifest.action_rule,
        formats=manifest.formats,
        onnx=manifest.onnx,
        versions=manifest.versions,
        sizes={name: (bundle.path / name).stat().st_size if bundle.has(name) else None for name in manifest.files},
    )


def inspect_source(source: str, **options: Any) -> Inspection:
    """A bundle is described from its manifest, without torch. Anything else is read as `export` would read it."""
    path = Path(source).expanduser()
    folder = path.parent if path.name == MANIFEST else path
    if (folder / MANIFEST).is_file() and not options:
        return inspect_bundle(Bundle(folder))

    from policyport.api.sources import resolve_policy
    from policyport.models.step.policy import Policy

    policy = resolve_policy(source, **options)
    if not isinstance(policy, Policy):
        return Inspection(kind="model file", source=policy.source, step=policy.spec())
    return Inspection(
        kind="policy",
        source=policy.source,
        step=policy.spec(),
        action_rule=None if policy.action_space is None else policy.network.action_rule(),
        parameters=sum(weight.numel() for weight in policy.parameters()),
    )
