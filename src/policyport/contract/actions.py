"""How a network's scores become the action that the environment takes. The manifest records it."""

from typing import Literal

from policyport.contract.record import Record


class ActionRule(Record):
    """A continuous action is clip(rescale(squash(activation(scores) + std * noise))), within the bounds."""

    # Applied to the scores (or a hybrid action's parameters) to give the mean.
    activation: str = "identity"
    # tanh after the noise, as in SAC.
    squash: bool = False
    # Map [-1, 1] onto the bounds. Unbounded elements stay as they are.
    rescale: bool = False
    # The continuous action that `state` remembers: before rescaling and clipping, or as the environment got it.
    feedback: Literal["raw", "ready"] = "raw"
    # What sampling draws from: a softmax or Gaussian, an epsilon-greedy choice, or nothing.
    sampling: Literal["distribution", "epsilon_greedy", "none"] = "distribution"
    epsilon: float = 0.05
    # MultiBinary scores come as one logit per bit, unless the network gives a pair for each.
    paired_bits: bool = False


class StepOptions(Record):
    """The choices made at export."""

    sample: bool = False
    mask: bool = False
    outputs: tuple[str, ...] = ()
