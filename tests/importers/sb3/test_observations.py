"""Spaces, normalisers, frame stacks and image layouts, against the wrappers that training used."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import policyport
from policyport import InputError
from tests.importers.sb3.runs import (
    IMAGE,
    ROWS,
    TORQUES,
    VECTOR,
    Noise,
    assert_acts_as,
    eager_agent,
    edit,
    noise_env,
    normalized,
    save,
    trained,
)

CNN = {"features_extractor_kwargs": {"features_dim": 16}}
MATRIX = spaces.Box(-np.inf, np.inf, (3, 2), np.float32)


def port(policy, name="obs"):
    return next(each for each in policy.input_ports() if each.name == name)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(6),
        spaces.MultiDiscrete([3, 5]),
        spaces.MultiBinary(7),
        spaces.MultiBinary([2, 3]),
        MATRIX,
        spaces.Box(0, 10, (4,), np.uint8),  # As MiniGrid's: not an image, so not divided by 255.
        spaces.Box(-3, 3, (4,), np.int64),
        spaces.Box(0, 255, (6, 5, 3), np.uint8),
    ],
    ids=str,
)
def test_every_observation_space(space, tmp_path):
    model = trained(PPO, "MlpPolicy", noise_env(space))
    assert_acts_as(eager_agent(policyport.import_policy(save(model, tmp_path))), model)


def test_a_dict_is_joined_in_its_own_order_and_normalised_by_key(tmp_path):
    parts = [("z", VECTOR), ("camera", IMAGE), ("mode", spaces.Discrete(3)), ("a", MATRIX), ("raw", VECTOR)]
    env = normalized(noise_env(spaces.Dict(parts)), norm_obs_keys=["a", "z"])
    model = trained(PPO, "MultiInputPolicy", env, policy_kwargs={"features_extractor_kwargs": {"cnn_output_dim": 8}})
    policyport.export_policy(policyport.import_policy(save(model, tmp_path)), tmp_path / "out")
    agent = policyport.load_agent(tmp_path / "out", "onnx")
    assert agent.spec.input_names == ["obs.a", "obs.camera", "obs.mode", "obs.raw", "obs.z"]
    assert_acts_as(agent, model)


def test_an_image_port_has_the_checkpoints_layout_unless_channels_last(tmp_path):
    model = trained(PPO, "CnnPolicy", noise_env(IMAGE), policy_kwargs=CNN)
    own, last = (policyport.import_policy(save(model, tmp_path), channels_last=flag) for flag in (None, True))
    assert (port(own).shape, port(last).shape, port(last).dtype) == ((3, 40, 38), (40, 38, 3), "uint8")
    assert any("VecTransposeImage" in note for note in own.source.left_to_caller)
    assert not last.source.left_to_caller
    assert_acts_as(eager_agent(own), model, fed_from=model.get_env())
    assert_acts_as(eager_agent(last), model)


def test_normalised_images_keep_their_uint8_port(tmp_path):
    env = normalized(noise_env(spaces.Box(0, 255, (2, 36, 38), np.uint8)))
    model = trained(PPO, "CnnPolicy", env, policy_kwargs=CNN | {"normalize_images": False})
    policy = policyport.import_policy(save(model, tmp_path))
    assert port(policy).dtype == "uint8"
    assert_acts_as(eager_agent(policy), model)


STACKS = {
    "plain": ("MlpPolicy", lambda: VecFrameStack(noise_env(), 3)),
    "normalised first": ("MlpPolicy", lambda: VecFrameStack(normalized(noise_env()), 3)),
    "normalised last": ("MlpPolicy", lambda: normalized(VecFrameStack(noise_env(), 3))),
    "matrix": ("MlpPolicy", lambda: VecFrameStack(normalized(noise_env(MATRIX)), 3)),
    "matrix, first axis": ("MlpPolicy", lambda: VecFrameStack(normalized(noise_env(MATRIX)), 3, "first")),
    "image": ("CnnPolicy", lambda: VecFrameStack(noise_env(IMAGE), 3)),
    "dict": ("MultiInputPolicy", lambda: VecFrameStack(noise_env(spaces.Dict(a=VECTOR, b=IMAGE)), 3)),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_frame_stack_moves_into_state(name, tmp_path):
    policy_name, env = STACKS[name]
    model = trained(PPO, policy_name, env())
    assert_acts_as(eager_agent(policyport.import_policy(save(model, tmp_path), frame_stack=3)), model)
    assert_acts_as(eager_agent(policyport.import_policy(model, frame_stack=3)), model)


def test_an_atari_style_stack_exports_from_single_frames(tmp_path):
    env = VecFrameStack(noise_env(spaces.Box(0, 255, (40, 38, 1), np.uint8)), 4)
    model = trained(PPO, "CnnPolicy", env, policy_kwargs=CNN)
    policy = policyport.import_policy(save(model, tmp_path), frame_stack=4, channels_last=True)
    assert port(policy).shape == (40, 38, 1)
    policyport.export_policy(policy, tmp_path / "out")
    assert_acts_as(policyport.load_agent(tmp_path / "out", "onnx"), model)


def test_the_configs_stack_stays_with_the_caller_and_is_named(tmp_path):
    model = trained(PPO, "MlpPolicy", VecFrameStack(noise_env(), 3))
    (tmp_path / "config.yml").write_text("frame_stack: 3")
    policy = policyport.import_policy(save(model, tmp_path))
    assert port(policy).shape == (15,)
    assert "stacking 3 frames" in policy.source.left_to_caller[0]
    assert_acts_as(eager_agent(policy), model, fed_from=model.get_env())
    with pytest.raises(InputError, match=r"frame_stack is 5, but config\.yml shows 3"):
        policyport.import_policy(tmp_path / "model.zip", frame_stack=5)


def test_frames_that_are_normalised_one_by_one_are_stacked_inside(tmp_path):
    model = trained(PPO, "MlpPolicy", VecFrameStack(normalized(noise_env()), 3))
    path = save(model, tmp_path)
    with pytest.raises(InputError, match="--frame-stack 3"):
        policyport.import_policy(path)
    (tmp_path / "config.yml").write_text("frame_stack: 3\nnormalize: true")
    assert_acts_as(eager_agent(policyport.import_policy(path)), model)


def test_gymnasiums_stack_needs_its_layout_named(tmp_path):
    env = DummyVecEnv([lambda: gymnasium.wrappers.FrameStackObservation(Noise(), 2)] * ROWS)
    model = trained(PPO, "MlpPolicy", env)
    with pytest.raises(InputError, match="frame_axis and frame_padding"):
        policyport.import_policy(save(model, tmp_path), frame_stack=2)
    options = {"frame_stack": 2, "frame_axis": "first", "frame_padding": "repeat"}
    agent = eager_agent(policyport.import_policy(tmp_path / "model.zip", **options))
    obs, done = env.reset(), None
    for _ in range(10):
        agent.reset(done)
        expected = model.predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(agent.act(obs[:, -1]), expected, atol=1e-5)
        obs, _, done, _ = env.step(expected)


@pytest.mark.parametrize(("deviation", "dtype"), [(1.0, "float32"), (1e-5, "float64")])
def test_the_port_is_float64_only_where_rounding_would_move_the_action(deviation, dtype, tmp_path):
    env = normalized(noise_env(spaces.Box(-np.inf, np.inf, (5,), np.float64), TORQUES), epsilon=1e-14, clip_obs=10)
    model = trained(PPO, "MlpPolicy", env)
    env.obs_rms.mean[:], env.obs_rms.var[:] = 3.3, deviation**2
    policy = policyport.import_policy(save(model, tmp_path))
    assert port(policy).dtype == dtype
    obs = np.random.default_rng(0).normal(3.3, deviation, (32, 5))
    expected = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    np.testing.assert_allclose(eager_agent(policy).act(obs), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_stack": 2}, "does not divide into 2 frames"),
        ({"channels_last": True}, "applies to uint8 images"),
        ({"frame_padding": "zeros"}, "Add frame_stack"),
        ({"activation": "relu"}, "trained with Tanh"),
        ({"env": "CartPole-v1"}, "does not apply"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, plain_ppo, tmp_path):
    with pytest.raises(InputError, match=message):
        policyport.import_policy(save(plain_ppo, tmp_path), **options)


def test_swapped_bounds_are_harmless_in_observations_and_refused_in_actions(plain_ppo, tmp_path):
    path, observations, actions = save(plain_ppo, tmp_path), spaces.Box(-1, 1, (5,)), spaces.Box(-1, 1, (3,))
    observations.low[0] = actions.low[0] = 2
    assert policyport.import_policy(edit(path, observation_space=observations)).observation_space.low[:2] == (None, -1)
    with pytest.raises(InputError, match="low bound above"):
        policyport.import_policy(edit(path, action_space=actions))
