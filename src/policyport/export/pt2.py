"""Writes policy.pt2, the torch.export archive."""

import io

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_structure

from policyport.contract.ports import SPEC_KEY, StepSpec
from policyport.runtime.pt2 import SCORES_NODE_KEY


def to_pt2(program: ExportedProgram, spec: StepSpec) -> bytes:
    """Takes the captured program apart as it goes, so this is its last use."""
    extra_files = {SPEC_KEY: spec.model_dump_json()}
    if spec.scores is not None:
        extra_files[SCORES_NODE_KEY] = _drop_last_output(program)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds local paths.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=extra_files)
    return buffer.getvalue()


def _drop_last_output(program: ExportedProgram) -> str:
    """Returns the name of the node that computed it."""
    output = program.graph.output_node()
    *kept, last = output.args[0]
    output.args = (tuple(kept),)
    program.graph_signature.output_specs.pop()
    signature = program.module_call_graph[0].signature
    assert signature is not None and isinstance(last, torch.fx.Node)
    signature.out_spec = tree_structure(tuple(kept))
    program.graph_module.recompile()
    return last.name
