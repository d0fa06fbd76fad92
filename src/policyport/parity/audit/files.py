"""Model files made elsewhere, as the subject of a check."""

from collections.abc import Mapping, Sequence

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import StepSpec
from policyport.contract.progress import Progress
from policyport.contract.vectors import Vectors
from policyport.importers.foreign.program import Program
from policyport.parity.audit.adapter import AdaptedRunner
from policyport.parity.audit.calling import Caller
from policyport.parity.audit.header import Header
from policyport.parity.audit.matching import Matching, NoMatch, match_ports
from policyport.parity.cases import Case
from policyport.parity.check import Subject
from policyport.parity.trial import Trial
from policyport.parity.verdict import Verdict
from policyport.runtime.runner import Runner

_BAKED = "the batch size is baked in"


class ForeignFiles(Subject):
    def __init__(
        self, headers: Sequence[Header], spec: StepSpec, probe: Vectors, ports: Mapping[str, str], fixed_batch: bool
    ) -> None:
        """`probe` holds episodes with the source's answers. `fixed_batch` accepts a file with one batch size."""
        self.name, self.notes = headers[0].path.stem, []
        self._spec, self._probe, self._ports, self._fixed_batch = spec, probe, ports, fixed_batch
        self._narrowed: set[str] = set()
        self._opened = [self._open(header) for header in headers]

    def actor(self) -> Runner | None:
        return next((opened for opened in self._opened if isinstance(opened, Runner)), None)

    def verdicts(self, trial: Trial, progress: Progress) -> list[Verdict]:
        progress(f"Checking {self.name}")
        trial = self._as_received(trial)
        return [trial.judge(x, self.name) if isinstance(x, Runner) else x for x in self._opened]

    def _open(self, header: Header) -> Runner | Verdict:
        def failed(reason: str, cause: str) -> Verdict:
            return Verdict(backend=header.format, status="failed", reason=reason, likely_causes=(cause,))

        rows = header.fixed_rows(self._spec)
        # One row is how most robots call a file, and how most tools export it.
        if rows is not None and (rows > 1 or header.is_ours) and not self._fixed_batch:
            return failed(f"it takes only a batch of {rows}. If it is deployed so, pass --fixed-batch.", _BAKED)
        problems = []
        for open_program in header.ways_to_open(self._spec):
            try:
                program = open_program()
            except InputError as error:
                cause = f"{_BAKED}, or the file takes other inputs than the source does"
                problems.append(failed(f"it cannot be run on one observation: {error}", cause))
                continue
            try:
                return self._adapt(header, program, match_ports(program, self._spec, self._ports))
            except NoMatch as error:
                reason = f"nothing was compared: {error}"
                problems.append(Verdict(backend=header.format, status="inconclusive", reason=reason))
        return problems[0]

    def _adapt(self, header: Header, program: Program, matching: Matching) -> Runner:
        unbatched = any(value.shape[:1] != (1,) for value in matching.inputs.values())
        one_row = self._fixed_batch or bool(header.fixed_shapes or program.hidden) or unbatched
        caller = Caller(program, [memory.input.name for memory in matching.memory], one_row)
        try:
            runner = AdaptedRunner(caller, matching, self._spec, self._probe)
        except InputError as error:
            raise NoMatch(str(error)) from error
        wide = {port.name for port in self._spec.inputs if port.dtype == "float64"}
        self._narrowed |= {name for name in wide if matching.inputs[name].dtype != "float64"}
        notes = [f"ports matched as {matching}"]
        notes += ["checked one row at a time, so batches are unproven"] * one_row
        notes += [f"its caller must do {step}" for step in runner.leaves_to_caller()]
        notes += [f"if the action is {x.name}, pass --port action={x.name}" for x in matching.rival_actions()]
        self.notes.append(f"{program.name}: {'; '.join(notes)}.")
        return runner

    def _as_received(self, trial: Trial) -> Trial:
        """The source gets exactly the values that the file does, also where the file's input is narrower."""
        reference = trial.reference
        if not self._narrowed or reference is None:
            return trial

        def rounded(case: Case) -> Case:
            inputs = case.vectors.expected.inputs
            inputs = inputs | {name: inputs[name].astype(np.float32).astype(np.float64) for name in self._narrowed}
            return Case(case.name, Vectors(reference.expect(inputs), case.vectors.first))

        self.notes.append(
            f"The source takes {', '.join(sorted(self._narrowed))} as float64, and the file does not. Both got rounded "
            "values here, but in use that rounding moves this policy's action."
        )
        return Trial(trial.spec, [rounded(case) for case in trial.cases], reference, trial.save_to)
