"""What the deployable step asks of a network, whether it is a family or an imported model."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.models.step.views import View


class Statistics(NamedTuple):
    """What a normaliser expects of the flattened observation. The check draws its inputs from it."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    clip: float | None


class Network(nn.Module):
    """A trainable model that can also take one step.

    TorchScript compiles `forward`, `act` and whatever they call. It also tries to compile properties and
    class annotations, so the declarations below are plain methods.
    """

    def __init__(self) -> None:
        super().__init__()
        # The catalogue name and JSON options that build this network again. None if it is not a family.
        self.recipe: tuple[str, dict[str, Any]] | None = None

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        """One step for a batch, changing nothing.

        `inputs` holds the encoded observation columns, each view that acting uses, and `noise`
        [B, noise_size()] when sampling. Views from memory are float, indices included. The result holds:

        - `scores` [B, N]: logits, Q-values, or a continuous mean before `action_rule().activation`;
        - `log_std`, broadcastable to `scores`, if a continuous action can be sampled;
        - `params` [B, P] for a hybrid action, before the activation;
        - the new value of each column that a view reads, such as `state_out_0`;
        - with `extras`, everything in `extra_outputs()`; without, none of the work for it is done;
        - with `extras`, `margin` [B] if the network makes a discrete choice of its own: how far the deciding
          values are from choosing otherwise, so that the check can tell a near-tie from a fault.

        A network that does not act returns its `plain_outputs()` instead of `scores`.
        """
        raise NotImplementedError

    def views(self) -> dict[str, View]:
        """The history that the network reads, by input name."""
        return {}

    def action_rule(self) -> ActionRule:
        return ActionRule()

    def extra_outputs(self) -> tuple[str, ...]:
        """What `--outputs` may name."""
        return ()

    def plain_outputs(self) -> tuple[str, ...]:
        """The output ports of a network that does not act."""
        return ()

    def noise_size(self) -> int:
        """Standard normal values that the network itself needs per row to sample, beyond the action's."""
        return 0

    def statistics(self) -> Statistics | None:
        """The statistics of the `obs` column, if the network normalises it itself."""
        return None
