"""Opens a model file as a `Program`. Each format's libraries load on use."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from policyport.importers.foreign.program import Program, Shape
from policyport.importers.foreign.shapes import ShapeHints
from policyport.importers.readers.archive import ZIP_MAGIC
from policyport.importers.readers.limits import reading


def open_program(
    path: Path,
    shapes: Sequence[Shape] = (),
    input_shapes: Mapping[str, Shape] | None = None,
    keys: Sequence[str] = (),
    dtypes: Mapping[str, str] | None = None,
) -> Program:
    """For inputs whose shape the file leaves open, `shapes` are observations to try first, without a batch axis.

    `keys` are their names in a Dict space.
    `input_shapes` settles inputs by name, exactly as the file takes them for one observation,
    and `dtypes` settles their types.
    """
    hints = ShapeHints(tuple(shapes), dict(input_shapes or {}), tuple(keys), dict(dtypes or {}))
    with reading(str(path), "a file"), path.open("rb") as file:
        is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    if is_archive:
        from policyport.importers.foreign.script_program import ScriptProgram

        return ScriptProgram(path, hints)
    from policyport.importers.foreign.onnx_program import OnnxProgram

    return OnnxProgram(path, hints)
