"""Which of a file's inputs and outputs is which of the source's ports: as told, by name, or by shape and order."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Port, StepSpec
from policyport.importers.foreign.program import Memory, Program, Value
from policyport.importers.foreign.roles import find_memory
from policyport.importers.readers.limits import listing

_OTHER_NAMES = {
    "obs": r"obs|observations?",
    "reward": r".*rewards?",
    "mask": r".*masks?|(legal|valid|avail|available)(_actions|_moves)?",
    "action": r"(.*_)?actions?(_.*)?",
    "action_params": r".*param(eter)?s",
}
# A recurrent file may take a flag that is true where an episode starts, or one that is false there.
START_FLAG = re.compile("start|first|done|reset", re.IGNORECASE)
_NEGATION = re.compile("not|non", re.IGNORECASE)
# What files return beside their action, often in its size.
_BYPRODUCT = re.compile("value|^vf?$|critic|prob|logp|std|sigma|entropy", re.IGNORECASE)


class NoMatch(Exception):
    """The file cannot be given the source's inputs, so nothing can be said of it."""


@dataclass(frozen=True)
class Matching:
    # By the name of the source's port. The file may lack any input but the observations.
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    memory: tuple[Memory, ...]
    flags: tuple[Value, ...]
    spare_outputs: tuple[Value, ...]

    @property
    def flags_name_a_start(self) -> bool:
        return any(START_FLAG.search(flag.name) and not _NEGATION.match(flag.name) for flag in self.flags)

    def rival_actions(self) -> list[Value]:
        """Outputs that only their order tells from the action."""
        action = self.outputs.get("action")
        if action is None or is_named(action.name, "action"):
            return []
        alike = [x for x in self.spare_outputs if (x.size, x.dtype) == (action.size, action.dtype)]
        return [value for value in alike if not _BYPRODUCT.search(value.name)]

    def __str__(self) -> str:
        pairs = [(port, value.name) for port, value in (self.inputs | self.outputs).items()]
        if self.memory:
            pairs += [("state", ",".join(memory.input.name for memory in self.memory))]
            pairs += [("next_state", ",".join(memory.output for memory in self.memory))]
        flags = "".join(f", with {flag.name} as the episode flag" for flag in self.flags)
        return " ".join(f"{ours}={theirs}" for ours, theirs in pairs) + flags


def is_named(theirs: str, port: str) -> bool:
    """`obs.goal` is also `goal`, `obs_goal` and `Observation/goal:0`."""

    def plain(name: str) -> str:
        return re.sub(r"\W+", "_", name.partition(":")[0].lower())

    if port.startswith("obs."):
        pattern = r"((obs|observations?|inputs?)_)?" + re.escape(plain(port.removeprefix("obs.")))
    else:
        pattern = _OTHER_NAMES.get(port, re.escape(port))
    return theirs == port or re.fullmatch(pattern, plain(theirs)) is not None


def match_ports(program: Program, spec: StepSpec, given: Mapping[str, str]) -> Matching:
    """`given` has the file's names by port. `state` and `next_state` take several, joined by commas."""
    known = [*spec.input_names, *spec.output_names]
    if unknown := [port for port in given if port not in known]:
        raise InputError(f"The source has no port {unknown[0]!r}. Use --port with one of: {', '.join(known)}.")
    hidden = {name for memory in program.hidden for name in (memory.input.name, memory.output)}
    inputs = _Pool(program, "input", [value for value in program.inputs if value.name not in hidden])
    outputs = _Pool(program, "output", [value for value in program.outputs if value.name not in hidden])

    told_inputs, told_outputs = (
        [pool.named(name) for name in given[port].split(",")] if port in given else []
        for pool, port in ((inputs, "state"), (outputs, "next_state"))
    )
    returned = {port: outputs.named(given[port]) for port in spec.output_names if port in given.keys() - {"next_state"}}
    fed = _match_inputs(inputs, spec, given)
    flags = _match_flags(inputs, spec, told_inputs)
    memory = _match_memory(program, [*told_inputs, *inputs.values], told_outputs, outputs)
    for port in spec.outputs:
        if port.name not in (*returned, "next_state") and (value := _find_output(outputs, port, spec)):
            returned[port.name] = value
    return Matching(fed, returned, (*memory, *program.hidden), flags, tuple(outputs.values))


