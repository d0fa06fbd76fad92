"""Policy-like graphs of random shape, in sizes that fill no vector or tile evenly."""

import math

import numpy as np
from onnx import TensorProto

from tests.native.graphs import Graph

ACTIVATIONS = ["Relu", "Relu", "Relu", "Tanh", "Elu", "Sigmoid", "LeakyRelu", "Softplus"]


class RandomGraph(Graph):
    """Each method takes and returns a value with its width."""

    def __init__(self, seed):
        super().__init__(seed)
        sources = [self._pick(self._vector, self._vector, self._image, self._double, self._index) for _ in range(2)]
        values = [source(f"x{n}") for n, source in enumerate(sources)]
        values.append(self._joined(*values))
        layers = [self._dense] * 4 + [self._sum, self._gate, self._joined, self._part, self._norm, self._blocks]
        for _ in range(self._between(2, 7)):
            values.append(self._pick(*layers)(values[-1], self._pick(*values)))
        values.append(self._dense(values[-1], None, self._between(1, 13)))
        self.results = [values[-1][0], self._pick(*values[2:])[0]]

    def _pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def _width(self):
        return self._pick(self._between(1, 20), self._between(21, 140), self._between(141, 320), 32, 64)

    def _activated(self, x):
        return getattr(self, self._pick(*ACTIVATIONS))(x)

    def _vector(self, name):
        width = self._width()
        return self.Clip(self.Div(self.input(name, width), 0.5 + self.weights(width) ** 2), -2.0, 2.0), width

    def _double(self, name):
        width = self._between(1, 40)
        centred = self.Sub(self.input(name, width, dtype="float64"), self.random.normal(size=width))
        return self.Cast(centred, to=TensorProto.FLOAT), width

    def _index(self, name):
        code = self.Equal(self.Unsqueeze(self.input(name, dtype="int64"), [1]), np.arange(3))
        flags = self.input(f"{name}_flags", 6, dtype="bool")
        return self.Cast(self.Concat(code, flags, axis=1), to=TensorProto.FLOAT), 9

    def _image(self, name):
        channels, sizes = self._pick(1, 3, 4, 16), np.array([self._between(8, 21), self._between(8, 21)])
        last = self._pick(False, True)
        x = self.input(name, *([*sizes.tolist(), channels] if last else [channels, *sizes.tolist()]), dtype="uint8")
        x = self.Div(self.Cast(x, to=TensorProto.FLOAT), 255.0)
        x = self.Transpose(x, perm=[0, 3, 1, 2]) if last else x
        for _ in range(self._between(1, 2)):
            filters, stride, pad = self._pick(self._between(1, 40), 32, 67), self._between(1, 2), self._between(0, 1)
            taps = min(self._between(1, 4), *sizes.tolist())
            weights = self.weights(filters, channels, taps, taps, scale=(channels * taps**2) ** -0.5)
            x = self._activated(self.Conv(x, weights, self.weights(filters), strides=[stride] * 2, pads=[pad] * 4))
            channels, sizes = filters, (sizes + 2 * pad - taps) // stride + 1
        if sizes.min() > 3:
            x, sizes = self.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), sizes // 2
        return self.Flatten(x), channels * math.prod(sizes.tolist())

    def _dense(self, value, _, width=None):
        width = width or self._width()
        x = self.linear(*value, width)
        return self._pick(self.Identity, self._activated, self._activated)(x), width

    def _sum(self, value, other):
        width = self._width()
        return self._activated(self.linear(*value, width, onto=self.linear(*other, width))), width

    def _gate(self, value, other):
        x, width = value
        return self.Add(x, self.Mul(self.Sigmoid(self.linear(*other, width)), self.Tanh(x))), width

    def _joined(self, value, other):
        return self.Concat(value[0], other[0], axis=1), value[1] + other[1]

    def _part(self, value, _):
        x, width = value
        start, step = self._between(0, width - 1), self._pick(1, 1, 2, -1)
        kept = range(start, width if step > 0 else -1, step)
        return self.Slice(x, [start], [int(np.sign(step)) * 10**6], [1], [step]), len(kept)

    def _norm(self, value, _):
        x, width = value
        return self.LayerNormalization(x, self.weights(width), self.weights(width), epsilon=0.01), width

    def _blocks(self, value, _):
        """As a distributional head does."""
        count, atoms, axis = self._between(1, 7), self._between(2, 51), self._between(1, 2)
        x = self.Softmax(self.Reshape(self.linear(*value, count * atoms), [-1, count, atoms]), axis=axis)
        return self.ReduceSum(self.Mul(x, self.weights(atoms)), [axis], keepdims=0), (atoms, count)[axis - 1]
