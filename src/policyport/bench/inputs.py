"""What a timed agent is fed: typical inputs that change from call to call, as an environment's do."""

import numpy as np

from policyport.contract import spaces
from policyport.contract.ports import Arrays, StepSpec
from policyport.parity.inputs import InputSource

Arguments = tuple[object, ...]

# More than a branch predictor learns. Large inputs get fewer, so that they do not pass for the backend's memory.
_MOST_INPUTS, _FEWEST_INPUTS, _INPUT_BYTES = 256, 2, 1 << 20
_FEWEST_DRAWN_ROWS = 8


def varied_inputs(spec: StepSpec, batch: int) -> list[Arrays]:
    """Every port but `state`, for several calls. All backends and processes get the same values."""
    row_bytes = sum(port.zeros(1).nbytes for port in spec.inputs if port.name != "state")
    calls = max(_FEWEST_INPUTS, min(_MOST_INPUTS, _INPUT_BYTES // (row_bytes * batch)))
    rows = max(_FEWEST_DRAWN_ROWS, min(calls * batch, _INPUT_BYTES // row_bytes))
    drawn = InputSource(spec, {}, seed=0).draw("typical", rows)
    # Shifted by one row for each call, so that calls differ even where a batch repeats all the rows.
    picks = [(call * (batch + (batch % rows == 0)) + np.arange(batch)) % rows for call in range(calls)]
    return [{name: array[pick] for name, array in drawn.items()} for pick in picks]


def act_arguments(spec: StepSpec, ports: Arrays) -> Arguments:
    """The same inputs as `agent.act` takes them. A batch of one is a single observation, as in a control loop."""
    single = len(next(iter(ports.values()))) == 1
    given = {name: array[0, ...] if single else array for name, array in ports.items()}
    obs: object = given.get("obs")
    if isinstance(spec.observation_space, spaces.Dict):
        obs = {key: given[f"obs.{key}"] for key in spec.observation_space.spaces}
    reward = float(given["reward"]) if single and "reward" in given else given.get("reward")
    if "mask" in given:
        return obs, reward, given["mask"]
    return (obs,) if reward is None else (obs, reward)
