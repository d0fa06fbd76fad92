"""Layers that let a chain of imported layers fork and join. Each keeps its constructor's arguments by name."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from policyport.models.blocks.recurrent import Recurrent


class Branches(nn.Module):
    """Each branch reads the input, and their results lie side by side."""

    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class Columns(nn.Module):
    __constants__ = ("start", "stop")

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.stop]


class Residual(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class Bypassed(nn.Module):
    """A recurrent core that reads the first columns. The others pass by, and follow its output."""

    __constants__ = ("width",)

    def __init__(self, core: Recurrent) -> None:
        super().__init__()
        self.core, self.width, self.state_size = core, core.input_size, core.state_size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = self.core(x[:, : self.width], state)
        return torch.cat([y, x[:, self.width :]], 1), state


class Log(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.log(x)


class Share(nn.Module):
    """(a + 1) / (a + b + 2) for the two halves of a row: the mean of Beta(a + 1, b + 1)."""

    def forward(self, x: Tensor) -> Tensor:
        a, b = (x + 1).chunk(2, 1)
        return a / (a + b)
