"""Random graphs against ONNX Runtime and float64, in memory that faults on any access outside it."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from policyport.contract.tolerance import rounding_bound
from policyport.native import executable
from tests.native.graphs import compiled, in_float64, numbered, reference, runnable_targets
from tests.native.random_graphs import RandomGraph

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
SEEDS = [*range(48), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(48, 600))]


def fenced(content, at_end):
    """A copy of `content` that ends at, or starts after, a page that cannot be touched."""
    page = mmap.PAGESIZE
    size = content.nbytes + -content.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0)
    start = page + (size - content.nbytes) * at_end
    array = memory[start : start + content.nbytes].view(content.dtype).reshape(content.shape)
    array[...] = content
    return array


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_right_and_stays_in_bounds(seed, monkeypatch):
    graph, targets = RandomGraph(seed), runnable_targets()
    model = graph.step(**numbered(graph.results))
    runner = compiled(model, targets[seed % len(targets)])
    code = runner.executable
    for batch, at_end in [(1, True), (1, False), (int(graph.random.integers(2, 20)), False), (67 + seed % 9, True)]:
        inputs = graph.feeds(batch)
        outputs = {port.name: fenced(port.zeros(batch) + np.nan, at_end) for port in runner.spec.outputs}
        # An arena full of NaN also shows any read of what was never written.
        monkeypatch.setattr(
            executable, "aligned_zeros", lambda size, end=at_end: fenced(np.full(size, 255, np.uint8), end)
        )
        code.constants = fenced(code.constants, at_end)
        code.prepare([*(fenced(array, at_end) for array in inputs.values()), *outputs.values()]).run()

        rows = slice(-3, None)  # The float64 evaluator is slow.
        theirs, exact = reference(model, inputs), in_float64(model, {name: x[rows] for name, x in inputs.items()})
        for name, found in outputs.items():
            bound = rounding_bound(exact[name], theirs[name][rows])
            assert np.abs(found[rows] - exact[name]).max() <= bound
            assert np.abs(found - theirs[name]).max() <= 2 * bound
