"""manifest.json: what a bundle holds, where it came from, and what is left to its caller."""

from typing import Literal

from pydantic import Field

from policyport.contract.actions import ActionRule
from policyport.contract.ports import StepSpec
from policyport.contract.record import Record

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
VECTORS = "vectors.npz"
WEIGHTS = "weights.safetensors"

Format = Literal["eager", "torchscript", "pt2", "onnx"]
FORMAT_FILES: dict[Format, str] = {
    "eager": "policy.json",
    "torchscript": "policy.pt",
    "pt2": "policy.pt2",
    "onnx": "policy.onnx",
}


class Setting(Record):
    """Something that decides the action, and where its value was found."""

    name: str
    value: str
    origin: str


class Source(Record):
    """Where a policy came from. It holds file names, never paths."""

    # What rows, reports and suite folders call the policy.
    name: str
    # "stable-baselines3", "rsl_rl", "policyport" for a family, "onnx" for a file made elsewhere, ...
    library: str
    version: str | None = None
    # The algorithm or family.
    model: str | None = None
    # SHA-256 by file name.
    files: dict[str, str] = Field(default_factory=dict)
    settings: tuple[Setting, ...] = ()
    # In words: what the step does around the network, and what it does not.
    inside: tuple[str, ...] = ()
    left_to_caller: tuple[str, ...] = ()


class OnnxInfo(Record):
    """Read back from the saved file."""

    opset: int
    ir_version: int
    target: str | None = None


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    formats: tuple[Format, ...]
    step: StepSpec
    action_rule: ActionRule | None = None
    source: Source
    onnx: OnnxInfo
    versions: dict[str, str]
    # SHA-256 by file name, for every other file of the bundle.
    files: dict[str, str]
