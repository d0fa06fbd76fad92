"""Steps that exports often lack or get wrong, as code to put around a file. If the file then agrees, that was it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Array, Arrays, Port, StepSpec

if TYPE_CHECKING:
    from policyport.models.network import Statistics

Change = Callable[[Arrays], Arrays]

_EPSILONS = (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
# An image axis this short holds channels or stacked frames.
_MOST_CHANNELS = 4


class Repair(NamedTuple):
    causes: tuple[str, ...] = ()
    before: tuple[Change, ...] = ()
    after: tuple[Change, ...] = ()

    def then(self, other: "Repair") -> "Repair":
        return Repair(self.causes + other.causes, self.before + other.before, self.after + other.after)


def input_repairs(spec: StepSpec, statistics: Mapping[str, "Statistics"]) -> Iterator[Repair]:
    """The simplest first, starting with none."""
    known = {
        port: statistics[port.name]
        for port, _ in spec.observations()
        if port.name in statistics and statistics[port.name].mean.size in (1, port.size)
    }
    scaling, layout = [*_normalizing(known), *_pixel_scale(spec)], [*_swapped_keys(spec), *_channels(spec)]
    yield from (Repair(), *scaling, *layout, *_swapped_cells(spec), *_epsilons(known))
    yield from (first.then(second) for first in scaling for second in layout)


def action_repairs(spec: StepSpec) -> list[Repair]:
    """The simplest first, starting with none."""
    if not isinstance(spec.action_space, spaces.Box):
        return [Repair()]
    low, high = spec.action_space.bounds()

    def repair(cause: str, change: Callable[[Array], Array]) -> Repair:
        return Repair((cause,), after=(_on("action", change),))

    clip = repair("the action clip is missing: actions leave the space's bounds", lambda x: x.clip(low, high))
    squash = repair("the tanh that squashes the action is missing", np.tanh)
    if not np.isfinite(high - low).all():
        return [Repair(), clip, squash]
    rescale = repair(
        "the action rescale is missing: actions are in [-1, 1], not in the space's bounds",
        lambda x: low + (x.clip(-1, 1) + 1) / 2 * (high - low),
    )
    return [Repair(), clip, rescale, squash, squash.then(rescale)]


def _on(name: str, change: Callable[[Array], Array]) -> Change:
    return lambda arrays: arrays | {name: change(arrays[name])}


def _through_statistics(
    known: Mapping[Port, "Statistics"], cause: str, change: Callable[[Array, "Statistics"], Array]
) -> Repair:
    """`change` takes an observation in standard deviations from its mean, and gives the file's input."""

    def apply(own: "Statistics", x: Array) -> Array:
        changed = change((x.reshape(len(x), -1) - own.mean) / own.std, own)
        return changed.reshape(x.shape).astype(x.dtype if x.dtype.kind == "f" else np.float32)

    return Repair((cause,), tuple(_on(port.name, partial(apply, own)) for port, own in known.items()))


def _clipped(z: Array, own: "Statistics") -> Array:
    return z if own.clip is None else z.clip(-own.clip, own.clip)


def _normalizing(known: Mapping[Port, "Statistics"]) -> Iterator[Repair]:
    if not known:
        return
    yield _through_statistics(
        known, "the observation normaliser is missing: the file expects normalised observations", _clipped
    )
    yield _through_statistics(
        known,
        "the observation clip is missing: normalised observations go past the normaliser's limit",
        lambda z, own: own.mean + own.std * _clipped(z, own),
    )
    yield _through_statistics(
        known,
        "observations are normalised twice",
        lambda z, own: own.mean + own.std * (own.mean + own.std * z),
    )


def _epsilons(known: Mapping[Port, "Statistics"]) -> Iterator[Repair]:
    def widened(power: int, epsilon: float, z: Array, own: "Statistics") -> Array:
        return own.mean + np.abs(own.std**power + epsilon) ** (1 / power) * z

    places = {2: "variance", 1: "standard deviation"} if known else {}
    for power, epsilon, sign in itertools.product(places, _EPSILONS, (1, -1)):
        cause = f"the normaliser's epsilon is wrong: the {places[power]} is off by about {sign * epsilon:+g}"
        yield _through_statistics(known, cause, partial(widened, power, sign * epsilon))


def _pixel_scale(spec: StepSpec) -> Iterator[Repair]:
    if names := [port.name for port in spec.inputs if port.dtype == "uint8"]:
        changes = tuple(_on(name, lambda x: x / np.float32(255)) for name in names)
        yield Repair(("pixels are not divided by 255: the file expects them from 0 to 1",), changes)


def _swapped_keys(spec: StepSpec) -> Iterator[Repair]:
    def swap(one: str, other: str, arrays: Arrays) -> Arrays:
        return arrays | {one: arrays[other], other: arrays[one]}

    for one, other in itertools.combinations([port for port, _ in spec.observations()], 2):
        if (one.shape, one.dtype) == (other.shape, other.dtype):
            yield Repair(
                (f"the inputs {one.name} and {other.name} are swapped",), (partial(swap, one.name, other.name),)
            )


def _channels(spec: StepSpec) -> Iterator[Repair]:
    def repair(port: Port, cause: str, change: Callable[..., Array], **options: Any) -> Repair:
        return Repair((cause,), (_on(port.name, lambda x: change(x, **options).reshape(x.shape)),))

    for port in (port for port, _ in spec.observations() if len(port.shape) == 3):
        for axis in (axis for axis in (1, 3) if port.shape[axis - 1] <= _MOST_CHANNELS):
            for order in list(itertools.permutations(range(port.shape[axis - 1])))[1:]:
                cause = f"the image channels of {port.name} are reordered: the file expects the order {list(order)}"
                yield repair(port, cause, np.take, indices=order, axis=axis)
            cause = f"the image channels of {port.name} are on the wrong axis: reshaped where a transpose was needed"
            yield repair(port, cause, np.moveaxis, source=axis, destination=4 - axis)
            rows = 2 if axis == 1 else 1
            yield repair(
                port, f"the height and width of {port.name} are swapped", np.swapaxes, axis1=rows, axis2=rows + 1
            )


def _swapped_cells(spec: StepSpec) -> Iterator[Repair]:
    """Each LSTM layer keeps [h, c]. The state does not say how many layers a slot has."""

    def swap(order: Array, state: Array) -> Array:
        return state[:, order]

    for layers in (1, 2, 3):
        slots = [slot for slot in spec.state if slot.name.startswith("state") and slot.size % (2 * layers) == 0]
        if not slots:
            continue
        order = np.arange(sum(slot.size for slot in spec.state))
        for slot in slots:
            columns = slice(slot.start, slot.start + slot.size)
            order[columns] = order[columns].reshape(layers, 2, -1)[:, ::-1].ravel()
        read, written = (_on("state", partial(swap, order)),), (_on("next_state", partial(swap, order)),)
        for before, after in ((read, ()), ((), written), (read, written)):
            yield Repair(("the LSTM's h and c are swapped",), before, after)
