"""Runs hand-built graphs before and after our rewrites. ONNX Runtime, with its own rewrites off, is the judge."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from policyport.export.onnx import fitted


def answers(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def model_of(graph, outputs):
    outputs = [outputs] if isinstance(outputs, str) else outputs
    model = graph.model(**{f"y{index}": name for index, name in enumerate(outputs)})
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    model.ir_version = max(model.ir_version, 4)
    return model


def rewritten(graph, outputs, opset=18, target=None):
    model = ir.to_proto(fitted(ir.from_proto(model_of(graph, outputs)), opset, target))
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    return model


def operators_after(graph, outputs, opset=18, target=None, *, exact=False, feeds=None, reference=answers):
    """The operators of the rewritten graph, which must be valid and give the same answers."""
    before, after = model_of(graph, outputs), rewritten(graph, outputs, opset, target)
    onnx.shape_inference.infer_shapes(after, check_type=True, strict_mode=True)
    for inputs in [feeds] if feeds else [graph.feeds(1), graph.feeds(5, scale=3)]:
        for found, wanted in zip(answers(after, inputs), reference(before, inputs), strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            if exact or wanted.dtype.kind != "f":
                np.testing.assert_array_equal(found, wanted)
            else:
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=4e-6 * largest)
    return " ".join(node.op_type for node in after.graph.node if node.op_type != "Identity")
