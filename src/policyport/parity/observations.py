"""A user's own recorded observations, from an .npy or .npz file, as a case."""

import math
from pathlib import Path

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Array, Arrays, Port, StepSpec
from policyport.contract.vectors import MAX_ARRAY_BYTES, read_arrays
from policyport.parity.cases import Case, recorded_case
from policyport.parity.reference import Reference
from policyport.runtime.feeding import Feeder, as_numbers, row_flags

# The reference's answers and their bounds are held for every row, in float64.
_BYTES_PER_ANSWER = 16


def observed_case(path: Path, reference: Reference) -> Case:
    """Observations are [steps, ...] of one episode, or [steps, batch, ...]. `first`, `reward` and `mask` may join."""
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_ARRAY_BYTES >> 30} GiB. Save fewer steps.")
    loaded = read_arrays(path.read_bytes(), str(path))
    try:
        inputs, first = _steps(loaded if isinstance(loaded, dict) else {"obs": loaded}, reference.spec)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return recorded_case(path.name, reference, inputs, first)


def _steps(arrays: Arrays, spec: StepSpec) -> tuple[Arrays, Array]:
    ports = [port for port, _ in spec.observations()]
    found = {port.name: as_numbers(port.name, _find(arrays, port, len(ports))) for port in ports}
    leading = _leading_shape(found, ports)
    rows = math.prod(leading)
    _require_room(rows, spec)

    feeder, flat = Feeder(spec), {port.name: found[port.name].reshape(rows, *port.shape) for port in ports}
    feeder.observations(flat["obs"] if "obs" in flat else {name.removeprefix("obs."): x for name, x in flat.items()})
    with np.errstate(over="ignore"):
        inputs = {port.name: flat[port.name].astype(port.dtype) for port in ports}
        if spec.input("reward") and "reward" in arrays:
            inputs["reward"] = feeder.reward(arrays["reward"].ravel(), rows).astype(np.float32)
    if (port := spec.input("mask")) and "mask" in arrays:
        inputs["mask"] = feeder.mask(
            row_flags("mask", arrays["mask"], ((*leading, *port.shape),)).reshape(rows, -1), rows
        )
    for name, value in inputs.items():
        if not np.isfinite(value).all():
            row = int(np.argwhere(~np.isfinite(value))[0, 0])
            raise InputError(f"{name} holds NaN or infinity in row {row}, which an agent would refuse. Remove it.")

    first = row_flags("first", arrays["first"], (leading,)) if "first" in arrays else np.zeros(leading, np.bool_)
    first = first.reshape(leading[0] if leading else 1, -1).copy()
    first[0] = True
    return inputs, first


def _find(arrays: Arrays, port: Port, port_count: int) -> Array:
    """By the port's name or its Dict key, in any letter case. A lone array needs no name."""
    key = port.name.removeprefix("obs.")
    names = [port.name, key, *(["observation", "observations"] if port.name == "obs" else [])]
    for matches in ([x for x in names if x in arrays], [x for x in arrays if x.lower() in map(str.lower, names)]):
        if matches:
            return arrays[matches[0]]
    if len(arrays) == port_count == 1:
        return next(iter(arrays.values()))
    raise InputError(
        f"no array is named {port.name!r}; it holds {', '.join(list(arrays)[:8]) or 'nothing'}. "
        "Save one array for each observation port, under the port's name, with numpy.savez."
    )


def _leading_shape(found: Arrays, ports: list[Port]) -> tuple[int, ...]:
    shapes = set()
    for port in ports:
        shape = found[port.name].shape
        axes = len(shape) - len(port.shape)
        if not 0 <= axes <= 2 or shape[axes:] != port.shape or 0 in shape:
            raise InputError(
                f"{port.name} has shape {shape}, and the policy takes observations of shape {port.shape}. "
                "Save them as [steps, ...] or [steps, batch, ...], with at least one step."
            )
        shapes.add(shape[:axes])
    if len(shapes) > 1:
        raise InputError("its observation arrays have different numbers of steps or rows. Make them agree.")
    return shapes.pop()


def _require_room(rows: int, spec: StepSpec) -> None:
    row_bytes = sum(port.zeros(1).nbytes for port in spec.inputs)
    row_bytes += _BYTES_PER_ANSWER * sum(port.size for port in (*spec.outputs, spec.scores) if port)
    if rows * row_bytes > MAX_ARRAY_BYTES:
        raise InputError(
            f"it has {rows} observations, and this policy's check holds up to {MAX_ARRAY_BYTES // row_bytes}. "
            "Save fewer steps."
        )
