"""A CUDA graph's rules, on the CPU: a replay repeats the captured operators on the same memory, and runs no Python.

This shows that the buffers are wired rightly and that a step can be captured. It shows nothing about a device.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from policyport.contract.alignment import aligned_zeros
from policyport.runtime import cuda_graph

aten = torch.ops.aten
# These wait for the device, or bring it new data from the host.
NOT_CAPTURABLE = {aten.item, aten.is_nonzero, aten._local_scalar_dense, aten.nonzero, aten.equal, aten.lift_fresh}


class FakeGraph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in NOT_CAPTURABLE:
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, captured in self.calls:
            for target, value in zip(captured, tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


def install(patch):
    stream = SimpleNamespace(synchronize=lambda: None)
    patch.setattr(cuda_graph, "_pinned_zeros", aligned_zeros)
    patch.setattr(torch.accelerator, "current_stream", lambda index: stream)
    fakes = {
        "CUDAGraph": FakeGraph,
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "device": nullcontext,
        "stream": nullcontext,
        "synchronize": lambda device: None,
    }
    for name, fake in fakes.items():
        patch.setattr(torch.cuda, name, fake)
