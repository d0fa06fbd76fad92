"""How far a correct float32 file may be from the reference, and judging answers by that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Arrays, StepSpec

EPS32 = float(np.finfo(np.float32).eps)
# A file may err this many times as much as the reference itself does in float32.
NOISE_FACTOR = 8
# And by this many float32 roundings of the largest value, if the answer is exact, or only float32 itself.
FLOAT64_ANCHORED_ROUNDINGS = 32
FLOAT32_ANCHORED_ROUNDINGS = 256


def rounding_bound(answer: Array, float32_answer: Array, roundings: int = FLOAT64_ANCHORED_ROUNDINGS) -> float:
    noise = np.abs(float32_answer - answer).max(initial=0)
    return float(NOISE_FACTOR * noise + roundings * EPS32 * np.abs(answer).max(initial=1))


@dataclass(frozen=True)
class Expected:
    """Independent steps, one to a row, with the answers that they should get."""

    inputs: Arrays
    # Each output port, and `scores`.
    answers: Arrays
    # For each float answer, in its shape.
    bounds: Arrays
    # True where the reference is unsure: at a near-tie inside the network, or where it overflows.
    excused: Array

    def __len__(self) -> int:
        return len(self.excused)

    def rows(self, index: Array | slice) -> "Expected":
        inputs, answers, bounds = (
            {name: array[index] for name, array in part.items()} for part in (self.inputs, self.answers, self.bounds)
        )
        return Expected(inputs, answers, bounds, self.excused[index])

    @classmethod
    def joined(cls, parts: Sequence["Expected"]) -> "Expected":
        return cls(
            concatenate([part.inputs for part in parts]),
            concatenate([part.answers for part in parts]),
            concatenate([part.bounds for part in parts]),
            np.concatenate([part.excused for part in parts]),
        )


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def by_row(array: Array) -> Array:
    return array.reshape(len(array), -1)


class Mismatch(NamedTuple):
    output: str
    problem: str
    row: int = 0
    # The flat index within the row.
    element: int | None = None
    error: float | None = None
    bound: float | None = None


@dataclass
class Judgement:
    """The running result of comparing a file's answers with the expected ones."""

    spec: StepSpec
    rows: int = 0
    excused: int = 0
    # By float output: the largest error, and the largest share of its bound that an error took.
    errors: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    choices: int = 0
    agreed: int = 0
    near_ties: int = 0
    illegal: int = 0

    def add(self, expected: Expected, outputs: Arrays) -> Mismatch | None:
        """Count one call's outputs. Returns the worst element of the first output that is wrong."""
        for name, value in outputs.items():
            wanted = expected.answers[name]
            if value.shape != wanted.shape or (value.dtype.kind == "f") != (wanted.dtype.kind == "f"):
                found, needed = (f"{array.dtype}{list(array.shape)}" for array in (value, wanted))
                return Mismatch(name, f"is {found}, and should be {needed}")
        judged = ~expected.excused
        self.rows += int(judged.sum())
        self.excused += int(expected.excused.sum())
        same_action = judged
        if "action" in outputs and "action" not in expected.bounds:
            same_action = judged & by_row(outputs["action"] == expected.answers["action"]).all(1)
        found_wrong = []
        for name, value in outputs.items():
            if name in expected.bounds:
                # The state remembers the action, so it follows a near-tie.
                found_wrong.append(self._floats(name, value, expected, same_action if name == "next_state" else judged))
            elif name == "action":
                found_wrong.append(self._choices(value, expected, judged))
            else:
                found_wrong.append(_first_unequal(name, value, expected, same_action[:, None]))
        return next((mismatch for mismatch in found_wrong if mismatch), None)

    def _floats(self, name: str, value: Array, expected: Expected, judged: Array) -> Mismatch | None:
        value, wanted, bound = by_row(value), by_row(expected.answers[name]), by_row(expected.bounds[name])
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.abs(value - wanted)
            error[~judged] = 0
            share = error / bound
        # argmax takes a NaN for the largest value.
        row, element = divmod(int(share.argmax()), share.shape[1])
        problem = f"is {value[row, element]:.7g}, and should be {wanted[row, element]:.7g}"
        if not np.isfinite(share[row, element]):
            return Mismatch(name, problem, row, element)
        self.errors[name] = max(self.errors.get(name, 0.0), float(error.max()))
        self.shares[name] = max(self.shares.get(name, 0.0), float(share[row, element]))
        if share[row, element] <= 1:
            return None
        return Mismatch(name, problem, row, element, float(error[row, element]), float(bound[row, element]))

    def _choices(self, action: Array, expected: Expected, judged: Array) -> Mismatch | None:
        action, wanted = by_row(action), by_row(expected.answers["action"])
        judged = np.broadcast_to(judged[:, None], action.shape)
        differs = judged & (action != wanted)
        self.choices += int(judged.sum())
        self.agreed += int(judged.sum() - differs.sum())
        if not differs.any():
            return None
        if not self.spec.choices:
            return _first_unequal("action", action, expected, judged)
        chosen, valid = self._score_columns(action)
        if "mask" in expected.inputs:
            valid &= np.take_along_axis(expected.inputs["mask"], chosen, 1)
        if (illegal := differs & ~valid).any():
            self.illegal += int(illegal.sum())
            row, element = np.argwhere(illegal)[0].tolist()
            return Mismatch("action", f"is {action[row, element]}, which the mask or the space forbids", row, element)
        if "scores" not in expected.answers:
            return _first_unequal("action", action, expected, judged)
        scores, best = expected.answers["scores"], self._score_columns(wanted)[0]
        gap = np.take_along_axis(scores, best, 1) - np.take_along_axis(scores, chosen, 1)
        allowed = 2 * np.take_along_axis(expected.bounds["scores"], best, 1)
        wrong = differs & (gap > allowed)
        self.near_ties += int((differs & ~wrong).sum())
        if not wrong.any():
            return None
        row, element = divmod(int(np.where(wrong, gap / allowed, 0).argmax()), gap.shape[1])
        problem = f"is {action[row, element]}, and should be {wanted[row, element]}, whose score is higher"
        return Mismatch("action", problem, row, element, float(gap[row, element]), float(allowed[row, element]))

    def _score_columns(self, action: Array) -> tuple[Array, Array]:
        """Where each choice lies in `scores` and `mask`, and whether the space has it at all."""
        sizes, index = np.array(self.spec.choices), action - first_choices(self.spec)
        return np.cumsum(sizes) - sizes + index.clip(0, sizes - 1), (index >= 0) & (index < sizes)


def first_choices(spec: StepSpec) -> Array:
    """The discrete action that the first score of each block stands for."""
    space = spec.action_space
    space = space.spaces[0] if isinstance(space, spaces.Tuple) else space
    return np.array(spaces.categories(space)[1] if isinstance(space, spaces.Countable) else 0)


def _first_unequal(name: str, value: Array, expected: Expected, judged: Array) -> Mismatch | None:
    value, wanted = by_row(value), by_row(expected.answers[name])
    for row, element in np.argwhere(judged & (value != wanted))[:1].tolist():
        return Mismatch(name, f"is {value[row, element]}, and should be {wanted[row, element]}", row, element)
    return None
