"""What a model file declares, read before it is run, and opening it with what the source knows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.contract.manifest import Format
from policyport.contract.ports import SPEC_KEY, Port, StepSpec
from policyport.importers.foreign.opening import open_program
from policyport.importers.foreign.program import Program, Shape, Value
from policyport.importers.readers.archive import ZIP_MAGIC
from policyport.importers.readers.limits import reading
from policyport.parity.audit.matching import START_FLAG, is_named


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
    # Inputs that hold one number for each row, such as an episode flag.
    columns: tuple[str, ...] = ()
    # The example that a TorchScript file was traced with, by argument.
    traced: dict[str, Value] = field(default_factory=dict)
    # The paths of the `training` attributes that a TorchScript file saved as true.
    training: tuple[str, ...] = ()

    def fixed_rows(self, spec: StepSpec) -> int | None:
        """The one batch size that the file declares for the source's first observation."""
        size = spec.inputs[0].size
        if any(math.prod(shape) == size for shape in self.fixed_shapes):
            return 1
        return next((shape[0] for shape in self.fixed_shapes if shape and math.prod(shape[1:]) == size), None)

    def ways_to_open(self, spec: StepSpec) -> list[Callable[[], Program]]:
        """TorchScript declares no shapes or types, so it is tried with its traced ones, then with the source's."""
        opened = partial(self._open, spec)
        if self.format == "onnx":
            return [partial(opened, dict.fromkeys(self.columns, (1,)), {})]
        ports, example = dict(self._ports(spec)), self._traced_row(spec)
        shapes = {name: (1, *port.shape) for name, port in ports.items()}
        dtypes = {name: port.dtype for name, port in ports.items()}
        masks = {name: dtype for name, dtype in dtypes.items() if dtype == "bool"}
        flags = [name for name in self.columns if name not in ports]
        ways = [(example, {name: value.dtype for name, value in self.traced.items()})] if example else []
        ways += [
            (dict.fromkeys(flags, (1,)) | known, dict.fromkeys(flags, flag_type) | types)
            for known, types in ((shapes, dtypes), (shapes, masks), (shapes, {}), ({}, masks))
            for flag_type in ("float32", "bool")
        ]
        return [partial(opened, *way) for number, way in enumerate(ways) if way not in ways[:number]]

    def _open(self, spec: StepSpec, shapes: dict[str, Shape], dtypes: dict[str, str]) -> Program:
        observations = [port.shape for port, _ in spec.observations()]
        program = open_program(self.path, observations, shapes, dtypes=dtypes)
        if (self.fixed_rows(spec) or 1) > 1:
            program.reduce_to_one_row()
        if self.training:
            _resume_training(program, self.training)
        return program

    def _traced_row(self, spec: StepSpec) -> dict[str, Shape]:
        """The traced shapes for one observation, if the example covers every argument and shows its batch size."""
        port, shapes = spec.inputs[0], {name: value.shape for name, value in self.traced.items()}
        batches = [x.size // port.size for x in self.traced.values() if port.size in (x.size, math.prod(x.shape[1:]))]
        if not batches or {name.partition(".")[0] for name in shapes} != set(self.input_names):
            return {}

        def one_row(shape: Shape) -> Shape:
            axes = (1, 0) if len(shape) == 3 and shape[1:] != port.shape else (0,)  # Memory has its batch second.
            axis = next((axis for axis in axes if shape[axis : axis + 1] == (batches[0],)), None)
            return shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])

        return {name: one_row(shape) for name, shape in shapes.items()}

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


def _resume_training(program: Program, paths: tuple[str, ...]) -> None:
    """Importing switches a file to eval mode. A deployment that only loads it gets its dropout too."""
    from policyport.importers.foreign.script_file import owner_of
    from policyport.importers.foreign.script_program import ScriptProgram

    assert isinstance(program, ScriptProgram)
    for path in paths:
        owner, name = owner_of(program.module, path)
        owner.setattr(name, True)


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
        columns=tuple(value.name for value, shape in zip(inputs, shapes, strict=True) if shape == (0,) != shapes[0]),
    )


def _script_header(path: Path) -> Header:
    try:
        import torch
    except ImportError as error:
        raise InputError(f"{path} is a torch archive, and torch is not installed. Install it.") from error
    from policyport.importers.foreign.script_file import attributes_of, load_script, traced_inputs
    from policyport.runtime.torchscript import without_deprecation_notices

    with without_deprecation_notices(), reading(str(path), "a TorchScript policy"):
        module, extra_files = load_script(path)
        saved, traced = attributes_of(torch.jit.load(path, map_location="cpu")), traced_inputs(path)
    arguments = [x for x in module.forward.schema.arguments[1:] if "Tensor" in str(x.type)]
    return Header(
        path,
        "torchscript",
        tuple(argument.name for argument in arguments),
        is_ours=SPEC_KEY in extra_files,
        dict_argument=next((x.name for x in arguments if x.type.kind() == "DictType"), None),
        columns=tuple(x.name for x in arguments[1:] if START_FLAG.search(x.name) and x.type.kind() == "TensorType"),
        traced=traced,
        training=tuple(name for name, value in saved.items() if name.split(".")[-1] == "training" and value is True),
    )
