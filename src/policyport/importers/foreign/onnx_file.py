"""Reads an ONNX file with its external weights, which may only come from its own folder."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from policyport.contract.errors import InputError
from policyport.importers.readers import limits

# Protobuf cannot write a larger message, and a bundle's ONNX file holds its weights.
MAX_ONNX = 2047 * limits.MIB


def read_onnx(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The model with every weight inside, and the files that it was read from."""
    with limits.reading(str(path), "an ONNX model"):
        model = onnx.load_from_string(limits.read_limited(path, MAX_ONNX))
        if not model.graph.output:
            raise ValueError("it has no outputs")
        files, total = {path: None}, path.stat().st_size
        for tensor in _tensors(model):
            if math.prod(tensor.dims) > MAX_ONNX:
                raise limits.over_limit(str(path), f"declares a tensor of shape {limits.brief(list(tensor.dims))}")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                file, offset, length = _location(path, tensor)
                files[file], total = None, total + length
                if total > MAX_ONNX:
                    raise limits.over_limit(str(path), f"has more than {MAX_ONNX // limits.MIB} MiB of weights")
                _move_inside(tensor, file, offset, length)
    return model, list(files)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in initializers, attributes, sparse tensors, subgraphs or functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _tensors(part)


def _location(path: Path, tensor: onnx.TensorProto) -> tuple[Path, int, int]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    name = fields.get("location", "")
    file = path.parent / name
    # A download cache links both files into one folder of blobs, so the model's real folder counts too.
    folders = (path.parent.resolve(),) if ".." in Path(name).parts else (path.parent.resolve(), path.resolve().parent)
    if Path(name).is_absolute() or not any(file.resolve().is_relative_to(folder) for folder in folders):
        raise InputError(
            f"{path} keeps weights in {limits.brief(name)}, which is outside its folder. "
            "Save the model again with its weights inside it or beside it."
        )
    if not file.is_file():
        raise InputError(
            f"{path} keeps its weights in {limits.brief(name)}, which is missing. Put it beside the model."
        )
    size, offset = file.stat().st_size, int(fields.get("offset", 0))
    length = int(fields.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(
            f"{file} has {size:,} bytes, too few for the weights of {path.name}. "
            "Copy or download it again; if it is a Git LFS pointer, run `git lfs pull`."
        )
    return file, offset, length


def _move_inside(tensor: onnx.TensorProto, file: Path, offset: int, length: int) -> None:
    with file.open("rb") as data:
        data.seek(offset)
        tensor.raw_data = data.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
