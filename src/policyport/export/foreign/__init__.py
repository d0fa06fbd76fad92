"""Gives a model file made elsewhere our ports and a free batch axis."""

from policyport.contract.manifest import Format
from policyport.export.foreign.onnx_step import to_onnx
from policyport.importers.foreign import ForeignPolicy
from policyport.importers.foreign.onnx_program import OnnxProgram


def convert(policy: ForeignPolicy, opset: int | None = None, target: str | None = None) -> dict[Format, bytes]:
    program, wiring = policy.program, policy.wiring
    if isinstance(program, OnnxProgram):
        return {"onnx": to_onnx(program.model(wiring.used_outputs), program, wiring, opset, target)}

    # These need torch.jit, which an ONNX source does not.
    from policyport.export.foreign.script_function import pure_function
    from policyport.export.foreign.script_step import to_torchscript
    from policyport.export.foreign.script_to_onnx import translate
    from policyport.importers.foreign.script_program import ScriptProgram, as_written

    assert isinstance(program, ScriptProgram)
    with as_written():
        function = pure_function(program, wiring.used_outputs)
        return {
            "torchscript": to_torchscript(function, program, wiring),
            "onnx": to_onnx(translate(function, program, wiring.used_outputs), program, wiring, opset, target),
        }
