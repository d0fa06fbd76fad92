"""Writes an LSTM, GRU or RNN operator out as matrix products and gates, for runtimes that lack them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from policyport.contract.ports import Array
from policyport.export.onnx_passes.rules import Builder, Replacement, constant, is_set, operand, optional, size_along

# A policy takes one step a call; a few read a short window.
MAX_STEPS = 64
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_PLAIN_ACTIVATIONS = {"Sigmoid", "Tanh", "Relu"}
# The operators' inputs after the sequence.
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(1, 8)
_ALL = slice(None)


@dataclass(frozen=True)
class _Cell:
    """One step. Each method takes x and the state, which is (h,) or (h, c), and returns the next state."""

    build: Builder
    # Of the input, then of the state. The gates are blocks of rows.
    weights: tuple[Array, Array]
    biases: Array
    activations: list[str]
    hidden: int
    linear_before_reset: bool

    def rnn(self, x: ir.Value, h: ir.Value) -> list[ir.Value]:
        return [self.build(self.activations[0], self._gates(x, h, _ALL))]

    def gru(self, x: ir.Value, h: ir.Value) -> list[ir.Value]:
        build, last = self.build, slice(2 * self.hidden, None)
        gates = build(self.activations[0], self._gates(x, h, slice(2 * self.hidden)))
        update, reset = build.split(gates, [self.hidden] * 2, 1)
        if self.linear_before_reset:
            new = build("Add", self._product(x, 0, last), build("Mul", reset, self._product(h, 1, last)))
        else:
            new = self._gates(x, build("Mul", reset, h), last)
        new = build(self.activations[1], new)
        return [build("Add", new, build("Mul", update, build("Sub", h, new)))]

    def lstm(self, x: ir.Value, h: ir.Value, c: ir.Value) -> list[ir.Value]:
        build = self.build
        gates, new = build.split(self._gates(x, h, _ALL), [3 * self.hidden, self.hidden], 1)
        admit, show, keep = build.split(build(self.activations[0], gates), [self.hidden] * 3, 1)
        c = build("Add", build("Mul", keep, c), build("Mul", admit, build(self.activations[1], new)))
        return [build("Mul", show, build(self.activations[2], c)), c]

    def _gates(self, x: ir.Value, h: ir.Value, rows: slice) -> ir.Value:
        return self.build("Add", self._product(x, 0, rows), self._product(h, 1, rows))

    def _product(self, value: ir.Value, side: int, rows: slice) -> ir.Value:
        matrix, bias = self.build.array(self.weights[side][rows]), self.build.array(self.biases[side, rows])
        return self.build("Gemm", value, matrix, bias, transB=1)


def unroll(node: ir.Node, build: Builder) -> Replacement:
    """For a forward layer with constant weights, over a fixed number of steps."""
    cell, steps = _plain_cell(node, build), size_along(node.inputs[0], 0)
    if cell is None or steps is None or not 0 < steps <= MAX_STEPS:
        return None
    first_axis, zeros = build.ints([0]), build.array(np.zeros((1, cell.hidden), cell.biases.dtype))
    given = (_INITIAL_H, _INITIAL_C) if node.op_type == "LSTM" else (_INITIAL_H,)
    state = [zeros if optional(node, i) is None else build("Squeeze", node.inputs[i], first_axis) for i in given]
    advance, outputs = getattr(cell, node.op_type.lower()), []
    for step in range(steps):
        state = advance(build("Gather", operand(node), build.ints(step), axis=0), *state)
        outputs.append(build("Unsqueeze", state[0], build.ints([0, 1])))
    return [build("Concat", *outputs, axis=0), *(build("Unsqueeze", part, first_axis) for part in state)]


def _plain_cell(node: ir.Node, build: Builder) -> _Cell | None:
    """None if the layer has an option that policies do not use."""
    attributes = node.attributes
    activations = list(attributes.get_strings("activations", _DEFAULT_ACTIVATIONS[node.op_type]))
    if (
        attributes.get_string("direction", "forward") != "forward"
        or "clip" in attributes
        or any(is_set(node, name) for name in ("layout", "input_forget"))
        or any(optional(node, index) is not None for index in (_LENGTHS, _PEEPHOLES))
        or not set(activations) <= _PLAIN_ACTIVATIONS
    ):
        return None
    weights, recurrent = constant(node.inputs[_WEIGHTS]), constant(node.inputs[_RECURRENT_WEIGHTS])
    if weights is None or recurrent is None:
        return None
    _, rows, hidden = recurrent.shape
    biases = np.zeros(2 * rows, weights.dtype) if optional(node, _BIASES) is None else constant(node.inputs[_BIASES])
    if biases is None:
        return None
    linear_before_reset = is_set(node, "linear_before_reset")
    return _Cell(build, (weights[0], recurrent[0]), biases.reshape(2, rows), activations, hidden, linear_before_reset)
