"""Decides whether an observation port must be float64.

Every target takes float32, so that is the port unless the space is float64 and rounding observations moves an
action. That happens where a normaliser divides a nearly constant feature by a tiny deviation.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from policyport.contract import spaces
from policyport.contract.manifest import Setting
from policyport.contract.ports import example_inputs, observation_leaves
from policyport.models.network import Statistics
from policyport.models.step.policy import Policy

MAX_ACTION_SHIFT = 1e-4
_ROWS, _STEPS = 128, 4


def with_port_precision(
    build: Callable[[tuple[str, ...]], Policy], statistics: Mapping[str, Statistics] | None = None
) -> Policy:
    """`build(float64_ports)` makes the policy. The decision joins its source's settings.

    Observations are drawn from `statistics`, by port; the default is those of the policy's own normalisers.
    """
    policy = build(())
    leaves = observation_leaves(policy.observation_space)
    statistics = policy.statistics() if statistics is None else statistics
    ports = tuple(name for name, leaf in leaves.items() if name in statistics and _is_float64(leaf))
    if not ports:
        return policy
    wide = build(ports)
    shift = _rounding_shift(wide, ports, statistics)
    needed = shift > MAX_ACTION_SHIFT
    chosen = wide if needed else policy
    setting = Setting(
        name="observation port",
        value="float64" if needed else "float32",
        origin=f"rounding the float64 observations moves an action by {'more' if needed else 'less'} than "
        f"{MAX_ACTION_SHIFT:g}",
    )
    chosen.source = chosen.source.model_copy(update={"settings": (*chosen.source.settings, setting)})
    return chosen


def _is_float64(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype == "float64"


def _rounding_shift(policy: Policy, ports: tuple[str, ...], statistics: Mapping[str, Statistics]) -> float:
    """Measured in double precision, so that the port's rounding is the only one."""
    policy, random, shift = policy.deployed().double(), np.random.default_rng(0), 0.0
    arrays = example_inputs(policy.input_ports(), _ROWS)
    inputs = {name: torch.from_numpy(x.astype(float) if x.dtype.kind == "f" else x) for name, x in arrays.items()}
    for _ in range(_STEPS):
        for name in statistics:
            mean, std, _clip = statistics[name]
            drawn = random.normal(mean, std, (_ROWS, mean.size))
            inputs[name] = torch.from_numpy(drawn).reshape(inputs[name].shape)
        exact, rounded = policy(inputs), policy(inputs | {name: inputs[name].float().double() for name in ports})
        shift = max(shift, _distance(exact, rounded))
        if "state" in inputs:
            inputs["state"] = exact["next_state"]
    return shift


def _distance(exact: dict[str, Tensor], rounded: dict[str, Tensor]) -> float:
    """A discrete action moves only at a near-tie, so its scores stand in for it, relative to their size."""
    if exact["action"].is_floating_point():
        return float((exact["action"] - rounded["action"]).abs().max())
    return float((exact["scores"] - rounded["scores"]).abs().max() / exact["scores"].abs().max().clamp(min=1))