class _Pool:
    """The file's inputs, or its outputs, that have no port yet."""

    def __init__(self, program: Program, side: str, values: list[Value]) -> None:
        self.values, self.side = values, side
        self.label, self.offered = program.name, listing(values)

    def take(self, value: Value) -> Value:
        self.values.remove(value)
        return value

    def named(self, name: str) -> Value:
        for value in self.values:
            if value.name == name:
                return self.take(value)
        raise InputError(f"{self.label} has no free {self.side} {name!r}. Use --port with one of: {self.offered}.")

    def lacks(self, port: Port) -> NoMatch:
        return NoMatch(
            f"no {self.side} fits the source's {port}; the file has {self.offered}. Check that it was made from "
            f"this source, with the same frame stack, or name the {self.side} with --port {port.name}=NAME."
        )


def _match_inputs(pool: _Pool, spec: StepSpec, given: Mapping[str, str]) -> dict[str, Value]:
    ports = [port for port in spec.inputs if port.name != "state"]
    fed = {port.name: pool.named(given[port.name]) for port in ports if port.name in given}
    for by_name in (True, False):
        for port in (port for port in ports if port.name not in fed):
            fitting = [x for x in pool.values if x.size == port.size and (is_named(x.name, port.name) or not by_name)]
            if not by_name and not port.name.startswith("obs"):
                # A size alone is weak evidence for these: memory or a flag may have it too.
                fitting = [x for x in fitting if x.dtype == port.dtype or not spec.state]
                fitting = [x for x in reversed(fitting) if not START_FLAG.search(x.name)]
                fitting = fitting if len(pool.values) > bool(spec.state) or port.name == "mask" else []
            if fitting:
                fed[port.name] = pool.take(min(fitting, key=partial(_unlikeness, port)))
    for port in ports:
        if fed[port.name].size != port.size if port.name in fed else port.name.startswith("obs"):
            raise pool.lacks(port)
    return fed


def _unlikeness(port: Port, value: Value) -> tuple[bool, bool]:
    """A mask or a layer's memory may have the observation's size, but seldom its type and shape."""
    return (value.dtype == "bool") != (port.dtype == "bool"), value.shape != (1, *port.shape)


def _match_flags(pool: _Pool, spec: StepSpec, told_memory: Sequence[Value]) -> tuple[Value, ...]:
    """A single number is a flag by its name, or because the other inputs hold all of the source's memory."""
    state = spec.input("state")
    held = sum(value.size for value in (*told_memory, *pool.values) if value.size > 1)
    is_spare = state is not None and held >= state.size
    return tuple(pool.take(x) for x in list(pool.values) if x.size == 1 and (is_spare or START_FLAG.search(x.name)))


def _match_memory(program: Program, inputs: Sequence[Value], told: Sequence[Value], pool: _Pool) -> list[Memory]:
    """Every input that is left must take an output of the step before."""
    by_name: dict[str, str] = {}
    with suppress(InputError):  # It refuses to guess. Here a wrong guess fails the check, and shows in the report.
        by_name = {memory.input.name: memory.output for memory in find_memory(program, None)[0]}
    paired = dict(zip(inputs, told, strict=False))
    for value in inputs:
        if value not in paired and by_name.get(value.name) in [x.name for x in pool.values]:
            paired[value] = pool.named(by_name[value.name])
    for value in reversed(inputs):  # The action comes first, if it has the same size.
        if value not in paired and (fitting := [x for x in pool.values if x.size == value.size and x.is_float]):
            paired[value] = pool.take(fitting[-1])
        if value not in paired or paired[value].size != value.size:
            raise NoMatch(
                f"the source has nothing for the input {value}, and no output feeds it. "
                "Name its port with --port OURS=THEIRS, or export the file without it."
            )
    return [Memory(value, paired[value].name, np.zeros(value.shape, value.dtype)) for value in inputs]


def _find_output(pool: _Pool, port: Port, spec: StepSpec) -> Value | None:
    """A discrete action may come as scores. An output besides the action counts only under its own name."""
    is_choice = port.name == "action" and port.dtype == "int64"

    def fit(value: Value) -> int:
        if is_choice and value.is_float:
            return 2 if value.size == sum(spec.choices) else int(value.size == port.size)
        return 3 * (value.size == port.size and value.is_float == port.dtype.startswith("float"))

    def rank(value: Value) -> tuple[int, ...]:
        """What a deployment would read comes first: a ready choice before the scores that it was made from."""
        name = value.name.partition(":")[0].lower()
        is_exact, is_byproduct = name in (port.name, f"{port.name}s"), bool(_BYPRODUCT.search(name))
        return (
            is_exact,
            "deterministic" in name,
            not is_byproduct,
            fit(value) == 3,
            is_named(name, port.name),
            fit(value),
        )

    best = max(filter(fit, pool.values), key=rank, default=None)
    if port not in (spec.outputs[0], *(x for x in spec.outputs if x.name == "action_params")):
        return pool.take(best) if best and best.name == port.name else None
    if best is None:
        raise pool.lacks(port)
    return pool.take(best)
