"""Which family a XuanCe state_dict belongs to, and the sizes that its weights show."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

# The start of a key that only these families have. The first that fits decides.
_MARKS = {
    "eval_Qhead.rnn_layer.": ("drqn",),
    "eval_Qhead.a_model.": ("dueling_dqn",),
    "eval_Qhead.model.": ("dqn", "noisy_dqn"),
    "supports": ("c51",),
    "eval_Zhead.model.": ("qr_dqn", "c51"),
    "target_critic_A.model.": ("td3",),
    "target_actor.model.": ("ddpg",),
    "qnetwork.0.model.": ("spdqn",),
    "conactor.model.": ("pdqn", "mpdqn"),
}


class Layers:
    def __init__(self, saved: Mapping[Any, Any]) -> None:
        # Distributed training wraps each part.
        self.saved = {re.sub(r"(^|\.)module\.", r"\1", str(key)): value for key, value in saved.items()}

    def families(self) -> tuple[str, ...]:
        """Those that the keys allow."""
        return next((x for mark, x in _MARKS.items() if any(key.startswith(mark) for key in self.saved)), ())

    def shapes(self, stack: str) -> list[tuple[int, ...]]:
        """Of the weights of a Sequential, in order."""
        found = ((re.fullmatch(rf"{re.escape(stack)}\.(\d{{1,4}})\.weight", key), x) for key, x in self.saved.items())
        numbered = {int(match[1]): tuple(x.shape) for match, x in found if match and isinstance(x, Tensor)}
        return [numbered[index] for index in sorted(numbered)]

    def linears(self, stack: str) -> list[tuple[int, ...]]:
        return [shape for shape in self.shapes(stack) if len(shape) == 2]

    def hidden(self, stack: str) -> list[int]:
        return [shape[0] for shape in self.linears(stack)[:-1]]

    def norm(self, stack: str) -> str | None:
        if any(key.startswith(f"{stack}.") and key.endswith(".running_mean") for key in self.saved):
            return "BatchNorm"
        ranks = {len(shape) for shape in self.shapes(stack)}
        if ranks == {1, 4}:
            return "GroupNorm"
        return "LayerNorm" if ranks & {1, 3} else None
