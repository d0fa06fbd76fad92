"""Hand-built ONNX graphs, and independent answers for them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from policyport.contract import spaces
from policyport.contract.ports import SPEC_KEY, Port, StepSpec
from policyport.native.target import LEVELS, NEON, Target, host_target
from policyport.runtime.native import NativeRunner
from policyport.runtime.onnx import open_session
from policyport.runtime.runner import Placement


class Graph:
    """`graph.Relu(x)` adds a node and returns its output's name. Arrays and lists become constants."""

    def __init__(self, seed=0, opset=18):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.constants, self.inputs = [], [], []

    def input(self, name, *shape, dtype="float32"):
        self.inputs.append(Port(name=name, dtype=dtype, shape=shape))
        return name

    def weights(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def linear(self, x, inputs, outputs, onto=None):
        weights = self.weights(outputs, inputs, scale=inputs**-0.5)
        return self.Gemm(x, weights, onto or self.weights(outputs, scale=0.3), transB=1)

    def mlp(self, x, sizes, activation="Tanh"):
        for n, (inputs, outputs) in enumerate(pairwise(sizes)):
            x = self.linear(getattr(self, activation)(x) if n else x, inputs, outputs)
        return x

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(op, [self._name(x) for x in inputs], names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.float32(operand) if type(operand) is float else np.asarray(operand)
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, **outputs):
        inputs = [
            helper.make_tensor_value_info(p.name, helper.np_dtype_to_tensor_dtype(np.dtype(p.dtype)), ["B", *p.shape])
            for p in self.inputs
        ]
        nodes = self.nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "test", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def feeds(self, batch, scale=1.0):
        def draw(port):
            shape = (batch, *port.shape)
            if port.dtype.startswith("float"):
                return (scale * self.random.standard_normal(shape)).astype(port.dtype)
            return self.random.integers(0, {"uint8": 256, "bool": 2}.get(port.dtype, 3), shape).astype(port.dtype)

        return {port.name: draw(port) for port in self.inputs}

    def step(self, described=None, **outputs):
        """The bytes of a model that carries its ports, as our own files do."""
        model = self.model(**outputs)
        answers = reference(model.SerializeToString(), self.feeds(2))
        ports = {name: Port(name=name, dtype=y.dtype.name, shape=y.shape[1:]) for name, y in answers.items()}
        first = self.inputs[0]
        fields = {"observation_space": spaces.Box(shape=first.shape, dtype=first.dtype), **(described or {})}
        scores = ports.pop("scores", None)
        spec = StepSpec(inputs=self.inputs, outputs=tuple(ports.values()), scores=scores, **fields)
        helper.set_model_props(model, {SPEC_KEY: spec.model_dump_json()})
        return model.SerializeToString()


def reference(model, feeds):
    session = open_session(model)
    return dict(zip([port.name for port in session.get_outputs()], session.run(None, feeds), strict=True))


def in_float64(model, feeds):
    """The answers of ONNX's NumPy evaluator, with every float32 widened."""

    def widened(array):
        return array.astype(np.float64) if array.dtype == np.float32 else array

    wide = onnx.load_from_string(model)
    for constant in wide.graph.initializer:
        constant.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(constant)), constant.name))
    for attribute in (attribute for node in wide.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.DOUBLE
    evaluator = ReferenceEvaluator(wide)
    answers = evaluator.run(None, {name: widened(array) for name, array in feeds.items()})
    return dict(zip(evaluator.output_names, answers, strict=True))


def runnable_targets():
    """This machine, each narrower vector unit that it also has, and Arm's tiles in its own instructions."""
    host = host_target()
    levels = LEVELS["x86_64"].items() if host.triple.startswith("x86_64") else ()
    narrower = [Target(host.triple, cpu, "", unit) for cpu, unit in levels if unit.lanes < host.unit.lanes]
    return list(dict.fromkeys([host, *narrower, replace(host, unit=NEON)]))


every_target = pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.unit.name)


def compiled(model, target=None, threads=1):
    return NativeRunner(model, Placement(threads=threads), target=target)


def numbered(outputs):
    return {f"y{n}": name for n, name in enumerate([outputs] if isinstance(outputs, str) else outputs)}


def assert_matches_onnx_runtime(graph, outputs, target=None, batches=(1, 11), feeds=None):
    model = graph.step(**numbered(outputs))
    runner = compiled(model, target)
    for inputs in [feeds] if feeds else map(graph.feeds, batches):
        found = runner.run(inputs)
        for name, expected in reference(model, inputs).items():
            assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(found[name], expected, rtol=0, atol=4e-6 * largest, err_msg=name)
            else:
                np.testing.assert_array_equal(found[name], expected, err_msg=name)
