"""Writes an LSTM, GRU or RNN operator out as matrix products and gates, for runtimes that lack them."""

import numpy as np
import onnx_ir as ir

from policyport.export.onnx_passes.rules import Builder, Replacement, constant, operand, optional, size_along

# A policy takes one step a call; a few read a short window.
MAX_STEPS = 64
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_PLAIN_ACTIVATIONS = {"Sigmoid", "Tanh", "Relu"}


def unroll(node: ir.Node, build: Builder) -> Replacement:
    """For a forward layer with constant weights, over a fixed number of steps."""
    attributes, steps = node.attributes, size_along(node.inputs[0], 0)
    activations = list(attributes.get_strings("activations", _DEFAULT_ACTIVATIONS[node.op_type]))
    weights, recurrent = constant(node.inputs[1]), constant(node.inputs[2])
    unusual = attributes.get_string("direction", "forward") != "forward" or attributes.get_int("layout", 0)
    if unusual or "clip" in attributes or optional(node, 4) is not None or not set(activations) <= _PLAIN_ACTIVATIONS:
        return None
    if attributes.get_int("input_forget", 0) or optional(node, 7) is not None:
        return None
    if weights is None or recurrent is None or steps is None or not 0 < steps <= MAX_STEPS:
        return None
    _, rows, hidden = recurrent.shape
    biases = np.zeros(2 * rows, weights.dtype) if optional(node, 3) is None else constant(node.inputs[3])
    if biases is None:
        return None

    def product(x: ir.Value, side: int, part: slice) -> ir.Value:
        """Some rows of the input's weights (side 0) or the state's (side 1), with their bias."""
        matrix, bias = (weights, recurrent)[side][0, part], biases.reshape(2, rows)[side, part]
        return build("Gemm", x, build.array(matrix), build.array(bias), transB=1)

    def gate(activation: str, x: ir.Value, h: ir.Value, part: slice) -> ir.Value:
        return build(activation, build("Add", product(x, 0, part), product(h, 1, part)))

    def gru(x: ir.Value, h: ir.Value) -> ir.Value:
        gates, last = slice(2 * hidden), slice(2 * hidden, None)
        update, reset = build.split(gate(activations[0], x, h, gates), [hidden, hidden], 1)
        if attributes.get_int("linear_before_reset", 0):
            new = build(activations[1], build("Add", product(x, 0, last), build("Mul", reset, product(h, 1, last))))
        else:
            new = gate(activations[1], x, build("Mul", reset, h), last)
        return build("Add", new, build("Mul", update, build("Sub", h, new)))

    def lstm(x: ir.Value, h: ir.Value, c: ir.Value) -> tuple[ir.Value, ir.Value]:
        gates = build("Add", product(x, 0, slice(None)), product(h, 1, slice(None)))
        opened, new = build.split(gates, [3 * hidden, hidden], 1)
        admit, show, keep = build.split(build(activations[0], opened), [hidden] * 3, 1)
        c = build("Add", build("Mul", keep, c), build("Mul", admit, build(activations[1], new)))
        return build("Mul", show, build(activations[2], c)), c

    first_axis, zeros = build.ints([0]), build.array(np.zeros((1, hidden), weights.dtype))
    h, c = (zeros if optional(node, i) is None else build("Squeeze", node.inputs[i], first_axis) for i in (5, 6))
    states = []
    for step in range(steps):
        x = build("Gather", operand(node), build.ints(step), axis=0)
        if node.op_type == "LSTM":
            h, c = lstm(x, h, c)
        else:
            h = gru(x, h) if node.op_type == "GRU" else gate(activations[0], x, h, slice(None))
        states.append(build("Unsqueeze", h, build.ints([0, 1])))
    last = [h, c] if node.op_type == "LSTM" else [h]
    return [build("Concat", *states, axis=0), *(build("Unsqueeze", x, first_axis) for x in last)]
