"""Environments for the test policies."""

import gymnasium
import numpy as np


class Doors(gymnasium.Env):
    """For `masked_lstm`. Episodes last 2 to 6 steps and pay the action's index. The last mask allows nothing."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 7))
        return self._observe()

    def step(self, action):
        assert self.mask[action]
        self.left -= 1
        obs, info = self._observe()
        ends_badly = bool(obs[0] > -2)
        return obs, float(action), not self.left and ends_badly, not self.left and not ends_badly, info

    def _observe(self):
        self.mask = (self.np_random.permutation(5) < 3) & (self.left > 0)
        obs = np.linspace(-2, 3, 4) + np.geomspace(0.02, 5, 4) * self.np_random.normal(size=4)
        return obs.astype(np.float32), {"action_mask": self.mask}


def doors(mode, count=3):
    return gymnasium.vector.SyncVectorEnv([Doors] * count, autoreset_mode=mode)


def alone(agent, seed, episodes):
    """Each step of one environment as (reward, the agent's memory), by episode, from the plainest loop there is."""
    env, played = Doors(), []
    for episode in range(episodes):
        (obs, info), done = env.reset(seed=None if episode else seed), False
        agent.reset()
        played.append([])
        while not done:
            obs, reward, terminated, truncated, info = env.step(int(agent.act(obs, mask=info["action_mask"])))
            played[-1].append((reward, agent.state[0]))
            done = terminated or truncated
    return played
