"""Why a file failed: its symptoms first, then the repairs and variants under which it would have passed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.contract.tolerance import Expected, Judgement, by_row
from policyport.parity.reference import Reference, answers_of
from policyport.parity.repairs import Change, Repair, action_repairs, input_repairs
from policyport.runtime.runner import Runner

_SAMPLE_ROWS, _SAMPLE_BYTES = 64, 200_000
# A repair adds rounding of its own. It explains a failure if it leaves at most this many bounds,
# and at most one part in this many of the error. No verdict depends on this.
_SLACK = 100
# Answers that err by less than this share of their spread come from nearly the same network.
_SLIGHT = 0.2


def likely_causes(
    runner: Runner, spec: StepSpec, expected: Expected, failing: Array, reference: Reference | None
) -> tuple[str, ...]:
    """`failing` are the rows of `expected` in the call that failed: more than one only if they pass alone."""
    row_bytes = sum(port.zeros(1).nbytes for port, _ in spec.observations())
    count = min(len(expected), _SAMPLE_ROWS, max(4, _SAMPLE_BYTES // row_bytes))
    sample = expected.rows(np.r_[failing[0], np.linspace(0, len(expected) - 1, count, dtype=int)])
    with np.errstate(all="ignore"):
        return _Diagnosis(runner, spec, sample, reference).causes(expected.rows(failing))


class _Diagnosis:
    def __init__(self, runner: Runner, spec: StepSpec, sample: Expected, reference: Reference | None) -> None:
        self.runner, self.spec, self.sample, self.reference = runner, spec, sample, reference
        self.outputs = self._call(sample.inputs)

    def causes(self, failing: Expected) -> tuple[str, ...]:
        if not self._well_formed(self.sample, self.outputs):
            return self._malformed()
        if symptom := self._randomness() or self._mixing(failing) or self._ignored_mask() or self._frozen_memory():
            return (symptom,)
        return self._explanation() or (self._last_resort(),)

    def _call(self, inputs: Arrays) -> Arrays:
        """No outputs if the call fails."""
        try:
            return answers_of(self.runner, inputs)
        except Exception:  # A faulty file raises whatever its runtime does.
            return {}

    def _well_formed(self, expected: Expected, outputs: Arrays) -> bool:
        return bool(outputs) and all(value.shape == expected.answers[name].shape for name, value in outputs.items())

    def _agrees(self, expected: Expected, outputs: Arrays) -> bool:
        return bool(outputs) and Judgement(self.spec).add(expected, outputs) is None

    def _malformed(self) -> tuple[str, ...]:
        others = {name: value for name, value in self.outputs.items() if name != "action"}
        if self.spec.choices and self.outputs and (not others or self._well_formed(self.sample, others)):
            return ("the argmax is taken over the whole batch or the wrong axis, and not within each row",)
        for size in range(1, 5):
            rows = self.sample.rows(slice(size))
            if self._well_formed(rows, self._call(rows.inputs)):
                return (f"the batch size is baked in: the file works for a batch of {size}, and not for others",)
        return ()

    def _randomness(self) -> str | None:
        if _same(self.outputs, self._call(self.sample.inputs)):
            return None
        return "sampling is left on, or dropout, or the file keeps its own memory: the same input gives other answers"

    def _mixing(self, failing: Expected) -> str | None:
        if len(failing) == 1 or self._agrees(failing, outputs := self._call(failing.inputs)):
            return None
        if "state" in failing.inputs:
            ongoing = self.sample.rows(np.flatnonzero(self.sample.inputs["state"].any(1)))
            if len(ongoing) > 1 and self._agrees(ongoing, self._call(ongoing.inputs)):
                return "a reset leaks between rows: a row that starts an episode changes the other rows' answers"
        scores_agree, action_agrees = (self._agrees(failing, _only(name, outputs)) for name in ("scores", "action"))
        if self.spec.choices and scores_agree and not action_agrees:
            return "the argmax is taken over the whole batch, and not within each row"
        return "the rows of a batch are mixed, as by an argmax, a mean or a batch norm over the whole batch"

    def _ignored_mask(self) -> str | None:
        mask = self.sample.inputs.get("mask")
        if mask is None or not _same(self.outputs, self._call(self.sample.inputs | {"mask": np.ones_like(mask)})):
            return None
        judgement = Judgement(self.spec)
        judgement.add(self.sample, self.outputs)
        return "the mask is ignored: the file chooses forbidden actions" if judgement.illegal else None

    def _frozen_memory(self) -> str | None:
        state = self.sample.inputs.get("state")
        if state is None or not state.any():
            return None
        if _same(self.outputs, self._call(self.sample.inputs | {"state": np.zeros_like(state)})):
            return "the memory is frozen: the file answers as if every step started an episode"
        kept = self.outputs["next_state"]
        if np.array_equal(kept, state) or (kept == kept[:1]).all():
            return "the memory is frozen: the state that comes out takes no account of the step"
        return None

    def _explanation(self) -> tuple[str, ...]:
        judgement = Judgement(self.spec)
        judgement.add(self.sample, self.outputs)
        slack = float(np.clip(max(judgement.shares.values(), default=0) / _SLACK, 1, _SLACK))
        endings = action_repairs(self.spec)
        for start, expected, outputs in self._attempts():
            expected = replace(expected, bounds={name: slack * bound for name, bound in expected.bounds.items()})
            for repair in (start.then(ending) for ending in endings if outputs):
                if repair.causes and self._agrees(expected, _changed(outputs, repair.after)):
                    return repair.causes
        return ()

    def _attempts(self) -> Iterator[tuple[Repair, Expected, Arrays]]:
        for repair in input_repairs(self.spec, self.reference.statistics if self.reference else {}):
            yield repair, self.sample, self._call(_changed(self.sample.inputs, repair.before))
        for cause, variant in self.reference.variants() if self.reference else ():
            yield Repair((cause,)), variant.expect(self.sample.inputs), self.outputs

    def _last_resort(self) -> str:
        if "scores" in self.outputs and self._agrees(self.sample, _only("scores", self.outputs)):
            if self._agrees(self.sample, _only("action", self.outputs)):
                return "the scores and the action agree, so the fault is in the memory or another output"
            return "the scores agree, so the fault is in the squash, rescale, clip or argmax that follows them"
        name = "scores" if "scores" in self.outputs else next(iter(self.outputs))
        got, wanted = by_row(self.outputs[name]), by_row(self.sample.answers[name])
        if not np.isfinite(got[~self.sample.excused]).all():
            return "the file computes NaN or infinity: a weight is damaged, or an epsilon or clip is missing"
        if name in self.sample.bounds:
            slight = np.median(np.abs(got - wanted)) < _SLIGHT * np.median(np.abs(wanted - np.median(wanted, 0)))
        else:
            slight = (got != wanted).mean() < _SLIGHT
        if slight:
            return "the weights differ slightly: changed, rounded to a lower precision, or from a nearby checkpoint"
        return "the weights are another checkpoint's, or the network or its preprocessing is a different one"


def _changed(arrays: Arrays, changes: Sequence[Change]) -> Arrays:
    return reduce(lambda changed, change: change(changed), changes, arrays)


def _only(name: str, outputs: Arrays) -> Arrays:
    return {name: outputs[name]} if name in outputs else {}


def _same(one: Arrays, other: Arrays) -> bool:
    """Up to rounding: TorchScript optimises a graph after its first calls."""
    return one.keys() == other.keys() and all(np.allclose(one[k], other[k], 1e-4, 1e-5, equal_nan=True) for k in one)
