"""How a backend serves `agent.act` itself, without a line of Python in between."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import c_bool
from typing import Any, NamedTuple, NoReturn

from policyport.contract.ports import Array
from policyport.runtime.binding import Binding


class AgentHooks(NamedTuple):
    """What a shortcut leaves to the agent, so that each rule and message exists once."""

    # Takes every call that the shortcut does not know to be well formed.
    act: Callable[..., Any]
    raise_non_finite: Callable[[], NoReturn]
    draw_noise: Callable[[], None]
    hybrid_action: Callable[[], Any]
    # Set by whichever of the two completes a step.
    holds_memory: c_bool


class Shortcut(ABC):
    # Behaves as `Agent.act` does, and stays valid as long as it is referred to.
    act: Callable[..., Any]

    @abstractmethod
    def follow(self, binding: Binding, batched: bool, action: Array) -> None:
        """The agent now steps in `binding`, and returns copies of `action`."""
