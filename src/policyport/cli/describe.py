"""An inspection as text, for `inspect` and for `export`'s summary."""

from typing import TYPE_CHECKING

from policyport.cli.console import show

if TYPE_CHECKING:
    from policyport.api.inspect import Inspection

Section = tuple[str, list[str]]


def show_inspection(found: "Inspection", brief: bool = False) -> None:
    """`brief` leaves out what only a closer look needs."""
    source = found.source
    origin = " ".join(part for part in (source.library, source.version, source.model) if part)
    show(f"{source.name}: {found.kind} from {origin}")
    sections = [*_ports(found), *([] if brief else _details(found)), *_duties(found)]
    sections = [(title, lines) for title, lines in sections if lines]
    width = max(len(title) for title, _ in sections)
    for title, lines in sections:
        for index, line in enumerate(lines):
            show(f"  {'' if index else title:{width}}  {line}")


def _ports(found: "Inspection") -> list[Section]:
    step = found.step
    return [("inputs", list(map(str, step.inputs))), ("outputs", list(map(str, step.outputs)))]


def _duties(found: "Inspection") -> list[Section]:
    source = found.source
    untrained = any(setting.value == "untrained" for setting in source.settings)
    return [
        ("inside the step", list(source.inside)),
        ("left to you", list(source.left_to_caller)),
        ("weights", ["untrained; pass --weights to load yours"] * untrained),
    ]


def _details(found: "Inspection") -> list[Section]:
    from policyport.contract.spaces import describe_space

    step, source, onnx = found.step, found.source, found.onnx
    target = f", checked for {onnx.target}" if onnx and onnx.target else ""
    return [
        ("observations", [describe_space(step.observation_space)]),
        ("actions", [describe_space(step.action_space)] if step.action_space else []),
        ("state", [f"{slot.name}: columns {slot.start} to {slot.start + slot.size - 1}" for slot in step.state]),
        ("parameters", [f"{found.parameters:,}"] if found.parameters is not None else []),
        ("settings", [f"{setting.name} = {setting.value}  ({setting.origin})" for setting in source.settings]),
        ("read from", list(source.files)),
        ("files", [f"{name}: {_size(size)}" for name, size in (found.sizes or {}).items()]),
        ("onnx", [f"opset {onnx.opset}, IR version {onnx.ir_version}{target}"] if onnx else []),
        ("made with", [", ".join(map(" ".join, found.versions.items()))] if found.versions else []),
    ]


def _size(size: int | None) -> str:
    return "missing" if size is None else f"{size / 1000:,.1f} kB"
