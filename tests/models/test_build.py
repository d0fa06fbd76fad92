"""`build_policy`: which spaces and options each family takes, and what it says about the rest."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from policyport import InputError, build_policy
from policyport.models.build import example_policy
from policyport.models.catalogue import FAMILIES, SPACE_NAMES, build_model
from policyport.models.listing import option_rows
from tests.models.cases import (
    BITS,
    BUTTONS,
    DIALS,
    HWC,
    MIXED,
    MOTORS,
    SKILLS,
    SMALL_CONV,
    VECTOR,
    draw_inputs,
    eager,
    roll,
)

ACTIONS = {"discrete": BUTTONS, "multi_discrete": DIALS, "multi_binary": BITS, "box": MOTORS, "hybrid": SKILLS}
IMAGES = [spaces.Box(0, 255, shape, np.uint8) for shape in ((44, 46, 3), (2, 44, 44), (45, 44))]
OTHERS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(0, 255, (6,), np.uint8),
    spaces.Box(0, 9, (3, 3, 2), np.int32),
    spaces.Discrete(3),
    DIALS,
    spaces.MultiBinary([2, 2]),
    MIXED,
]


def acts_in(policy, space):
    outputs = roll(policy.eval(), eager(policy), 2, 3)[-1][1]
    if space is None:
        return all(value.shape == (3,) for value in outputs.values())
    return all((space[0] if isinstance(space, spaces.Tuple) else space).contains(x) for x in outputs["action"])


@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.name)
def test_every_observation_space_is_taken(family):
    actions = ACTIONS[family.actions[0]] if family.actions else None
    for observations in IMAGES + OTHERS * (family.name != "categorical_conv"):
        assert acts_in(build_policy(family.name, observations, actions), actions), observations


@pytest.mark.parametrize("family", [x for x in FAMILIES.values() if x.actions], ids=lambda family: family.name)
def test_an_action_space_is_taken_or_refused_with_the_allowed_ones(family):
    observations = IMAGES[0] if family.name == "categorical_conv" else VECTOR
    grids = [("box", spaces.Box(-1, 1, (2, 2))), ("multi_discrete", spaces.MultiDiscrete([[2, 3], [3, 2]]))]
    for kind, actions in [*ACTIONS.items(), *grids, ("dict", MIXED)]:
        if kind in family.actions:
            assert acts_in(build_policy(family.name, observations, actions), actions), actions
        else:
            with pytest.raises(InputError, match=f"It allows: {', '.join(map(SPACE_NAMES.get, family.actions))}[.]"):
                build_policy(family.name, observations, actions)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_recipe_builds_the_network_again(family):
    network = example_policy(family).network
    again = build_model(network.recipe[0], **json.loads(json.dumps(network.recipe[1])))
    assert (again.recipe, repr(again)) == (network.recipe, repr(network))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.name)
def test_the_listed_defaults_are_those_in_use(family):
    settings = {setting.name: json.loads(setting.value) for setting in example_policy(family.name).source.settings}
    rows = [x for x in option_rows(family) if not x.types or settings[x.name.split(".")[0] + ".type"] in x.types]
    assert {row.name: row.default for row in rows} == settings


def test_an_image_gives_the_same_answer_in_either_layout():
    first, last = (
        build_policy("dqn", spaces.Box(0, 255, shape, np.uint8), BUTTONS, seed=0) for shape in ((3, 20, 24), HWC.shape)
    )
    images = torch.randint(256, (2, 3, 20, 24), dtype=torch.uint8)
    assert_close(first({"obs": images})["scores"], last({"obs": images.permute(0, 2, 3, 1)})["scores"])


def test_the_layout_of_an_image_can_be_stated():
    policy = build_policy("categorical_conv", spaces.Box(0, 1, (16, 9, 9)), BUTTONS, image_layout="chw", **SMALL_CONV)
    assert policy.network.conv[0].in_channels == 16


def test_dict_observations_are_joined_in_the_spaces_order():
    policy = build_policy("mlp_scorer", MIXED)
    ports = {name: torch.from_numpy(x) for name, x in draw_inputs(policy, 1, np.random.default_rng(0)).items()}
    parts = ports["obs.z"], torch.eye(4)[ports["obs.cell"] - 1], ports["obs.bits"], ports["obs.grid"].flatten(1)
    assert_close(policy(ports)["score"], policy.network(list(parts))["score"])


def test_a_seed_fixes_the_weights_and_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    first, same, other = (example_policy("dqn", seed).network.head.model.output.weight for seed in (1, 1, 2))
    assert torch.equal(first, same) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_seed_gives_the_same_weights_on_any_number_of_threads():
    before, weights = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            weights.append(example_policy("c51").state_dict())
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_close(*weights, rtol=0, atol=0)


def test_discrete_values_that_float32_confuses_are_refused():
    with pytest.raises(InputError, match="smaller start"):
        build_policy("dqn", spaces.Discrete(4, start=20_000_000), BUTTONS)


@pytest.mark.parametrize(
    ("family", "typed", "plain"),
    [
        ("dqn", {"hidden_size": "32, 16"}, {"hidden_size": (32, 16)}),
        ("dqn", {"hidden_size": np.int64(32)}, {"hidden_size": [32]}),
        ("dqn", {"activation": torch.nn.LeakyReLU}, {"activation": "leaky_relu"}),
        ("dqn", {"activation": "Identity", "normalize": "layernorm"}, {"activation": None, "normalize": "LayerNorm"}),
        ("dqn", {"representation": "identical"}, {"representation.type": "identical"}),
        ("dqn", {"representation": {"hidden_sizes": 8, "input_shape": [8]}}, {"representation.hidden_sizes": [8]}),
        ("gaussian_mlp", {"hidden_sizes": None, "action_size": 6}, {}),
        ("lstm_wrapper", {"lstm_use_prev_action_reward": 1}, {"lstm_use_prev_action": 1, "lstm_use_prev_reward": 1}),
    ],
)
def test_options_may_be_written_in_several_ways(family, typed, plain):
    assert example_policy(family, **typed).network.recipe == example_policy(family, **plain).network.recipe


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("c5l", {}, "Did you mean c51.*The families are: actor_critic_shared"),
        ("c51", {"atoms": 5}, "no option 'atoms'.*The options are: .*atom_num"),
        ("c51", {"representation.hidden": 5}, "did you mean hidden_sizes"),
        ("c51", {"representation": "resnet"}, "'identical', 'mlp', 'cnn'"),
        ("c51", {"representation": "cnn"}, "reads images.*It allows"),
        ("c51", {"activation": "swish"}, "'tanh', 'relu', 'elu', 'leaky_relu' or 'sigmoid'"),
        ("c51", {"v_min": 300}, "must be below v_max"),
        ("c51", {"v_max": float("nan")}, "finite"),
        ("c51", {"hidden_size": [0]}, "greater than 0"),
        ("c51", {"hidden_size": True}, "hidden_size cannot be True"),
        ("c51", {"hidden_size": 10**6}, "less than or equal to 65536"),
        ("c51", {"atom_num": 10**7}, "2 GB"),
        ("c51", {"seed": "x"}, "whole number"),
        ("gaussian_mlp", {"action_size": 2}, "the spaces make it 6"),
        ("actor_critic_shared", {"backbone": {"input_length": 3}}, "the spaces make it 17"),
        ("gaussian_selective", {"min_std": 1.0}, "must exceed min_std"),
        ("gaussian_selective", {"policy_inputs_indices": [17]}, "17 inputs"),
        ("constrained_gaussian", {"lstm_size": 8}, "make lstm_size 256"),
        ("option_critic_towers", {"use_attention": True}, "never implements"),
        ("categorical_conv", {"channels": [8]}, "channels has 1, kernel_sizes has 3"),
        ("categorical_conv", {"strides": [30, 2, 1]}, "too small"),
        ("rnd_bonus", {"conv_nonlinearity": "relu"}, "mlp extractor has no"),
        ("recurrent_sac", {"q_model_config": 3}, "group of options"),
    ],
)
def test_a_bad_option_is_refused_with_what_is_allowed(family, options, message):
    with pytest.raises(InputError, match=message):
        example_policy(family, **options)


@pytest.mark.parametrize(
    ("family", "observations", "actions", "message"),
    [
        ("categorical_conv", VECTOR, BUTTONS, "reads images"),
        ("dqn", spaces.Tuple([VECTOR]), BUTTONS, "Use Box, Discrete"),
        ("dqn", VECTOR, None, "needs an action space"),
        ("ddpg", VECTOR, spaces.Box(0, 9, (2,), np.int64), "MultiDiscrete"),
        ("recurrent_sac", VECTOR, VECTOR, "finite"),
        ("pdqn", VECTOR, spaces.Tuple([BUTTONS, MOTORS]), "each of the 4 choices"),
    ],
)
def test_a_bad_space_is_refused(family, observations, actions, message):
    with pytest.raises(InputError, match=message):
        build_policy(family, observations, actions)
