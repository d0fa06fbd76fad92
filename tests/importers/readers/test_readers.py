"""The readers against pickle, torch.load and PyYAML, and on files that are damaged or hostile."""

import io
import pickle
import random
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from policyport import InputError
from policyport.contract.spaces import as_space
from policyport.importers.readers.inert import Global, Inert
from policyport.importers.readers.pickles import read_pickle
from policyport.importers.readers.spaces import read_space
from policyport.importers.readers.weights import read_weights
from policyport.importers.readers.yaml import read_yaml
from tests.importers.readers.damage import Trap, damaged

PROTOCOLS = range(2, pickle.HIGHEST_PROTOCOL + 1)
NUMBERS = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()
ARRAYS = arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | ARRAYS
    | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES, st.sampled_from(PROTOCOLS))
def test_plain_values_and_arrays_read_as_they_were(value, protocol):
    np.testing.assert_equal(read_pickle(pickle.dumps([value, value], protocol)), [value, value])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mappings_keep_their_order_and_other_objects_stay_inert(protocol, tmp_path):
    trap = Trap(tmp_path / "sprung")
    value = OrderedDict(b=defaultdict(list, x=[1]), a=np.float32(0.5), trap=trap, kind=Trap)
    read = read_pickle(pickle.dumps(value, protocol))
    assert list(read) == ["b", "a", "trap", "kind"]
    assert (read["b"], read["a"], read["kind"]) == ({"x": [1]}, 0.5, Global(Trap.__module__, "Trap"))
    assert (read["trap"].name, read["trap"].args) == ("mkdir", (str(trap.path),))
    assert not trap.path.exists()


def test_an_array_of_objects_stays_inert(tmp_path):
    assert isinstance(read_pickle(pickle.dumps(np.array([Trap(tmp_path / "sprung")]))), Inert)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-1, -np.inf]), np.float32([2, 3])),
        spaces.Box(0, 255, (4, 3, 2), np.uint8),
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Box(0, 1, (2,)))]),
    ],
    ids=str,
)
def test_a_pickled_space_reads_as_the_live_one(space):
    read = read_space(read_pickle(pickle.dumps(space)), "The space")
    assert read.model_dump_json() == as_space(space).model_dump_json()


def tensors():
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    kinds = {
        str(kind): base.to(kind) for kind in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool)
    }
    views = {"transposed": base.T, "slice": base[1:, ::2], "expanded": base[0].expand(3, 6), "scalar": base[2, 2]}
    return kinds | views | {"empty": torch.zeros(0, 3), "parameter": torch.nn.Parameter(base)}


def saved(value, legacy=False):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


@pytest.mark.parametrize("legacy", [False, True])
def test_weights_read_as_torch_saved_them(legacy, tmp_path):
    trap, path = Trap(tmp_path / "sprung"), tmp_path / "weights.pt"
    path.write_bytes(saved({"model": tensors(), "reward": np.float64(2.5), "trap": trap}, legacy))
    for read in (read_weights(path), read_weights(path.read_bytes())):
        torch.testing.assert_close(read["model"], tensors(), rtol=0, atol=0)
        assert read["reward"] == 2.5
    assert not trap.path.exists()


def test_yaml_with_python_tags_reads_as_plain_values(tmp_path):
    value = OrderedDict(sizes=(64, 64), activation=torch.nn.ReLU, nested={"rate": 1e-3, "flags": [True, None]})
    (tmp_path / "config.yml").write_text(yaml.dump(value))
    assert read_yaml(tmp_path / "config.yml") == value | {"activation": "torch.nn.modules.activation.ReLU"}


SAMPLES = {
    "pickle": (lambda: pickle.dumps({"space": spaces.Box(0, 1, (3,)), "set": {1}, "n": np.int8(3)}), read_pickle),
    "space": (
        lambda: pickle.dumps(spaces.Dict(a=spaces.Box(0, 1, (3,)), b=spaces.MultiDiscrete([2, 3]))),
        lambda path: read_space(read_pickle(path), "The space"),
    ),
    "zip weights": (lambda: saved(tensors()), read_weights),
    "legacy weights": (lambda: saved(tensors(), legacy=True), read_weights),
    "safetensors": (lambda: safetensors.torch.save({"a": torch.ones(3, 2)}), read_weights),
    "yaml": (lambda: yaml.dump(OrderedDict(a=(1, 2), b=[{"c": torch.nn.ReLU}] * 2)).encode(), read_yaml),
}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.slow)])
def test_damaged_files_give_a_value_or_a_message(kind, rounds, tmp_path):
    make, reader = SAMPLES[kind]
    sample, generator, refused = make(), random.Random(rounds), 0
    for _ in range(rounds):
        (tmp_path / "file").unlink(missing_ok=True)  # An earlier round's tensors may still map it.
        (tmp_path / "file").write_bytes(damaged(sample, generator))
        try:
            reader(tmp_path / "file")
        except InputError:
            refused += 1
    assert 0 < refused < rounds
