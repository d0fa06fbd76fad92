"""Putting one runner through the cases: in several batch sizes, by plain calls and through bound buffers."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from policyport.contract.ports import Array, Arrays, StepSpec
from policyport.contract.tolerance import Expected, Judgement, Mismatch
from policyport.contract.vectors import Vectors, dump_vectors
from policyport.parity.cases import Case, single_step
from policyport.parity.causes import likely_causes
from policyport.parity.reference import Reference, answers_of, last_line
from policyport.parity.verdict import Choices, Drift, Failure, OutputError, Verdict
from policyport.runtime.binding import Binding
from policyport.runtime.runner import Runner

# A prime, so that a kernel which works in tiles also runs its remainder.
_LARGE_BATCH = 127
# One call in this many rows of a case is repeated in each small batch size, within these limits.
_ROWS_PER_SMALL_CALL, _MOST_SMALL_CALLS = 12, 8

Call = Callable[[Arrays], Arrays]


class Trial:
    """The cases side by side, so that rows of all kinds, fresh and mid-episode, share each large batch.

    Every step gets the reference's state: memory that runs freely drifts in a correct file too.
    """

    def __init__(
        self, spec: StepSpec, cases: Sequence[Case], reference: Reference | None = None, save_to: Path | None = None
    ) -> None:
        """`reference` helps to explain a failure. Failing inputs go in the folder `save_to`, or a temporary one."""
        self.spec, self.cases, self.reference, self.save_to = spec, cases, reference, save_to
        self.expected = Expected.joined([case.vectors.expected for case in cases])
        self._starts = np.cumsum([0, *(len(case.vectors.expected) for case in cases)])

    def judge(self, runner: Runner, name: str = "policy") -> Verdict:
        judgement, sizes, failure, causes = Judgement(self.spec), set(), None, tuple[str, ...]()
        bindings: dict[int, Binding] = {}
        for call, index in self._calls(runner, bindings):
            sizes.add(len(index))
            mismatch = self._compare(call, index, judgement)
            if mismatch and failure is None:
                index, mismatch = self._smallest(runner, index, mismatch)
                failure = self._failure(mismatch, index, f"{name}-{runner.backend}")
                causes = likely_causes(runner, self.spec, self.expected, index, self.reference)
        doubt = None if failure else self._doubt(judgement)
        episodes = self.cases[0].vectors
        runs_freely = not failure and runner.spec.input("state") and len(episodes.first) > 1
        return Verdict(
            backend=runner.backend,
            status="failed" if failure else "inconclusive" if doubt else "passed",
            reason=str(failure) if failure else doubt,
            provider=runner.provider,
            rows=judgement.rows,
            excused_rows=judgement.excused,
            batch_sizes=tuple(sorted(sizes)),
            outputs={
                output: OutputError(largest_error=error, share_of_bound=judgement.shares[output])
                for output, error in judgement.errors.items()
            },
            choices=_choices(judgement),
            drift=_drift(bindings[episodes.batch], episodes) if runs_freely else None,
            failure=failure,
            likely_causes=causes,
        )

    def _compare(self, call: Call, index: Array, judgement: Judgement) -> Mismatch | None:
        expected = self.expected.rows(index)
        try:
            outputs = call(expected.inputs)
        except Exception as error:  # A faulty file raises whatever its runtime does.
            return Mismatch("", f"the call fails ({last_line(error)})")
        return judgement.add(expected, outputs)

    def _smallest(self, runner: Runner, index: Array, mismatch: Mismatch) -> tuple[Array, Mismatch]:
        """The wrong row alone, if it is wrong without its batch too."""
        row = index[mismatch.row : mismatch.row + 1]
        alone = self._compare(partial(answers_of, runner), row, Judgement(self.spec))
        return (row, alone) if alone else (index, mismatch)

    def _calls(self, runner: Runner, bindings: dict[int, Binding]) -> Iterator[tuple[Call, Array]]:
        """Single rows come first: their failures are the easiest to study. GPUs are slow to take up a new size."""
        bound, plain = partial(_bound_step, runner, bindings), partial(answers_of, runner)
        for call, batch in ((bound, 1), (plain, 1), (bound, self.cases[0].vectors.batch), (plain, 2)):
            for start, stop in zip(self._starts, self._starts[1:], strict=False):
                calls = min(math.ceil((stop - start) / _ROWS_PER_SMALL_CALL), _MOST_SMALL_CALLS)
                for offset in np.linspace(0, stop - start, calls if call is bound else 1, endpoint=False, dtype=int):
                    yield call, start + (offset + np.arange(batch)) % (stop - start)
        rows = len(self.expected)
        batch = min(_LARGE_BATCH, rows)
        for start in range(0, rows, batch):
            yield plain, min(start, rows - batch) + np.arange(batch)

    def _doubt(self, judgement: Judgement) -> str | None:
        """Why agreement on these cases proves nothing, if so."""
        if judgement.rows <= judgement.excused:
            return "the reference is not finite, or is at a tie, on most inputs. Check its weights."
        action = self.expected.answers.get("action")
        if action is None or set(judgement.errors) - {"action"}:
            return None
        action = action[~self.expected.excused]
        if len(action) > 1 and (action == action[:1]).all():
            return (
                "the action is the same on every input, and the file shows nothing else to compare. "
                "Pass observations that move it with --obs, or export the scores as an output too."
            )
        return None

    def _failure(self, mismatch: Mismatch, index: Array, label: str) -> Failure:
        number = int(np.searchsorted(self._starts, index[mismatch.row], "right")) - 1
        case = self.cases[number]
        step, row = divmod(int(index[mismatch.row] - self._starts[number]), case.vectors.batch)
        return Failure(
            problem=mismatch.problem,
            output=mismatch.output or None,
            case=case.name,
            step=step,
            row=row,
            element=mismatch.element,
            batch=len(index),
            error=mismatch.error,
            bound=mismatch.bound,
            reproducer=self._save(index, label),
        )

    def _save(self, index: Array, label: str) -> str:
        if self.save_to is None:
            self.save_to = Path(tempfile.mkdtemp(prefix="policyport-failures-"))
        self.save_to.mkdir(parents=True, exist_ok=True)
        prefix = "".join(c if c.isalnum() or c in "-_" else "_" for c in label)[-100:]
        with tempfile.NamedTemporaryFile(dir=self.save_to, prefix=f"{prefix}-", suffix=".npz", delete=False) as file:
            file.write(dump_vectors(single_step(self.expected.rows(index)), self.spec))
        return file.name


def _bound_step(runner: Runner, bindings: dict[int, Binding], inputs: Arrays) -> Arrays:
    """One step as the agent takes it."""
    batch = len(next(iter(inputs.values())))
    if batch not in bindings:
        bindings[batch] = runner.bind(batch)
    if runner.spec.input("state"):
        bindings[batch].write_state(inputs["state"])
    return _advance(bindings[batch], inputs)


def _advance(binding: Binding, inputs: Arrays) -> Arrays:
    for name, buffer in binding.inputs.items():
        if name != "state":
            buffer[...] = inputs[name]
    binding.run()
    outputs = {name: value.copy() for name, value in binding.outputs.items()}
    if "state" in binding.inputs:
        binding.keep_state()
        outputs["next_state"] = binding.read_state()
    return outputs


def _drift(binding: Binding, episodes: Vectors) -> Drift:
    expected, batch = episodes.expected, episodes.batch
    binding.write_state(expected.inputs["state"][:batch])
    steps = []
    for step, first in enumerate(episodes.first):
        binding.clear_state(first)
        steps.append(_advance(binding, expected.rows(slice(step * batch, (step + 1) * batch)).inputs))

    def gap(name: str) -> float | None:
        if name not in steps[0]:
            return None
        got, wanted = np.concatenate([step[name] for step in steps]), expected.answers[name]
        with np.errstate(invalid="ignore"):
            size = float(np.abs(got - wanted).max() if name in expected.bounds else (got != wanted).mean())
        return size if math.isfinite(size) else None

    return Drift(steps=len(steps), state=gap("next_state"), action=gap("action"))


def _choices(judgement: Judgement) -> Choices | None:
    if not judgement.choices:
        return None
    return Choices(
        compared=judgement.choices,
        agreement=judgement.agreed / judgement.choices,
        near_ties=judgement.near_ties,
        illegal=judgement.illegal,
        masked=judgement.spec.input("mask") is not None,
    )
