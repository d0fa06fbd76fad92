"""The LSTM, GRU and RNN operators, unrolled over their fixed number of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyport.native.errors import UnsupportedGraph
from policyport.native.expressions import FLOAT32, Array, Expr, apply
from policyport.native.lowering.elementwise import FORMULAS
from policyport.native.lowering.layout import concat, split
from policyport.native.lowering.tensor import Tensor
from policyport.native.lowering.trace import Trace

MAX_STEPS = 64


@dataclass(frozen=True)
class Cell:
    """One direction's parameters, with the gates in ONNX's order along the first axis."""

    trace: Trace
    input_weights: Array
    hidden_weights: Array
    input_bias: Array
    hidden_bias: Array

    def from_input(self, x: Tensor, gates: slice = slice(None)) -> Tensor:
        return self.trace.dense(x, self.input_weights[gates].T, self.input_bias[gates])

    def from_hidden(self, h: Tensor, gates: slice = slice(None)) -> Tensor:
        return self.trace.dense(h, self.hidden_weights[gates].T, self.hidden_bias[gates])

    def from_both(self, x: Tensor, h: Tensor, gates: slice = slice(None)) -> Tensor:
        return self.trace.map(FORMULAS["Add"], self.from_input(x, gates), self.from_hidden(h, gates))


Step = Callable[..., list[Tensor]]


def _sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def _tanh(x: Expr) -> Expr:
    return apply("tanh", x)


def _lstm_step(cell: Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    trace = cell.trace
    write, read, keep, candidate = split(trace, cell.from_both(x, h), axis=1, num_outputs=4)
    c = trace.map(lambda f, old, i, g: _sigmoid(f) * old + _sigmoid(i) * _tanh(g), keep, c, write, candidate)
    return [trace.map(lambda o, new: _sigmoid(o) * _tanh(new), read, c), c]


def _gru_step(cell: Cell, x: Tensor, h: Tensor, *, linear_before_reset: int) -> list[Tensor]:
    trace, boundary = cell.trace, 2 * h.shape[1]
    gates = trace.map(_sigmoid, cell.from_both(x, h, slice(boundary)))
    update, reset = split(trace, gates, axis=1, num_outputs=2)
    last = slice(boundary, None)
    if linear_before_reset:
        memory = trace.map(FORMULAS["Mul"], reset, cell.from_hidden(h, last))
    else:
        memory = cell.from_hidden(trace.map(FORMULAS["Mul"], reset, h), last)
    candidate = trace.map(lambda a, b: _tanh(a + b), cell.from_input(x, last), memory)
    return [trace.map(lambda z, new, old: (1 - z) * new + z * old, update, candidate, h)]


def _unroll(
    trace: Trace,
    step: Step,
    operands: Sequence[Tensor | None],
    state_count: int,
    *,
    hidden_size: int,
    direction: str = "forward",
    layout: int = 0,
) -> list[Tensor]:
    given = [*operands, *[None] * (8 - len(operands))]
    x, w, r, bias, lengths, *rest = given
    assert x and w and r
    if direction != "forward" or layout or lengths or any(rest[state_count:]):
        raise UnsupportedGraph("only forward, time-major cells without peepholes or sequence lengths are supported")
    if x.dtype != FLOAT32 or x.shape[x.axis(0)] > MAX_STEPS:
        raise UnsupportedGraph(f"only float32 and up to {MAX_STEPS} steps are supported")
    biases = np.zeros(2 * w.shape[1], FLOAT32) if bias is None else bias.value[0]
    cell = Cell(trace, w.value[0], r.value[0], *np.split(biases, 2))
    zeros = Tensor.constant(np.zeros((), FLOAT32)).broadcast((x.shape[1], hidden_size))
    states = [state.sliced(0, 0) if state else zeros for state in rest[:state_count]]
    outputs = []
    for time in range(x.shape[0]):
        states = step(cell, x.sliced(0, time), *states)
        outputs.append(states[0].with_axis(0).with_axis(0))
    return [concat(trace, *outputs, axis=0), *(state.with_axis(0) for state in states)]


def _require_activations(found: Sequence[str] | None, *usual: str) -> None:
    if found is not None and tuple(found) != usual:
        raise UnsupportedGraph(f"the activations {', '.join(found)} are not supported")


def lstm(
    trace: Trace,
    *operands: Tensor | None,
    activations: Sequence[str] | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    _require_activations(activations, "Sigmoid", "Tanh", "Tanh")
    if input_forget:
        raise UnsupportedGraph("coupled input and forget gates are not supported")
    return _unroll(trace, _lstm_step, operands, 2, **attributes)


def gru(
    trace: Trace,
    *operands: Tensor | None,
    activations: Sequence[str] | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    _require_activations(activations, "Sigmoid", "Tanh")

    def step(cell: Cell, x: Tensor, h: Tensor) -> list[Tensor]:
        return _gru_step(cell, x, h, linear_before_reset=linear_before_reset)

    return _unroll(trace, step, operands, 1, **attributes)


def rnn(
    trace: Trace,
    *operands: Tensor | None,
    activations: Sequence[str] = ("Tanh",),
    **attributes: Any,
) -> list[Tensor]:
    if activations[0] != "Relu":
        _require_activations(activations[:1], "Tanh")

    def step(cell: Cell, x: Tensor, h: Tensor) -> list[Tensor]:
        return [trace.map(FORMULAS[activations[0]], cell.from_both(x, h))]

    return _unroll(trace, step, operands, 1, **attributes)
