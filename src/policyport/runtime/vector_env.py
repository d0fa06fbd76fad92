"""An agent in a gymnasium vector environment, with each row's memory cleared at the right step."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.ports import Array
from policyport.runtime.agent import Agent

_MODES = ("NextStep", "SameStep", "Disabled")


class Transition(NamedTuple):
    """One step of every row."""

    obs: Any
    action: Any
    reward: Array
    # True where `obs` started an episode, and where the step ended one.
    first: Array
    done: Array
    # True where the environment ignored the action and only reset, as in next-step mode after an episode ends.
    idle: Array


class VectorAgent:
    """Call `act`, step the environment, then call `observe`; or let `rollout` do all three.

    In next-step mode a finished row shows its final observation once more. Clearing memory when the episode
    ends would carry that observation into the next one, so here it is cleared a step later.
    """

    def __init__(self, agent: Agent, envs: Any) -> None:
        mode = getattr(envs, "metadata", {}).get("autoreset_mode")
        self.agent, self.envs, self.mode = agent, envs, getattr(mode, "value", mode)
        if self.mode not in _MODES:
            raise InputError(
                f"This {type(envs).__name__} does not say when it resets. Pass a gymnasium vector environment "
                "whose metadata['autoreset_mode'] is an AutoresetMode."
            )
        self.reset()

    def reset(self) -> None:
        """Call this after resetting the whole environment."""
        self.agent.reset()
        self._first = np.ones(self.envs.num_envs, np.bool_)
        self._idle = np.zeros(self.envs.num_envs, np.bool_)
        self._reward: Array | None = None

    def act(self, obs: Any, mask: Any = None) -> Any:
        if mask is not None and self._idle.any():
            mask = np.array(mask)
            mask[self._idle] = True  # A final observation often allows no action.
        return self.agent.act(obs, reward=self._reward, mask=mask)

    def observe(self, reward: Any, terminated: Any, truncated: Any) -> None:
        """Pass what `envs.step` returned. With autoreset disabled, reset the finished rows before the next `act`."""
        done = np.logical_or(terminated, truncated)
        self._first, self._idle = (self._idle, done) if self.mode == "NextStep" else (done, self._idle)
        self._reward = np.array(reward)
        self.agent.reset(self._first)

    def rollout(self, seed: int | None = None) -> Iterator[Transition]:
        """Reset the environment and act without end. A masked policy reads `info["action_mask"]`."""
        obs, info = self.envs.reset(seed=seed)
        self.reset()
        mask = self._mask(info)
        while True:
            first, idle, action = self._first, self._idle, self.act(obs, mask)
            after, reward, terminated, truncated, info = self.envs.step(action)
            self.observe(reward, terminated, truncated)
            done, mask = np.logical_or(terminated, truncated), self._mask(info)
            yield Transition(obs, action, np.array(reward), first, done, idle)
            obs = after
            if self.mode == "Disabled" and done.any():
                obs, info = self.envs.reset(options={"reset_mask": done})
                if mask is not None:
                    mask = np.where(done[:, None], self._mask(info), mask)

    def _mask(self, info: Mapping[str, Any]) -> Any:
        if self.agent.spec.input("mask") is None:
            return None
        if "action_mask" not in info:
            raise InputError(
                "This policy takes an action mask, and the environment's info has no 'action_mask'. "
                "Wrap the environment so that reset and step both put one there."
            )
        return info["action_mask"]
