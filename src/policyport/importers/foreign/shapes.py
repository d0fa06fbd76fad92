"""Finds the input shapes that a file does not declare, by running it until it accepts some."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Arrays
from policyport.importers.foreign.program import Shape, Value
from policyport.importers.readers.limits import listing

MAX_SEARCHED_WIDTH = 4096
MAX_INPUT_ELEMENTS = 1 << 24
_MAX_ATTEMPTS = 12_000
_MAX_FRAMES = 64

# One call of the file, from the start of an episode. It raises InputError if the file refuses the inputs.
Attempt = Callable[[Arrays], Arrays]
Inputs = tuple[Value, ...]

_ADVICE = (
    "Give observation_space, or the shape of each input for one observation, as in "
    "--input-shapes '{obs: [1, 48], h: [1, 1, 64]}'."
)


class ShapeHints(NamedTuple):
    observations: tuple[Shape, ...]
    by_name: dict[str, Shape]
    # For a Dict space, the key of each observation.
    keys: tuple[str, ...]
    # The types of inputs by name, for TorchScript, which does not declare them.
    dtypes: dict[str, str]

    def likely(self, name: str) -> list[Shape]:
        """Each observation that the input may be: with a batch axis, bare, with a time axis too, and flat."""
        own = [shape for key, shape in zip(self.keys, self.observations, strict=False) if key == name]
        forms = (((1, *shape), shape, (1, 1, *shape), (1, math.prod(shape))) for shape in own or self.observations)
        return [form for group in forms for form in group]

    def check_names(self, label: str, names: Collection[str]) -> None:
        for name in self.by_name.keys() - set(names):
            raise InputError(f"{label} has no input {name!r} to give a shape. Its inputs are: {listing(names)}.")


def shapes_of_one_input(widths: Sequence[int]) -> Iterator[Shape]:
    """Likeliest first. `widths` are sizes that the file mentions. A width of one broadcasts, so it comes late."""
    for lead in ((1,), (), (1, 1)):
        yield from ((*lead, width) for width in widths)
    yield from ((1, width) for width in range(2, MAX_SEARCHED_WIDTH + 1))
    for frames, width in itertools.product(range(2, _MAX_FRAMES + 1), widths):
        yield from ((1, frames, width), (1, width, frames))
    yield (1, 1)


def first_accepted(label: str, choices: Sequence[Sequence[Value]], attempt: Attempt) -> Inputs:
    """`choices` lists what each input may be, likeliest first."""
    problem = None
    for inputs in itertools.islice(_likeliest_first(choices), _MAX_ATTEMPTS):
        try:
            attempt(_examples(label, inputs))
        except InputError as error:
            problem = problem or error
        else:
            return inputs
    if all(len(options) == 1 for options in choices):
        raise InputError(f"{problem} Its inputs were {listing(options[0] for options in choices)}. {_ADVICE}")
    raise InputError(f"{label} does not declare its input shapes, and accepts none that was tried. {_ADVICE} {problem}")


def narrowest(inputs: Inputs, searched: Collection[str], attempt: Attempt) -> Inputs:
    """A file that slices its input accepts any row that is wide enough. The columns that it reads count."""
    for index, value in enumerate(inputs):
        while value.name in searched and value.shape and value.shape[-1] > 2:
            value = _resized(value, -1, value.shape[-1] - 1)
            narrower = (*inputs[:index], value, *inputs[index + 1 :])
            if not _acts_the_same(narrower, inputs, attempt):
                break
            inputs = narrower
    return inputs


def require_unambiguous(
    label: str, inputs: Inputs, searched: Collection[str], attempt: Attempt, has_memory: bool
) -> None:
    """Refuse shapes that were only the first to run. With memory, an axis of one is a single time step."""
    for other in _neighbours(inputs, searched, has_memory):
        if _acts_the_same(inputs, other, attempt) is False:
            raise InputError(
                f"{label} does not declare its input shapes, and acts differently on {listing(inputs)} "
                f"and on {listing(other)}. {_ADVICE}"
            )


def _likeliest_first(choices: Sequence[Sequence[Value]]) -> Iterator[Inputs]:
    """Every combination, ordered by its least likely member."""
    for rank in range(max(map(len, choices))):
        for position, options in enumerate(choices):
            before = (earlier[:rank] for earlier in choices[:position])
            after = (later[: rank + 1] for later in choices[position + 1 :])
            yield from itertools.product(*before, options[rank : rank + 1], *after)


def _neighbours(inputs: Inputs, searched: Collection[str], has_memory: bool) -> Iterator[Inputs]:
    """One axis made longer, and one column moved between inputs, which a file may only join."""
    free = [(index, value) for index, value in enumerate(inputs) if value.name in searched and value.shape]
    for index, value in free:
        for axis in range(min(1, len(value.shape) - 1), len(value.shape)):
            size = value.shape[axis]
            for longer in () if size == 1 and has_memory else (size + 1, 2 * size):
                yield _with(inputs, {index: _resized(value, axis, longer)})
    for (first, gains), (second, loses) in itertools.combinations(free, 2):
        if loses.shape[-1] > 1:
            wider, narrower = _resized(gains, -1, gains.shape[-1] + 1), _resized(loses, -1, loses.shape[-1] - 1)
            yield _with(inputs, {first: wider, second: narrower})


def _acts_the_same(first: Inputs, second: Inputs, attempt: Attempt) -> bool | None:
    """On the same leading elements. None if the file refuses one of them, or answers in another shape."""
    random = np.random.default_rng(0)
    whole = {
        a.name: replace(a, shape=tuple(map(max, a.shape, b.shape))).example(random)
        for a, b in zip(first, second, strict=True)
    }
    try:
        one, other, again = (
            attempt({x.name: np.array(whole[x.name][tuple(map(slice, x.shape))]) for x in inputs})
            for inputs in (first, second, first)
        )
    except InputError:
        return None
    if any(one[name].shape != other[name].shape for name in one):
        return None
    steady = [name for name in one if np.array_equal(one[name], again[name], equal_nan=True)]
    return all(np.array_equal(one[name], other[name], equal_nan=True) for name in steady)


def _examples(label: str, inputs: Iterable[Value]) -> Arrays:
    random, examples = np.random.default_rng(0), {}
    for value in inputs:
        if not 0 < value.size <= MAX_INPUT_ELEMENTS:
            raise InputError(f"{label} takes {value}, and an input may have 1 to {MAX_INPUT_ELEMENTS:,} elements.")
        examples[value.name] = value.example(random)
    return examples


def _resized(value: Value, axis: int, size: int) -> Value:
    shape = list(value.shape)
    shape[axis] = size
    return replace(value, shape=tuple(shape))


def _with(inputs: Inputs, changed: dict[int, Value]) -> Inputs:
    return tuple(changed.get(index, value) for index, value in enumerate(inputs))
