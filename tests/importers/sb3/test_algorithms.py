"""Every algorithm's zip, against its own `predict`."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from torch import nn

import policyport
from policyport.contract.actions import StepOptions
from tests.importers.sb3.runs import (
    CHOICES,
    IMAGE,
    ROWS,
    TORQUES,
    VECTOR,
    assert_acts_as,
    eager_agent,
    noise_env,
    normalized,
    save,
    trained,
)

SMALL = {"net_arch": [16, 12]}
SEVERAL, BITS = spaces.MultiDiscrete([3, 2, 4]), spaces.MultiBinary(3)
GOALS = spaces.Dict(observation=VECTOR, desired_goal=TORQUES, achieved_goal=TORQUES)


def case(algorithm, actions=TORQUES, policy="MlpPolicy", observations=VECTOR, options=None, **arguments):
    return algorithm, policy, observations, actions, {"policy_kwargs": arguments} | (options or {})


SDE = {"use_sde": True}
CASES = {
    "ppo": case(PPO),
    "ppo-discrete": case(PPO, CHOICES, activation_fn=nn.ReLU, net_arch={"pi": [8], "vf": [16, 16]}),
    "ppo-multi-discrete": case(PPO, SEVERAL, activation_fn=nn.PReLU),
    "ppo-multi-binary": case(PPO, BITS, activation_fn=partial(nn.LeakyReLU, negative_slope=0.3)),
    "ppo-no-hidden-layer": case(PPO, net_arch=[]),
    "ppo-matrix-action": case(PPO, spaces.Box(-1, 2, (2, 2))),
    "ppo-gsde-squashed": case(PPO, options=SDE, squash_output=True, full_std=False),
    "ppo-gsde-expln": case(PPO, options=SDE, use_expln=True),
    "a2c": case(A2C, activation_fn=nn.ELU),
    "trpo": case(TRPO, activation_fn=nn.GELU),
    "sac": case(SAC),
    "sac-gsde": case(SAC, options=SDE, clip_mean=0.7, **SMALL),
    "sac-gsde-unclipped": case(SAC, options=SDE, clip_mean=0, net_arch={"pi": [8], "qf": [4]}),
    "sac-her": case(
        SAC, TORQUES, "MultiInputPolicy", GOALS, {"replay_buffer_class": HerReplayBuffer, "learning_starts": 99}
    ),
    "tqc": case(TQC, **SMALL),
    "crossq": case(CrossQ, batch_norm_eps=0.1, **SMALL),
    "crossq-plain": case(CrossQ, options=SDE, batch_norm=False, **SMALL),
    "td3": case(TD3),
    "ddpg": case(DDPG, activation_fn=nn.SiLU, **SMALL),
    "dqn": case(DQN, CHOICES),
    "qrdqn": case(QRDQN, CHOICES, n_quantiles=7),
    "qrdqn-default": case(QRDQN, CHOICES, net_arch=[]),
    "ars": case(ARS),
    "ars-unsquashed": case(ARS, squash_output=False, with_bias=False, **SMALL),
    "ars-discrete": case(ARS, CHOICES),
    "ars-linear": case(ARS, policy="LinearPolicy"),
    "ars-linear-squashed": case(ARS, policy="LinearPolicy", squash_output=True, with_bias=True),
    "lstm": case(RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=8, n_lstm_layers=2),
    "lstm-shared": case(
        RecurrentPPO, CHOICES, "MlpLstmPolicy", lstm_hidden_size=8, shared_lstm=True, enable_critic_lstm=False
    ),
    "lstm-actor-only": case(
        RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=8, enable_critic_lstm=False, lstm_kwargs={"bias": False}
    ),
}
CNN = {"features_extractor_kwargs": {"features_dim": 16}}
CNN_CASES = {
    "ppo": case(PPO, CHOICES, "CnnPolicy", IMAGE, **CNN),
    "a2c-two-extractors": case(A2C, TORQUES, "CnnPolicy", IMAGE, share_features_extractor=False, **CNN),
    "sac": case(SAC, TORQUES, "CnnPolicy", IMAGE, **CNN),
    "td3": case(TD3, TORQUES, "CnnPolicy", IMAGE, share_features_extractor=True, **CNN),
    "dqn": case(DQN, CHOICES, "CnnPolicy", IMAGE, **CNN),
    "qrdqn": case(QRDQN, CHOICES, "CnnPolicy", IMAGE, n_quantiles=2, net_arch=[32], **CNN),
    "lstm": case(RecurrentPPO, TORQUES, "CnnLstmPolicy", IMAGE, lstm_hidden_size=8, **CNN),
}


def model_of(name, cases=CASES):
    algorithm, policy, observations, actions, options = cases[name]
    env = noise_env(observations, actions)
    if algorithm is ARS:  # It trains on one environment, so its statistics are filled here.
        env = normalized(env)
        env.reset()
    elif cases is CASES:
        env = normalized(env)
    return trained(algorithm, policy, env, **options | {"policy_kwargs": dict(options["policy_kwargs"])})


@pytest.mark.parametrize("name", CASES)
def test_a_zip_and_the_live_model_act_as_predict(name, tmp_path):
    model = model_of(name)
    assert_acts_as(eager_agent(policyport.import_policy(save(model, tmp_path))), model)
    assert_acts_as(eager_agent(policyport.import_policy(model)), model, steps=4)


@pytest.mark.parametrize("name", CNN_CASES)
def test_cnn_policies_act_as_predict(name, tmp_path):
    model = model_of(name, CNN_CASES)
    assert_acts_as(eager_agent(policyport.import_policy(save(model, tmp_path))), model)


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("a2c", "A2C"), ("trpo", "TRPO"), ("ddpg", "DDPG"), ("tqc", "TQC"), ("sac-her", "SAC with HER")],
)
def test_the_source_names_the_algorithm(name, algorithm, tmp_path):
    assert policyport.import_policy(save(model_of(name), tmp_path)).source.model == algorithm


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo-multi-discrete", {"outputs": ["value"]}),
        ("crossq", {}),
        ("qrdqn", {"outputs": ["q", "quantiles"]}),
        ("lstm", {}),
    ],
)
def test_exported_files_act_as_predict(name, options, tmp_path):
    model = model_of(name)
    policyport.export_policy(policyport.import_policy(save(model, tmp_path)), tmp_path / "out", **options)
    for backend in ("eager", "torchscript", "onnx"):
        assert_acts_as(policyport.load_agent(tmp_path / "out", backend), model, steps=6)


@pytest.mark.parametrize("actions", [CHOICES, SEVERAL, BITS], ids=str)
def test_maskable_ppo_takes_a_mask_and_obeys_it(actions, tmp_path):
    model = trained(MaskablePPO, "MlpPolicy", noise_env(VECTOR, actions))
    agent, random = eager_agent(policyport.import_policy(save(model, tmp_path))), np.random.default_rng(0)
    obs = random.normal(size=(64, 5)).astype(np.float32)
    blocks = [np.eye(n, dtype=bool)[random.integers(n, size=64)] for n in agent.spec.choices]
    mask = np.hstack(blocks) | (random.random((64, sum(agent.spec.choices))) < 0.4)
    expected = model.predict(obs, deterministic=True, action_masks=mask)[0]
    np.testing.assert_array_equal(agent.act(obs, mask=mask), expected)
    assert (expected != model.predict(obs, deterministic=True)[0]).any()


def observed(model, tmp_path, options):
    """What the imported policy makes of some observations, and the same observations as the model takes them."""
    policy = policyport.import_policy(save(model, tmp_path), normalizer="none").with_options(options)
    obs = torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(0))
    rest = {port.name: torch.ones(ROWS, *port.shape) * (port.name == "noise") for port in policy.input_ports()}
    with torch.no_grad():
        return policy(rest | {"obs": obs}), obs


@pytest.mark.parametrize("name", ["ppo", "ppo-gsde-squashed", "ppo-gsde-expln", "sac", "sac-gsde"])
def test_sampling_has_the_deviation_of_the_models_distribution(name, tmp_path):
    model = model_of(name)
    made, obs = observed(model, tmp_path, StepOptions(sample=True))
    if name.startswith("sac"):
        model.actor(obs)
        normal = model.actor.action_dist.distribution
    else:
        normal = model.policy.get_distribution(obs).distribution
    torch.testing.assert_close(made["scores"], (normal.mean + normal.stddev).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("ppo-discrete", "value", lambda model, obs: model.policy.predict_values(obs)[:, 0]),
        ("dqn", "q", lambda model, obs: model.q_net(obs)),
        ("qrdqn", "quantiles", lambda model, obs: model.quantile_net(obs)),
        ("qrdqn", "q", lambda model, obs: model.quantile_net(obs).mean(1)),
    ],
)
def test_extra_outputs_are_the_models_own(name, output, expected, tmp_path):
    model = model_of(name)
    made, obs = observed(model, tmp_path, StepOptions(outputs=(output,)))
    torch.testing.assert_close(made[output], expected(model, obs).detach(), rtol=1e-4, atol=1e-4)


def test_dqn_samples_with_its_saved_exploration_rate(tmp_path):
    model = model_of("dqn")
    model.exploration_rate = 0.125
    rule = policyport.import_policy(save(model, tmp_path)).network.action_rule()
    assert (rule.sampling, rule.epsilon) == ("epsilon_greedy", 0.125)


def test_actions_count_from_zero_whatever_the_space_starts_at(tmp_path):
    model = trained(PPO, "MlpPolicy", noise_env(VECTOR, spaces.Discrete(4, start=-1)))
    policy = policyport.import_policy(save(model, tmp_path))
    assert_acts_as(eager_agent(policy), model)
    assert any("count from 0" in note for note in policy.source.left_to_caller)
