"""The default backend on a CPU: native code where it is proven right and no slower, and otherwise ONNX Runtime."""

import logging
from time import perf_counter

from policyport.contract.bundle import Artifact
from policyport.contract.errors import BackendUnavailable
from policyport.contract.manifest import VECTORS
from policyport.contract.ports import Arrays
from policyport.contract.vectors import load_vectors, replay
from policyport.native import cache
from policyport.runtime import native
from policyport.runtime.runner import Placement, Runner

logger = logging.getLogger(__name__)

ROUNDS, CALLS = 5, 4


def load(artifact: Artifact, placement: Placement) -> Runner:
    try:
        return _proven_native(artifact, placement)
    except BackendUnavailable as reason:
        logger.info("%s runs on ONNX Runtime. %s", artifact.path, reason)
        return _load_onnx(artifact, placement)


def _proven_native(artifact: Artifact, placement: Placement) -> Runner:
    if not artifact.has(VECTORS):
        raise BackendUnavailable(f"It has no {VECTORS} to check native code against.")
    runner = native.load(artifact, placement)
    vectors = load_vectors(artifact.read(VECTORS), runner.spec)
    if mismatch := replay(vectors, runner.spec, runner.run_with_scores):
        raise BackendUnavailable(f"In native code, {mismatch.output} {mismatch.problem}.")
    # A win is remembered, so that later loads do without ONNX Runtime. A loss may have been noise, and is not.
    won = f"{runner.key}-{placement.threads}"
    if cache.read(won) is None:
        ours, theirs = _fastest_steps([runner, _load_onnx(artifact, placement)], vectors.expected.rows(slice(1)).inputs)
        if ours > theirs:
            raise BackendUnavailable(f"Native code is {ours / theirs:.2f} times as slow.")
        cache.write(won, [])
    return runner


def _fastest_steps(runners: list[Runner], inputs: Arrays) -> list[float]:
    """Each runner's shortest time for one row. They take turns, so that a busy moment slows them alike."""
    bindings = [runner.bind(1) for runner in runners]
    for binding in bindings:
        for name, value in inputs.items():
            binding.inputs[name][...] = value
    best = [float("inf")] * len(bindings)
    for _ in range(ROUNDS):
        for n, binding in enumerate(bindings):
            for _ in range(CALLS):
                start = perf_counter()
                binding.run()
                best[n] = min(best[n], perf_counter() - start)
    return best


def _load_onnx(artifact: Artifact, placement: Placement) -> Runner:
    from policyport.runtime import onnx  # It imports ONNX Runtime, which native code does without.

    return onnx.load(artifact, placement)
