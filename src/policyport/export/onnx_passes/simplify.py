"""Folds constants and applies the rules that remove nodes, until none applies. Needs opset 15 or later."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from policyport.export.onnx_passes import arithmetic, dense, layout
from policyport.export.onnx_passes.rules import Rule, rewrite

# Weights are folded whatever their size, as when a recurrent matrix is transposed.
_FOLD_LIMIT = 1 << 31
# One round goes through the whole graph in order, so a few are enough. Stopping early leaves a correct graph.
_MAX_ROUNDS = 16

_TIDY = ir.passes.Sequential(
    common.IdentityEliminationPass(),
    common.RemoveUnusedNodesPass(),
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    common.DeduplicateInitializersPass(),
    common.CommonSubexpressionEliminationPass(),
)


def simplify(model: ir.Model) -> None:
    common.InlinePass()(model)
    for _ in range(_MAX_ROUNDS):
        _fold_constants(model)
        _TIDY(model)
        if not rewrite(model.graph, _rules):
            break
    layout.split_for_slices(model.graph)
    _TIDY(model)
    common.RemoveUnusedOpsetsPass()(model)


def _rules(node: ir.Node) -> list[Rule]:
    return [rule for rule, op_types in (*layout.RULES, *arithmetic.RULES, *dense.RULES) if node.op_type in op_types]


def _fold_constants(model: ir.Model) -> None:
    """Also infers the types and shapes of the values that rules have made."""
    common.NameFixPass()(model)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs if value.type is None):
        value.shape = None  # ONNX cannot store a shape without a type, and onnx-ir warns about each.
    # Only inference over the whole graph follows the batch size through shape arithmetic.
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    with np.errstate(all="ignore"):
        optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=_FOLD_LIMIT, should_fold=_folds)


def _folds(node: ir.Node) -> bool | None:
    """None leaves it to onnxscript, which keeps ConstantOfShape and logs a warning for several outputs."""
    if len(node.outputs) > 1:
        return False
    return True if node.op_type == "ConstantOfShape" else None
