"""The cases of a check: drawn inputs, run through the reference as episodes or as single steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Arrays
from policyport.contract.tolerance import Expected, by_row, concatenate
from policyport.contract.vectors import Vectors
from policyport.parity.inputs import InputSource, Kind
from policyport.parity.reference import Reference

_HARSH_KINDS: dict[Kind, str] = {
    "wide": "widely spread inputs",
    "bounds": "inputs at the bounds",
    "far": "inputs past the clip",
    "extreme": "extreme inputs",
}
# Close calls lie this many halvings from a change of choice: the last is some thousand roundings away.
_HALVINGS = (5, 10)
# Recorded steps are answered this many rows at a time.
_RUN_ROWS, _IMAGE_RUN_ROWS = 512, 16


class Case(NamedTuple):
    name: str
    vectors: Vectors


def drawn_cases(reference: Reference, seed: int = 0) -> list[Case]:
    """Episodes of typical inputs first, then one step of each harsher kind, from states that those reached."""
    source = InputSource(reference.spec, reference.statistics, seed + 1)  # Seed 0 records vectors.npz.
    steps, batch, harsh_rows = (6, 3, 3) if reference.takes_images else (96 if reference.spec.state else 64, 4, 32)
    episodes = drawn_episodes(reference, source, [("typical", steps)], batch)
    cases = [Case("typical inputs", episodes)]
    for kind, name in _HARSH_KINDS.items():
        inputs = source.draw(kind, harsh_rows)
        if "state" in episodes.expected.inputs:
            inputs["state"] = source.random.choice(episodes.expected.inputs["state"], harsh_rows)
        cases.append(Case(name, single_step(reference.expect(inputs))))
    if reference.spec.choices and reference.spec.scores:
        start = episodes.expected.rows(source.random.permutation(len(episodes.expected))[:harsh_rows]).inputs
        if inputs := _close_calls(reference, start, source.draw("wide", harsh_rows)):
            cases.append(Case("close calls", single_step(reference.expect(inputs))))
    return cases


def recorded_case(name: str, reference: Reference, inputs: Arrays, first: Array) -> Case:
    """Steps that were met, not drawn. A reward, mask or noise that they lack is drawn."""
    (steps, batch), source = first.shape, InputSource(reference.spec, reference.statistics, seed=0)
    run = max(1, (_IMAGE_RUN_ROWS if reference.takes_images else _RUN_ROWS) // batch)
    runs = [min(run, steps - start) for start in range(0, steps, run)]
    return Case(name, follow(reference, source.side_inputs(first.size) | inputs, first, runs))


def _close_calls(reference: Reference, start: Arrays, end: Arrays) -> Arrays:
    """Inputs on both sides of a change of choice, found by halving the way from `start` to the observations `end`.

    A small fault seldom changes the choice on a drawn input, and not every file shows its scores.
    """
    ports = [port for port, space in reference.spec.observations() if isinstance(space, spaces.Box)]

    def between(shares: Array) -> Arrays:
        moved = dict(start)
        for port in ports:
            share = shares.reshape(-1, *[1] * len(port.shape))
            value = (1 - share) * start[port.name] + share * end[port.name]
            moved[port.name] = (np.rint(value) if port.dtype == "uint8" else value).astype(port.dtype)
        return moved

    def choice(shares: Array) -> Array:
        return by_row(reference.runner.run(between(shares))["action"])

    low = np.zeros(len(next(iter(start.values()))))
    high, chosen, kept = low + 1, choice(low), []
    changes: Array = (choice(high) != chosen).any(1)
    if not changes.any():
        return {}
    for halving in range(1, max(_HALVINGS) + 1):
        middle = (low + high) / 2
        same = (choice(middle) == chosen).all(1)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
        if halving in _HALVINGS:
            kept += [{name: value[changes] for name, value in between(side).items()} for side in (low, high)]
    return concatenate(kept)


def single_step(expected: Expected) -> Vectors:
    state = expected.inputs.get("state")
    first = np.ones(len(expected), np.bool_) if state is None else ~state.any(1)
    return Vectors(expected, first.reshape(1, -1))


def drawn_episodes(reference: Reference, source: InputSource, plan: Sequence[tuple[Kind, int]], batch: int) -> Vectors:
    """`plan` gives the kinds of input in turn, each with its number of steps."""
    steps = [count for _, count in plan]
    inputs = concatenate([source.draw(kind, count * batch) for kind, count in plan])
    return follow(reference, inputs, source.episode_starts(sum(steps), batch), steps)


def follow(reference: Reference, inputs: Arrays, first: Array, runs: Sequence[int]) -> Vectors:
    """Answer steps in order, with the reference's own memory. Each of the `runs` of steps has its own bounds."""
    batch = first.shape[1]
    if reference.spec.input("state"):
        inputs = inputs | {"state": _states(reference, inputs, first)}
    ends = np.cumsum(runs) * batch
    parts = [reference.expect(_rows(inputs, end - count * batch, end)) for count, end in zip(runs, ends, strict=True)]
    return Vectors(Expected.joined(parts), first)


def _states(reference: Reference, inputs: Arrays, first: Array) -> Array:
    port, (steps, batch) = reference.spec.input("state"), first.shape
    assert port is not None
    states = port.zeros(steps * batch).reshape(steps, batch, -1)
    for step in range(1, steps):
        before = _rows(inputs, (step - 1) * batch, step * batch) | {"state": states[step - 1]}
        state = reference.runner.run(before)["next_state"]
        goes_on = ~first[step] & np.isfinite(state).all(1)
        states[step, goes_on] = state[goes_on]
    return states.reshape(steps * batch, -1)


def _rows(inputs: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[start:stop] for name, array in inputs.items()}
