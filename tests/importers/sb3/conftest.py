import pytest
from stable_baselines3 import PPO

from tests.importers.sb3.runs import noise_env, normalized, trained


@pytest.fixture(scope="session")
def normalized_ppo():
    return trained(PPO, "MlpPolicy", normalized(noise_env()))


@pytest.fixture(scope="session")
def plain_ppo():
    return trained(PPO, "MlpPolicy", noise_env())
