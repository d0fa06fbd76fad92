"""Recurrent cells whose state is one packed row, written as matrix products and gates.

One step in this form is about twice as fast as nn.LSTM, and exports to operators that every runtime has.
Parameters have torch's names, shapes, gate order and initialisation.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from policyport.contract.errors import InputError

_GATES = {"lstm": 4, "gru": 3, "rnn": 1}


class Cell(nn.Module):
    """x [B, I], state [B, state_size] -> h [B, H], next state. The state is [h, c] for an LSTM, else h."""

    __constants__ = ("kind",)

    def __init__(self, kind: str, input_size: int, hidden_size: int) -> None:
        super().__init__()
        if kind not in _GATES:
            raise InputError(f"Unknown recurrent cell {kind!r}. Use one of: {', '.join(_GATES)}.")
        self.kind, self.input_size, self.hidden_size = kind, input_size, hidden_size
        self.state_size = hidden_size * (2 if kind == "lstm" else 1)
        rows, bound = _GATES[kind] * hidden_size, 1 / math.sqrt(hidden_size)
        self.weight_ih = nn.Parameter(torch.empty(rows, input_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(rows, hidden_size).uniform_(-bound, bound))
        self.bias_ih = nn.Parameter(torch.empty(rows).uniform_(-bound, bound))
        self.bias_hh = nn.Parameter(torch.empty(rows).uniform_(-bound, bound))

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == "lstm":
            h, c = state.chunk(2, 1)
            i, f, g, o = self._gates(x, h).chunk(4, 1)
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
            return h, torch.cat([h, c], 1)
        h = self._gru(x, state) if self.kind == "gru" else torch.tanh(self._gates(x, state))
        return h, h

    def _gates(self, x: Tensor, h: Tensor) -> Tensor:
        from_input = functional.linear(x, self.weight_ih, self.bias_ih + self.bias_hh)
        return torch.addmm(from_input, h, self.weight_hh.t())

    def _gru(self, x: Tensor, h: Tensor) -> Tensor:
        sizes = [2 * self.hidden_size, self.hidden_size]
        x_gates, x_new = functional.linear(x, self.weight_ih, self.bias_ih).split(sizes, 1)
        h_gates, h_new = functional.linear(h, self.weight_hh, self.bias_hh).split(sizes, 1)
        reset, update = torch.sigmoid(x_gates + h_gates).chunk(2, 1)
        new = torch.tanh(x_new + reset * h_new)
        return new + update * (h - new)


class Recurrent(nn.Module):
    """Stacked cells. The state is each layer's in turn; torch's `weight_ih_l{n}` is `cells.{n}.weight_ih`."""

    __constants__ = ("layers",)

    def __init__(self, kind: str, input_size: int, hidden_size: int, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.kind, self.input_size, self.hidden_size = kind, input_size, hidden_size
        self.layers, self.dropout = layers, float(dropout)
        cells = [Cell(kind, hidden_size if layer else input_size, hidden_size) for layer in range(layers)]
        self.cells: Any = nn.ModuleList(cells)  # ModuleList does not carry the type of its items.
        self.state_size = layers * cells[0].state_size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = [state] if self.layers == 1 else list(state.chunk(self.layers, 1))
        next_states: list[Tensor] = []
        for layer, cell in enumerate(self.cells):
            if layer > 0 and self.training:
                x = functional.dropout(x, self.dropout)
            x, next_state = cell(x, states[layer])
            next_states.append(next_state)
        return x, next_states[0] if self.layers == 1 else torch.cat(next_states, 1)

    def unroll(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """x [T, B, I] -> the output at each step [T, B, H], and the last state. No state means zeros."""
        current = x.new_zeros(x.size(1), self.state_size) if state is None else state
        if self.kind == "lstm" and not x.is_cuda:
            return self._fused_lstm(x, current)
        outputs: list[Tensor] = []
        for step in x.unbind(0):
            output, current = self.forward(step, current)
            outputs.append(output)
        return torch.stack(outputs), current

    def _fused_lstm(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """nn.LSTM's kernel trains several times faster than single steps. cuDNN's wants one block of weights."""
        weights: list[Tensor] = []
        for cell in self.cells:
            weights += [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
        start = [part.contiguous() for part in self.unpack(state).values()]
        y, h, c = torch.lstm(x, start, weights, True, self.layers, self.dropout, self.training, False, False)
        return y, torch.cat([h, c], 2).transpose(0, 1).flatten(1)

    def pack(self, h: Tensor | None, c: Tensor | None) -> Tensor | None:
        """The state row for torch's h and c, each [layers, B, H] or, for one layer, [B, H]."""
        if (c is not None) != (h is not None and self.kind == "lstm"):
            raise ValueError("An LSTM takes both h and c, or neither. Any other cell takes h alone.")
        if h is None:
            return None
        parts = h if c is None else torch.cat([h, c], -1)
        return parts.reshape(self.layers, parts.size(-2), parts.size(-1)).transpose(0, 1).flatten(1)

    def unpack(self, state: Tensor) -> dict[str, Tensor]:
        """`h`, and an LSTM's `c`, each [layers, B, H]."""
        parts = state.unflatten(1, [self.layers, -1]).transpose(0, 1)
        if self.kind != "lstm":
            return {"h": parts}
        h, c = parts.chunk(2, 2)
        return {"h": h, "c": c}
