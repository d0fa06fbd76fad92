"""Live Stable-Baselines3 models, with code of their own."""

import gymnasium
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import policyport
from policyport import InputError, import_policy
from tests.importers.sb3.runs import (
    CHOICES,
    IMAGE,
    ROWS,
    VECTOR,
    Noise,
    assert_acts_as,
    eager_agent,
    noise_env,
    normalized,
    save,
    trained,
)


class Residual(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.embed, self.block = nn.Linear(space.shape[0], 8), nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.mixing = torch.eye(8).roll(1, 0)

    def forward(self, obs):
        x = self.embed(obs.float())
        return x + self.block(x) @ self.mixing


class Camera(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4 + 3 + 5)
        self.conv = nn.Conv2d(3, 4, 5, 4)

    def forward(self, obs):
        return torch.cat([self.conv(obs["camera"]).amax((2, 3)), obs["mode"].flatten(1), obs["pose"]], 1)


class Towers(nn.Module):
    latent_dim_pi = latent_dim_vf = 6

    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(5, 6), nn.Linear(5, 6)

    def forward(self, x):
        return self.forward_actor(x), self.forward_critic(x)

    def forward_actor(self, x):
        return self.actor(x).sin()

    def forward_critic(self, x):
        return self.critic(x)


class TowerPolicy(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Towers()


class Backwards(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


class Cube(nn.Module):
    def forward(self, x):
        return x.tanh() ** 3


RESIDUAL = {"features_extractor_class": Residual, "net_arch": [8]}
OWN = {
    "ppo extractor": lambda: trained(PPO, "MlpPolicy", normalized(noise_env()), policy_kwargs=dict(RESIDUAL)),
    "sac extractor": lambda: trained(SAC, "MlpPolicy", normalized(noise_env()), policy_kwargs=dict(RESIDUAL)),
    "dqn extractor": lambda: trained(DQN, "MlpPolicy", noise_env(VECTOR, CHOICES), policy_kwargs=dict(RESIDUAL)),
    "lstm extractor": lambda: trained(
        RecurrentPPO, "MlpLstmPolicy", noise_env(), policy_kwargs=RESIDUAL | {"lstm_hidden_size": 8}
    ),
    "dict extractor": lambda: trained(
        PPO,
        "MultiInputPolicy",
        normalized(noise_env(spaces.Dict(camera=IMAGE, mode=spaces.Discrete(3), pose=VECTOR)), norm_obs_keys=["pose"]),
        policy_kwargs={"features_extractor_class": Camera},
    ),
    "hidden layers": lambda: trained(PPO, TowerPolicy, noise_env()),
    "activation": lambda: trained(PPO, "MlpPolicy", noise_env(), policy_kwargs={"activation_fn": Cube}),
}


@pytest.mark.parametrize("name", OWN)
def test_own_modules_act_as_predict(name):
    model = OWN[name]()
    assert_acts_as(eager_agent(import_policy(model)), model)


@pytest.mark.parametrize("name", ["ppo extractor", "dict extractor"])
def test_own_modules_export_without_an_eager_format(name, tmp_path):
    model = OWN[name]()
    exported = policyport.export_policy(import_policy(model), tmp_path)
    assert set(exported.bundle.formats) == {"torchscript", "pt2", "onnx"}
    for backend in ("torchscript", "onnx"):
        assert_acts_as(policyport.load_agent(tmp_path, backend), model)


def test_the_model_keeps_its_weights_and_mode_and_the_policy_is_a_snapshot():
    model = OWN["ppo extractor"]()
    model.policy.train()
    before = {name: value.clone() for name, value in model.policy.state_dict().items()}
    stream, policy = torch.get_rng_state(), import_policy(model)
    assert all(layer.training for layer in model.policy.modules())
    assert torch.get_rng_state().equal(stream)
    torch.testing.assert_close(model.policy.state_dict(), before, rtol=0, atol=0)
    theirs = {value.data_ptr() for value in model.policy.state_dict().values()}
    assert not theirs & {value.data_ptr() for value in policy.state_dict().values()}


def test_a_subclass_that_acts_otherwise_is_refused():
    with pytest.raises(InputError, match="Backwards does not act as the class that it derives from"):
        import_policy(trained(PPO, Backwards, noise_env()))


def test_a_model_loaded_without_its_environment_needs_its_statistics(tmp_path):
    model = trained(PPO, "MlpPolicy", normalized(noise_env()))
    loaded = PPO.load(save(model, tmp_path), device="cpu")
    with pytest.raises(InputError, match="loaded without it"):
        import_policy(loaded)
    for options in ({"normalizer": tmp_path / "vecnormalize.pkl"}, {"normalizer": model.env}, {"env": model.env}):
        assert_acts_as(eager_agent(import_policy(loaded, **options)), model, steps=2)
    assert_acts_as(eager_agent(import_policy(loaded.policy, env=model.env)), model, steps=2)


def test_a_bare_policy_imports_too():
    model = trained(PPO, "MlpPolicy", noise_env())
    assert_acts_as(eager_agent(import_policy(model.policy)), model, steps=2)


def test_a_normaliser_with_its_own_arithmetic_is_refused():
    class Halving(VecNormalize):
        def normalize_obs(self, obs):
            return super().normalize_obs(obs) / 2

    with pytest.raises(InputError, match="Halving normalises in a way of its own"):
        import_policy(PPO("MlpPolicy", Halving(noise_env())))


def test_wrappers_are_named_and_a_stack_of_normalised_frames_moves_inside():
    def timed():
        return TimeFeatureWrapper(gymnasium.wrappers.TimeLimit(Noise(), 50), 50)

    model = trained(PPO, "MlpPolicy", VecFrameStack(normalized(DummyVecEnv([timed] * ROWS)), 2))
    policy = import_policy(model)
    assert policy.source.left_to_caller == ("the environment wrapper TimeFeatureWrapper (from the environment)",)
    assert_acts_as(eager_agent(policy), model)
