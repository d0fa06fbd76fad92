"""What the PATH and the SOURCE of a check mean."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from policyport.contract.actions import StepOptions
from policyport.contract.bundle import Artifact, Bundle, ModelFile
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES, MANIFEST, Format
from policyport.contract.ports import Arrays, StepSpec, example_inputs
from policyport.parity.cases import Case
from policyport.parity.check import OwnFiles, Subject, has_torch, own_reference
from policyport.parity.reference import Reference
from policyport.runtime.backends import backends_for, load_runner
from policyport.runtime.runner import Placement, Runner

if TYPE_CHECKING:
    from policyport.models.step.policy import Policy
    from policyport.parity.audit.header import Header

_AUDITED_FORMATS: tuple[Format, ...] = ("onnx", "torchscript")


class Source(NamedTuple):
    spec: StepSpec
    # None where there are only recorded steps.
    reference: Reference | None
    # The bundle whose recorded steps join the check.
    bundle: Bundle | None

    @classmethod
    def read(cls, against: Any, options: Mapping[str, Any] | None, env: Any, target: "Target") -> "Source":
        bundle = target.bundle
        if isinstance(against, str | os.PathLike) and (Path(against) / MANIFEST).is_file():
            bundle = Bundle(against)
            if "eager" not in bundle.formats or not has_torch():
                return cls(bundle.spec, None, bundle)
        if not has_torch():
            raise InputError(f"Reading {against} needs torch, which is not installed. Install it, or name a bundle.")
        from policyport.api.sources import resolve_policy
        from policyport.importers.foreign import ForeignPolicy

        policy = None
        if isinstance(env, str):
            with suppress(InputError):  # A source that records its spaces refuses the environment's.
                policy = resolve_policy(against, **(options or {}), env=env)
        policy = policy or resolve_policy(against, **(options or {}))
        if isinstance(policy, ForeignPolicy):
            reference = Reference.of_runner(policy.reference_runner())
        else:
            reference = Reference.of_policy(_with_ports(policy, *target.port_names()))
        return cls(reference.spec, reference, bundle)


class Target:
    """A bundle, one of its files, or a model file from anywhere."""

    def __init__(self, path: Path, backends: Sequence[str] | None, placement: Placement, is_audit: bool) -> None:
        self.path, self._backends, self._placement, self._is_audit = path, backends, placement, is_audit
        self.bundle: Bundle | None = None
        self._header: Header | None = None
        # Loaded only to read the ports that a lone file of ours declares.
        self._runner: Runner | None = None
        if not path.is_file() or path.name == MANIFEST:
            self.bundle = Bundle(path.parent if path.is_file() else path)
            return
        if not is_audit and path.name in FORMAT_FILES.values() and (path.parent / MANIFEST).is_file():
            self.bundle = Bundle(path.parent)
        elif is_audit and path.suffix.lower() != ".pt2":
            from policyport.parity.audit.header import read_header

            self._header = read_header(path)
            with suppress(InputError):
                self._runner = self._load() if self._header.is_ours else None
        elif is_audit:
            self._runner = self._load()

    def port_names(self) -> tuple[Sequence[str], Sequence[str]]:
        """The inputs and outputs that the files declare."""
        if declared := self.bundle or self._runner:
            return declared.spec.input_names, declared.spec.output_names
        return self._header.input_names if self._header else (), ()

    def own_source(self, replays: bool) -> Source:
        if self.bundle is not None:
            if replays:
                return Source(self.bundle.spec, None, None)
            reference = own_reference(self.bundle)
            return Source((reference or self.bundle).spec, reference, self.bundle)
        if not replays:
            raise InputError(
                f"{self.path} is a single file, with nothing to compare it with. Name a bundle, or add "
                "--against SOURCE with the checkpoint or bundle that the file was made from."
            )
        return Source(self._load().spec, None, None)

    def subject(self, spec: StepSpec, cases: Sequence[Case], ports: Mapping[str, str], fixed_batch: bool) -> Subject:
        """Files with exactly the source's ports run on every backend. Any others are matched to it first."""
        if not self._is_audit or (self._has_ports(spec) and not ports and not fixed_batch):
            return OwnFiles(self._artifact(), self._backends, self._placement)
        from policyport.parity.audit.files import ForeignFiles
        from policyport.parity.audit.header import read_header

        if self.bundle is not None:
            formats = [x for x in _AUDITED_FORMATS if x in self.bundle.formats and x in (self._backends or [x])]
            headers = [read_header(self.bundle.path / FORMAT_FILES[format]) for format in formats]
        else:
            headers = [self._header] if self._header else []
        if not headers or self._placement.on_gpu or set(self._backends or ()) - {x.format for x in headers}:
            raise InputError(
                f"{self.path} does not declare the source's ports, so it runs only as ONNX or TorchScript, on the CPU. "
                "Drop --backend and --device, or make a bundle of it with `policyport export`."
            )
        files = ForeignFiles(headers, spec, cases[0].vectors, ports, fixed_batch)
        if self.bundle is not None:
            files.notes.append("The bundle's ports differ from the source's, so eager, pt2 and native were not run.")
        return files

    def _artifact(self) -> Artifact:
        is_whole = self.path.is_dir() or self.path.name == MANIFEST
        return self.bundle if self.bundle and is_whole else ModelFile(self.path)

    def _load(self) -> Runner:
        file = ModelFile(self.path)
        if file.formats == ("pt2",) and "pt2" not in (self._backends or ()):
            raise InputError(f"Loading a PT2 archive can run code. If you trust {self.path}, pass --backend pt2.")
        return load_runner(file, backends_for(file, "cpu")[0], Placement())

    def _has_ports(self, spec: StepSpec) -> bool:
        declared = self.bundle or self._runner
        return declared is not None and declared.spec == spec and not (self._runner and _lost_scores(self._runner))


def _lost_scores(runner: Runner) -> bool:
    """An optimiser may fuse away the inner value and leave a correct file."""

    def works(call: Callable[[Arrays], object]) -> bool:
        try:
            call(example_inputs(runner.spec.inputs, 1))
        except Exception:  # A faulty file raises whatever its runtime does.
            return False
        return True

    return runner.spec.scores is not None and works(runner.run) and not works(runner.scores)


def _with_ports(policy: "Policy", inputs: Sequence[str], outputs: Sequence[str]) -> "Policy":
    """A checkpoint does not say whether it was exported to sample, to mask or to return more. The file does."""
    own, spec = policy.options, policy.spec()
    has_others = len(inputs) > len(list(spec.observations()))
    others = [name for name in inputs if has_others and not name.startswith("obs")]
    extras = [name for name in outputs if name in policy.network.extra_outputs()]
    return policy.with_options(
        StepOptions(
            sample=own.sample or ("noise" in others and policy.network.action_rule().sampling != "none"),
            mask=own.mask or (bool(spec.choices) and any("mask" in name.lower() for name in others)),
            outputs=tuple(extras) if outputs else own.outputs,
        )
    )
