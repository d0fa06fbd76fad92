"""Runs converted files over episodes, to compare with the original run as its author would."""

import numpy as np

from policyport.export.foreign import convert
from policyport.runtime import torchscript
from policyport.runtime.onnx import OnnxRunner
from policyport.runtime.runner import Placement

STEPS, ROWS = 7, 3


def observations(*shape):
    return np.random.default_rng(1).standard_normal((STEPS, ROWS, *shape)).astype(np.float32)


def runners(policy):
    """The converted files, and the reference that a bundle's check would compare them with."""
    files = convert(policy)
    assert tuple(files) == policy.formats
    loaded = [OnnxRunner(files["onnx"], Placement()), policy.reference_runner()]
    return loaded + [torchscript.from_bytes(files[name], Placement()) for name in files if name == "torchscript"]


def rollout(runner, ports, output="action"):
    """`ports` are [STEPS, rows, ...]."""
    rows = len(next(iter(ports.values()))[0])
    state = {port.name: port.zeros(rows) for port in runner.spec.inputs if port.name == "state"}
    made = []
    for step in range(STEPS):
        results = runner.run({name: array[step] for name, array in ports.items()} | state)
        state = {"state": results["next_state"]} if state else {}
        made.append(results[output])
    return np.array(made)


def assert_acts_like(policy, ports, expected, output="action"):
    for runner in runners(policy):
        for rows in (ROWS, 1):
            made = rollout(runner, {name: array[:, :rows] for name, array in ports.items()}, output)
            np.testing.assert_allclose(made, expected[:, :rows], rtol=1e-5, atol=1e-5, err_msg=runner.backend)
