"""What the compiler makes and the cache keeps."""

from dataclasses import dataclass

from policyport.contract.ports import StepSpec
from policyport.contract.record import Record

STEP_SYMBOL, ACT_SYMBOL = "policyport_rows", "policyport_act"


class Summary(Record):
    spec: StepSpec
    arena_bytes: int
    multiply_adds: int  # for one row
    weight_bytes: int


@dataclass(frozen=True)
class Image:
    summary: Summary
    code: bytes  # an object file
    constants: memoryview
