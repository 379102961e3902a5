"""The clean-up that libraries do, set up so that it neither changes results nor grows the file."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, remove_unused, required
from onnxshrink.graph.expressions import SMALL

from .constants import fold_constants
from .loops import hoist_invariants


def simplify(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, 4)  # From here on, a weight need not be an input.
    _fix_weights(model.graph)
    common.InlinePass()(model)
    lift = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    lift(model)
    common.NameFixPass()(model)
    remove_unused(model)
    # An Identity is only another name for a weight, and must not hide that it is shared.
    common.IdentityEliminationPass()(model)
    hoist_invariants(model)
    _describe_scalers(model)
    _forget_sizes(model)
    fold_constants(model)
    lift(model)
    common.IdentityEliminationPass()(model)
    remove_unused(model)
    common.NameFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def _describe_scalers(model: ir.Model) -> None:
    """Shape inference stops at scikit-learn's Scaler, and so would miss every layer's rank."""
    for node in model.graph:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "Scaler"):
            node.outputs[0].dtype = ir.DataType.FLOAT
            node.outputs[0].shape = required(node, 0).shape


def _forget_sizes(model: ir.Model) -> None:
    """Annotations go stale when a model's inputs are edited, so only their ranks are trusted."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))


def _fix_weights(graph: ir.Graph) -> None:
    """Old exporters list every weight as an input. Only a few small ones are meant as defaults."""
    listed = [value for value in graph.inputs if value.is_initializer()]
    for value in listed:
        small = value.const_value is not None and value.const_value.nbytes <= SMALL
        if len(listed) == len(graph.initializers) or not small:
            graph.inputs.remove(value)


def name_nodes(model: ir.Model) -> None:
    """Give each node a name that no other has, in subgraphs too. Layers go by these names."""
    editor = Editor(model)
    seen: set[str] = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
