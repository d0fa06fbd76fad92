"""The environments that the example policies solve."""

import gymnasium as gym
import numpy as np


def cartpole():
    return gym.make("CartPole-v1")


def pendulum():
    return gym.make("Pendulum-v1")


def blind_cartpole():
    """Only the cart's position and the pole's angle are seen. The speeds have to be remembered."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(cartpole(), lambda obs: obs[[0, 2]], space)


def many(task, count):
    return gym.vector.SyncVectorEnv([task] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
