import gymnasium.spaces as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.ports import observation_ports

LOWS = st.lists(st.floats(max_value=0, allow_nan=False), min_size=1, max_size=6)


@settings(derandomize=True, max_examples=50)
@given(LOWS, st.floats(min_value=0, allow_nan=False))
def test_bounds_survive_json_exactly(low, high):
    box = spaces.as_space(gym.Box(np.array(low), np.full(len(low), high), dtype=np.float64))
    read_low, read_high = TypeAdapter(spaces.Space).validate_json(box.model_dump_json()).bounds()
    assert read_low.tolist() == low and read_high.tolist() == [high] * len(low)


def test_ports_are_sorted_and_typed_as_the_environment_emits():
    parts = [
        ("speed", gym.Box(-1, 1, (2,), np.float64)),
        ("camera", gym.Box(0, 255, (8, 8, 3), np.uint8)),
        ("gear", gym.Discrete(3, start=1)),
        ("doors", gym.MultiBinary(4)),
        ("grid", gym.MultiDiscrete([[2, 3], [4, 5]])),
    ]
    space = spaces.as_space(gym.Dict(parts))
    assert list(map(str, observation_ports(space))) == [
        "obs.camera: uint8[B, 8, 8, 3]",
        "obs.doors: int64[B, 4]",
        "obs.gear: int64[B]",
        "obs.grid: int64[B, 2, 2]",
        "obs.speed: float32[B, 2]",
    ]
    assert observation_ports(space, ("obs.speed",))[-1].dtype == "float64"


def test_a_space_may_be_written_as_the_manifest_writes_it():
    assert spaces.as_space({"type": "box", "shape": [2], "low": -1, "high": 1}) == spaces.as_space(gym.Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    "space",
    [
        gym.Text(4),
        gym.Box(-1, 1, (0,)),
        gym.Dict(outer=gym.Dict(inner=gym.Discrete(2))),
        gym.Tuple([gym.Discrete(2)]),
        {"type": "box"},
        {"type": "discrete", "n": 0},
        {"type": "box", "shape": [3], "low": [0, 0]},
        {"type": "multi_discrete", "nvec": [2, 3], "start": [0], "shape": [2]},
    ],
    ids=str,
)
def test_an_unusable_observation_space_is_refused(space):
    with pytest.raises(InputError):
        observation_ports(spaces.as_space(space))
