"""Checks of what a caller passes to the agent, on the way into the port buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import Array, Arrays, Port, StepSpec


def as_numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({error}). Pass a NumPy array.") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} is a {type(value).__name__} of {array.dtype}. Pass an array of real numbers.")
    # `asarray` gives the values behind the mask.
    if array is not value and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError(f"{name} is a masked array with missing values. Fill them in with its filled() method.")
    return array


def _require_whole(name: str, array: Array, low: Any, high: Any) -> None:
    """A cast would turn 0.5 into 0 and 256 into 0, and an unknown index would be a one-hot of zeros."""
    valid = (array >= low) & (array <= high)
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        raise InputError(
            f"{name} holds {array[~valid].flat[0]}, but takes whole numbers from {low} to {high}. "
            "Pass it as the environment emits it."
        )


def row_flags(name: str, value: Any, shapes: tuple[tuple[int, ...], ...]) -> Array:
    """A boolean array in one of these shapes, from booleans or from zeros and ones."""
    array = _shaped(name, value, shapes)
    if array.dtype != np.bool_:
        _require_whole(name, array, 0, 1)
    return array.astype(np.bool_, copy=False)


def _shaped(name: str, value: Any, shapes: tuple[tuple[int, ...], ...]) -> Array:
    array = as_numbers(name, value)
    if array.shape not in shapes:
        raise InputError(f"{name} has shape {array.shape}. For this batch, pass shape {shapes[0]}.")
    return array


def _in_port_layout(port: Port, array: Array) -> Array:
    """Stable-Baselines3 records images with their channels first, whichever way the environment emits them."""
    shape = port.shape
    channels_first = port.dtype == "uint8" and len(shape) == 3 and shape[0] < min(shape[1:])
    return np.moveaxis(array, -1, -3) if channels_first and array.shape[-3:] == (*shape[1:], shape[0]) else array


class Feeder:
    def __init__(self, spec: StepSpec) -> None:
        self._ports = [port for port, _ in spec.observations()]
        self._ranges = {port.name: _whole_range(port, space) for port, space in spec.observations()}
        space = spec.observation_space
        self._keys = sorted(space.spaces) if isinstance(space, spaces.Dict) else None
        self._mask = spec.input("mask")
        self._block_starts = np.cumsum((0, *spec.choices[:-1]))

    def observations(self, obs: Any) -> tuple[Arrays, tuple[int, ...]]:
        """Each port's array, and their shared leading shape: () for one observation, else (batch,)."""
        arrays: Arrays = {}
        leading: set[tuple[int, ...]] = set()
        for port, value in zip(self._ports, self._by_port(obs), strict=True):
            array = arrays[port.name] = _in_port_layout(port, as_numbers(port.name, value))
            if array.shape == port.shape:
                leading.add(())
            elif array.shape[1:] == port.shape and array.ndim and len(array):
                leading.add(array.shape[:1])
            else:
                raise InputError(
                    f"{port.name} has shape {array.shape}. Pass one observation of shape {port.shape}, "
                    "or a batch of them along a first axis."
                )
            whole = self._ranges[port.name]
            if whole is not None and not array.dtype == port.dtype == "uint8":
                _require_whole(port.name, array, *whole)
        if len(leading) > 1:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise InputError(f"The observation's parts have different batch sizes: {shapes}. Make them agree.")
        return arrays, leading.pop()

    def reward(self, reward: Any, batch: int) -> Array:
        return _shaped("reward", reward, ((batch,), ()) if batch == 1 else ((batch,),))

    def mask(self, mask: Any, batch: int) -> Array:
        if self._mask is None:
            raise InputError("This policy was exported without masks and would ignore one. Export it with --mask.")
        shape = self._mask.shape
        if mask is None:
            raise InputError(f"This policy takes an action mask. Pass mask=, true for each allowed of {shape[0]}.")
        flags = row_flags("mask", mask, ((batch, *shape), shape) if batch == 1 else ((batch, *shape),))
        if not np.logical_or.reduceat(flags, self._block_starts, axis=-1).all():
            raise InputError("The mask leaves a row with no allowed action. Allow at least one.")
        return flags

    def _by_port(self, obs: Any) -> list[Any]:
        if self._keys is None:
            return [obs]
        if not isinstance(obs, Mapping) or sorted(map(str, obs)) != self._keys:
            found = f"keys {list(obs)}" if isinstance(obs, Mapping) else f"a {type(obs).__name__}"
            raise InputError(f"This policy takes a dict with the keys {self._keys}, and got {found}.")
        by_key = {str(key): value for key, value in obs.items()}
        return [by_key[key] for key in self._keys]


def _whole_range(port: Port, space: spaces.Leaf) -> tuple[Any, Any] | None:
    if isinstance(space, spaces.Box):
        limits = np.iinfo(port.dtype) if port.dtype in ("uint8", "int64") else None
        return None if limits is None else (limits.min, limits.max)
    sizes, starts = (np.reshape(values, space.shape) for values in spaces.categories(space))
    return starts, starts + sizes - 1
