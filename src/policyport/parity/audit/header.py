"""What a model file declares, read before it is run, and opening it with what the source knows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.contract.manifest import Format
from policyport.contract.ports import SPEC_KEY, Port, StepSpec
from policyport.importers.foreign.opening import open_program
from policyport.importers.foreign.program import Program, Shape
from policyport.importers.readers.archive import ZIP_MAGIC
from policyport.parity.audit.matching import is_named


@dataclass(frozen=True)
class Header:
    path: Path
    format: Format
    input_names: tuple[str, ...]
    # Written by us, and so promised to take any batch size.
    is_ours: bool
    # The shape of each input, if an ONNX file leaves no size free.
    fixed_shapes: tuple[Shape, ...] = ()
    # A TorchScript argument that is a dict of tensors.
    dict_argument: str | None = None

    def fixed_rows(self, spec: StepSpec) -> int | None:
        """The one batch size that the file declares for the source's first observation."""
        size = spec.inputs[0].size
        if any(math.prod(shape) == size for shape in self.fixed_shapes):
            return 1
        return next((shape[0] for shape in self.fixed_shapes if shape and math.prod(shape[1:]) == size), None)

    def ways_to_open(self, spec: StepSpec) -> list[Callable[[], Program]]:
        """TorchScript declares no shapes or types, so it is first tried with those of the source's ports."""
        plain = partial(open_program, self.path, [port.shape for port, _ in spec.observations()])
        ports = dict(self._ports(spec)) if self.format == "torchscript" else {}
        if not ports:
            return [lambda: _for_one_row(plain())] if (self.fixed_rows(spec) or 1) > 1 else [plain]
        shapes = {name: (1, *port.shape) for name, port in ports.items()}
        dtypes = {name: port.dtype for name, port in ports.items()}
        masks = {name: dtype for name, dtype in dtypes.items() if dtype == "bool"}
        return [
            partial(plain, shapes, dtypes=dtypes),
            partial(plain, shapes, dtypes=masks),
            partial(plain, dtypes=masks),
        ]

    def _ports(self, spec: StepSpec) -> Iterator[tuple[str, Port]]:
        """By name, and then by order if as many are left on both sides."""
        names, ports = [name for name in self.input_names if name != self.dict_argument], list(spec.inputs)
        for port in spec.inputs:
            if self.dict_argument and port.name.startswith("obs."):
                name = self.dict_argument + port.name.removeprefix("obs")
            elif name := next((name for name in names if is_named(name, port.name)), ""):
                names.remove(name)
            else:
                continue
            ports.remove(port)
            yield name, port
        if len(names) == len(ports):
            yield from zip(names, ports, strict=True)


def _for_one_row(program: Program) -> Program:
    from policyport.importers.foreign.onnx_program import OnnxProgram

    assert isinstance(program, OnnxProgram)  # Only ONNX declares a batch size.
    program.reduce_to_one_row()
    return program


def read_header(path: Path) -> Header:
    """Raises InputError for anything but a readable ONNX or TorchScript file."""
    with path.open("rb") as file:
        is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    return _script_header(path) if is_archive else _onnx_header(path)


def _onnx_header(path: Path) -> Header:
    from policyport.importers.foreign.onnx_file import read_onnx

    model = read_onnx(path)[0]
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    shapes = tuple(tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in inputs)
    is_fixed = any(shapes) and all(size > 0 for shape in shapes for size in shape)
    return Header(
        path,
        "onnx",
        tuple(value.name for value in inputs),
        is_ours=any(entry.key == SPEC_KEY for entry in model.metadata_props),
        fixed_shapes=shapes if is_fixed else (),
    )


def _script_header(path: Path) -> Header:
    try:
        from policyport.importers.foreign.script_file import load_script
        from policyport.runtime.torchscript import without_deprecation_notices
    except ImportError as error:
        raise InputError(f"{path} is a torch archive, and torch is not installed. Install it.") from error

    with without_deprecation_notices():
        module, extra_files = load_script(path)
    arguments = [x for x in module.forward.schema.arguments[1:] if "Tensor" in str(x.type)]
    return Header(
        path,
        "torchscript",
        tuple(argument.name for argument in arguments),
        is_ours=SPEC_KEY in extra_files,
        dict_argument=next((x.name for x in arguments if x.type.kind() == "DictType"), None),
    )
