"""The torch.export backend. Loading an archive can unpickle code, so it happens only when asked for by name."""

import io
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

from policyport.contract.bundle import Artifact
from policyport.contract.errors import InputError
from policyport.contract.manifest import FORMAT_FILES
from policyport.contract.ports import SPEC_KEY
from policyport.runtime.runner import Placement, Runner, embedded_spec
from policyport.runtime.torch_runner import TorchRunner, torch_device

# The extra file that names the graph node which computes `scores`.
SCORES_NODE_KEY = "scores_node"


class Pt2Runner(TorchRunner):
    def __init__(self, data: bytes, placement: Placement) -> None:
        device, extra_files = torch_device(placement), {SPEC_KEY: "", SCORES_NODE_KEY: ""}
        try:
            with warnings.catch_warnings():
                # torch 2.11 warns about its own way of reading weights, which no step writes to.
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                program = torch.export.load(io.BytesIO(data), extra_files=extra_files)
        except Exception as error:  # Its reader raises whatever the damaged part makes it.
            raise InputError(f"torch cannot load this PT2 archive ({error}). Export it again.") from error
        super().__init__("pt2", embedded_spec(extra_files[SPEC_KEY]), placement)
        user_inputs = set(program.graph_signature.user_inputs)
        for node in (node for node in program.graph.find_nodes(op="placeholder") if node.name in user_inputs):
            if isinstance(rows := node.meta["val"].shape[0], int):
                raise InputError(f"The batch size is baked into this PT2 archive, at {rows}. Export it again.")
        if placement.on_gpu:
            program = move_to_device_pass(program, device)
        # Calling the flat graph skips the per-call argument checks of program.module(); the agent has its own.
        stored = {**program.state_dict, **program.constants}
        self._weights = [stored[spec.target] for spec in program.graph_signature.input_specs if spec.target]
        self._graph = program.graph_module
        self._scores_node = extra_files[SCORES_NODE_KEY]

    def step(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._graph.forward(*self._weights, *inputs)

    def step_scores(self, inputs: list[Tensor]) -> Tensor:
        interpreter = torch.fx.Interpreter(self._graph, garbage_collect_values=False)
        interpreter.run(*self._weights, *inputs, enable_io_processing=False)
        return next(value for node, value in interpreter.env.items() if node.name == self._scores_node)


def load(artifact: Artifact, placement: Placement) -> Runner:
    return Pt2Runner(artifact.read(FORMAT_FILES["pt2"]), placement)
