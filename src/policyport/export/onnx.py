"""Writes policy.onnx: one self-contained file, with the same bytes on every run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

import policyport
from policyport.contract.errors import ExportError
from policyport.contract.ports import SPEC_KEY, StepSpec
from policyport.export import onnx_passes, target_fit
from policyport.export.opset import lowered, raised
from policyport.export.targets import DEFAULT_OPSET, OPSETS, validate


def from_program(program: object) -> ir.Model:
    """Translate a captured torch.export program, operator by operator."""
    import torch  # Finishing a file that was made elsewhere needs no torch.

    from policyport.export.program import first_line

    assert isinstance(program, torch.export.ExportedProgram)
    try:
        with _quiet_exporter():
            translated = torch.onnx.export(program, opset_version=DEFAULT_OPSET, optimize=False, verbose=False)
    except torch.onnx.errors.OnnxExporterError as error:
        raise ExportError(
            f"This policy cannot be written as ONNX: {first_line(error)} Replace that operation in the model."
        ) from error
    assert translated is not None
    return translated.model


def finish(model: ir.Model, spec: StepSpec, opset: int | None = None, target: str | None = None) -> bytes:
    """`model` has the input ports in order, then the output ports, then `scores` if the spec has it.

    It may be at any opset from 9 on, and is used up.
    """
    opset = validate(opset, target)
    if target is not None:
        target_fit.check_ports(spec, target)
    model = fitted(model, opset, target)
    onnx_passes.name_ports(model.graph, spec)
    onnx_passes.strip_exporter_notes(model)
    model.graph.name = "step"
    model.producer_name, model.producer_version = "policyport", policyport.__version__
    model.metadata_props[SPEC_KEY] = spec.model_dump_json()
    return ir.to_proto(model).SerializeToString(deterministic=True)


def fitted(model: ir.Model, opset: int, target: str | None = None) -> ir.Model:
    """The same function as a lean graph at `opset`, within the target's limits."""
    model = raised(model, OPSETS[0])
    onnx_passes.simplify(model)
    if model.opset_imports[""] != opset:
        model = lowered(raised(model, opset), opset)
        onnx_passes.simplify(model)
    if target is not None:
        target_fit.fit(model, target)
    # Runtimes refuse an IR version newer than they know, so declare the oldest that has these operators.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    return model


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It logs that torchvision is absent, and warns about torch's own use of deprecated calls."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)
