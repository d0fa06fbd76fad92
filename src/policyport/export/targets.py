"""The opsets and runtimes that an ONNX file can be written for."""

from dataclasses import dataclass

from policyport.contract.errors import InputError

# The lowest that torch's exporter writes reliably, and one that ONNX Runtime 1.16.3 loads.
DEFAULT_OPSET = 18
OPSETS = range(15, 24)


@dataclass(frozen=True)
class Target:
    opsets: range


TARGETS = {
    "onnxruntime-1.11": Target(range(15, 17)),
    "web": Target(range(15, 22)),
    "unity": Target(range(15, 16)),
    "tensorrt": Target(range(15, 21)),
}


def validate(opset: int | None, target: str | None) -> int:
    """The opset to write: the one asked for, or else the nearest to the default that the target takes."""
    if target is not None and target not in TARGETS:
        raise InputError(f"Unknown target {target!r}. Use one of: {', '.join(TARGETS)}.")
    allowed = OPSETS if target is None else TARGETS[target].opsets
    if opset is None:
        return min(DEFAULT_OPSET, allowed[-1])
    if not isinstance(opset, int) or opset not in OPSETS:
        raise InputError(f"Opset {opset!r} cannot be written. Use one from {OPSETS[0]} to {OPSETS[-1]}.")
    if opset not in allowed:
        raise InputError(
            f"The target {target} takes opsets up to {allowed[-1]}, not {opset}. Leave the opset out to get one that fits."
        )
    return opset
