import pytest

from policyport.cli.source_options import source_options, split_source
from policyport.contract.errors import InputError


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["--atom-num", "51"], {"atom_num": 51}),
        (["--atom_num=51"], {"atom_num": 51}),
        (["atom_num=51"], {"atom_num": 51}),
        (["--v-min", "-10", "--eps", "1e-3"], {"v_min": -10, "eps": 0.001}),
        (["--hidden", "64,64"], {"hidden": [64, 64]}),
        (["--hidden", " [64, 32]"], {"hidden": [64, 32]}),
        (["--dueling", "--clip", "None", "--noisy", "FALSE"], {"dueling": True, "clip": None, "noisy": False}),
        (["--activation", "leaky-relu"], {"activation": "leaky-relu"}),
        (["--name", "007", "--normalizer", "none"], {"name": "007", "normalizer": "none"}),
        (
            ["--action-space", "{type: box, shape: [2], low: -1}"],
            {"action_space": {"type": "box", "shape": [2], "low": -1}},
        ),
        (["--layers", "__import__('os').getpid()"], {"layers": "__import__('os').getpid()"}),
    ],
)
def test_options_as_people_type_them(typed, expected):
    assert source_options(typed) == expected


@pytest.mark.parametrize("typed", [["second.zip"], ["--a", "1", "--a", "2"], ["--env"], ["-x"]])
def test_an_unclear_option_is_refused(typed):
    with pytest.raises(InputError):
        source_options(typed)


def test_options_may_come_before_the_source():
    assert split_source("--env", ["CartPole-v1", "--a=1", "c51", "--b"]) == (
        "c51",
        {"env": "CartPole-v1", "a": 1, "b": True},
    )
    with pytest.raises(InputError, match="SOURCE is missing"):
        split_source("--env", ["CartPole-v1"])
