"""The reference: what a step should answer, and how far rounding may move a correct file from that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from policyport.contract.ports import Array, Arrays
from policyport.contract.tolerance import (
    EPS32,
    FLOAT32_ANCHORED_ROUNDINGS,
    FLOAT64_ANCHORED_ROUNDINGS,
    Expected,
    by_row,
    concatenate,
    rounding_bound,
)
from policyport.runtime.runner import Placement, Runner

if TYPE_CHECKING:
    from policyport.models.network import Statistics
    from policyport.models.step.policy import Policy

# On a few rows the reference can be nearly exact by luck, so its error is also measured on close neighbours.
_NOISE_SAMPLE_ROWS, _MOST_COPIES, _NEIGHBOUR_DISTANCE = 256, 8, 64 * EPS32
# Observations with more elements are images: each costs milliseconds, so the check draws fewer.
_IMAGE_ELEMENTS = 2048


class Reference(ABC):
    """`runner` is the source in float32, on the CPU."""

    roundings: int
    description: str

    def __init__(self, runner: Runner, statistics: Mapping[str, "Statistics"]) -> None:
        self.runner, self.spec, self.statistics = runner, runner.spec, statistics
        self.takes_images = sum(port.size for port, _ in self.spec.observations()) > _IMAGE_ELEMENTS

    @staticmethod
    def of_policy(policy: "Policy") -> "Reference":
        """Eager mode in float64, on a copy of the policy."""
        return _EagerReference(policy)

    @staticmethod
    def of_runner(runner: Runner) -> "Reference":
        """A model file made elsewhere, which has no float64 answer. It must take batches of any size."""
        return _FileReference(runner, {})

    @abstractmethod
    def _answer_twice(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The best answers, and ones that differ from them by float32 rounding."""

    def variants(self) -> Iterator[tuple[str, "Reference"]]:
        """What someone might have built instead of this source, each with that mistake in words."""
        return iter(())

    def expect(self, inputs: Arrays) -> Expected:
        """The rows share their bounds, so they should be of one kind: a huge answer widens the bound for all."""
        rows = len(next(iter(inputs.values())))
        copies = 1 if self.takes_images else min(_MOST_COPIES, math.ceil(_NOISE_SAMPLE_ROWS / rows))
        neighbours = [_nudged(inputs, _NEIGHBOUR_DISTANCE, seed) for seed in range(1, copies)]
        exact, rounded = self._answer_twice(concatenate([inputs, *neighbours]))
        sure = self._sure_rows(exact, rounded)
        answers = {name: value[:rows] for name, value in exact.items() if name in (*self.spec.output_names, "scores")}
        bounds = self._bounds(exact, rounded, sure)
        shaped = {name: np.broadcast_to(bounds[name], answers[name].shape) for name in answers if name in bounds}
        return Expected(inputs, answers, shaped, ~sure[:rows])

    def _sure_rows(self, exact: Arrays, rounded: Arrays) -> Array:
        sure = np.ones(len(next(iter(exact.values()))), np.bool_)
        for name, value in exact.items():
            if value.dtype.kind == "f" and name != "margin":
                sure &= by_row(np.isfinite(value) & np.isfinite(rounded[name])).all(1)
            elif value.dtype.kind != "f" and "scores" not in exact:
                sure &= by_row(value == rounded[name]).all(1)  # The only sign of a near-tie that there is.
        if "margin" in exact:
            usable = sure & np.isfinite(exact["margin"]) & np.isfinite(rounded["margin"])
            sure &= np.abs(exact["margin"]) > 2 * rounding_bound(exact["margin"][usable], rounded["margin"][usable])
        return sure

    def _bounds(self, exact: Arrays, rounded: Arrays, sure: Array) -> dict[str, Array | float]:
        def own(name: str, rows: Array = sure, columns: slice = slice(None)) -> float:
            return rounding_bound(
                by_row(exact[name])[rows, columns], by_row(rounded[name])[rows, columns], self.roundings
            )

        floats = {name: own(name) for name, value in exact.items() if value.dtype.kind == "f" and name != "margin"}
        # A clipped or squashed value inherits the rounding of the much larger one that it was made from.
        scores, gain = floats.get("scores", 0.0), self.spec.action_gain
        inherited = {"scores": 0.0, "action": gain * scores, "action_params": gain * floats.get("params", scores)}
        bounds: dict[str, Array | float] = {name: floats[name] + inherited.get(name, scores) for name in floats}
        if "next_state" in exact:
            if "action" in exact and "action" not in floats:
                sure = sure & by_row(exact["action"] == rounded["action"]).all(1)
            # Each slot has its own bound, or a remembered frame of pixels would hide a fault in a cell beside it.
            state = bounds["next_state"] = np.full(exact["next_state"].shape[1], own("next_state", sure))
            for slot in self.spec.state:
                columns = slice(slot.start, slot.start + slot.size)
                remembers_floats = slot.name == "actions" and "action" in floats
                state[columns] = own("next_state", sure, columns) + remembers_floats * max(gain, 1) * scores
        return bounds


class _EagerReference(Reference):
    roundings = FLOAT64_ANCHORED_ROUNDINGS
    description = "eager mode in float64"

    def __init__(self, policy: "Policy") -> None:
        from policyport.runtime.eager import EagerRunner  # Imports torch.

        self._single, self._double = (EagerRunner(policy, Placement(), float64) for float64 in (False, True))
        super().__init__(self._single, policy.statistics())

    def _answer_twice(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        return self._double.explain(inputs), self._single.explain(inputs)

    def variants(self) -> Iterator[tuple[str, Reference]]:
        from policyport.parity.variants import variants_of  # Imports torch.

        return ((cause, _EagerReference(policy)) for cause, policy in variants_of(self._single.policy))


class _FileReference(Reference):
    roundings = FLOAT32_ANCHORED_ROUNDINGS
    description = "the source file in float32"

    def _answer_twice(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """Rounding the inputs otherwise shows how much this network magnifies rounding."""
        return answers_of(self.runner, inputs), answers_of(self.runner, _nudged(inputs, 2 * EPS32, seed=0))


def answers_of(runner: Runner, inputs: Arrays) -> Arrays:
    """Every output port, and `scores` if the runner has them."""
    return runner.run(inputs) | ({} if runner.spec.scores is None else {"scores": runner.scores(inputs)})


def last_line(error: Exception) -> str:
    """TorchScript puts its own traceback before the message."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _nudged(inputs: Arrays, distance: float, seed: int) -> Arrays:
    """Observations and rewards moved by up to this share of themselves. The state holds flags, and stays."""
    random = np.random.default_rng(seed)
    return inputs | {
        name: (value * random.uniform(1 - distance, 1 + distance, value.shape)).astype(value.dtype)
        for name, value in inputs.items()
        if value.dtype.kind == "f" and name not in ("state", "noise")
    }
