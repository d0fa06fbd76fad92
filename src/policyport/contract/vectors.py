"""vectors.npz: recorded steps with the reference's answers, which need no torch to replay."""

import io
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import VECTORS
from policyport.contract.ports import Array, Arrays, Port, StepSpec
from policyport.contract.tolerance import Expected, Judgement, Mismatch

MAX_ARRAY_BYTES = 1 << 30


@dataclass(frozen=True)
class Vectors:
    """`expected` has the steps one after another: its row `step * batch + row`."""

    expected: Expected
    # [steps, batch], true where a row starts an episode.
    first: Array

    @property
    def batch(self) -> int:
        return self.first.shape[1]


def dump_vectors(vectors: Vectors, spec: StepSpec) -> bytes:
    """The same vectors give the same bytes. Members are not compressed, so a few lines of C can read them."""
    expected = vectors.expected
    answers = {p.name: expected.answers[p.name].astype(p.dtype) for p in _answer_ports(spec)}
    rows = {**expected.inputs, **answers, "excused": expected.excused}
    arrays = {name: array.reshape(*vectors.first.shape, *array.shape[1:]) for name, array in rows.items()}
    arrays["first"] = vectors.first
    for name, bound in expected.bounds.items():
        arrays[f"bound.{name}"] = bound.reshape(arrays[name].shape).max(1).astype(np.float32)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, np.ascontiguousarray(array), allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue())
    return file.getvalue()


def read_arrays(data: bytes, name: str) -> Arrays | Array:
    """The arrays of an .npz file, or the one of an .npy file. Pickles are refused."""
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        if sum(member.file_size for member in loaded.zip.infolist()) <= MAX_ARRAY_BYTES:
            return {key: np.asarray(loaded[key]) for key in loaded.files}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{name} is damaged, or is not an .npy or .npz file of plain arrays. "
            "Save arrays of numbers, without pickled objects, with numpy.save or numpy.savez."
        ) from error
    raise InputError(f"{name} unpacks to more than the limit of {MAX_ARRAY_BYTES >> 30} GiB. Save fewer steps.")


def load_vectors(data: bytes, spec: StepSpec, name: str = VECTORS) -> Vectors:
    loaded = read_arrays(data, name)
    arrays = loaded if isinstance(loaded, dict) else {}
    leading = arrays["first"].shape if "first" in arrays else ()

    def take(key: str, dtype: str, shape: tuple[int, ...]) -> Array:
        array = arrays.get(key)
        if array is None or array.dtype != dtype or array.shape != shape or len(leading) != 2 or 0 in leading:
            raise InputError(
                f"{name} has no array {key!r} that fits this policy's ports. "
                "Use vectors recorded from this policy, or export it again."
            )
        return array

    def rows(port: Port) -> Array:
        return take(port.name, port.dtype, (*leading, *port.shape)).reshape(-1, *port.shape)

    def bound(port: Port) -> Array:
        per_step = take(f"bound.{port.name}", "float32", (leading[0], *port.shape))
        if not (np.isfinite(per_step) & (per_step > 0)).all():
            raise InputError(f"{name} has a bound on {port.name} that is not a positive number. Export it again.")
        return per_step.repeat(leading[1], 0)

    first, answers = take("first", "bool", leading), _answer_ports(spec)
    expected = Expected(
        {port.name: rows(port) for port in spec.inputs},
        {port.name: rows(port) for port in answers},
        {port.name: bound(port) for port in answers if port.dtype.startswith("float")},
        take("excused", "bool", leading).ravel(),
    )
    return Vectors(expected, first)


def replay(vectors: Vectors, spec: StepSpec, run: Callable[[Arrays], Arrays]) -> Mismatch | None:
    """The quick check: all steps as one batch, then a few alone. `run` returns outputs, and `scores` if it can."""
    judgement, rows = Judgement(spec), len(vectors.expected)
    for index in (slice(None), *(slice(row, row + 1) for row in {0, rows // 3, rows // 2, rows - 1})):
        expected = vectors.expected.rows(index)
        if mismatch := judgement.add(expected, run(expected.inputs)):
            return mismatch
    return None


def _answer_ports(spec: StepSpec) -> tuple[Port, ...]:
    return spec.outputs if spec.scores is None else (*spec.outputs, spec.scores)
