"""The clean-up that onnx-ir offers, set up so that it keeps results and does not grow files."""

from collections.abc import Container

import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, remove_unused, required
from onnxshrink.io.defaults import OVERRIDABLE_IR, defaults_hidden, listed, listed_weights
from onnxshrink.layers.layer import TRAINABLE

from .constants import fold_constants

#: The operators of ``ai.onnx.ml`` that keep their input's shape, and whether they keep its type.
_KEEPS_TYPE = {"Scaler": False, "Normalizer": False, "Imputer": True, "Binarizer": True}


def flatten(model: ir.Model) -> None:
    """Make one graph in which each constant is an initializer, as all later steps expect."""
    common.InlinePass()(model)
    _lift_constants(model)
    common.NameFixPass()(model)
    remove_unused(model)
    # An Identity is only another name for a weight, and must not hide that it is shared.
    common.IdentityEliminationPass()(model)
    _forget_sizes(model)


def simplify(model: ir.Model) -> None:
    """Infer shapes, fold constants, and drop what that leaves unread."""
    _describe_preprocessing(model)
    with defaults_hidden(model):
        fold_constants(model)
    _lift_constants(model)
    common.IdentityEliminationPass()(model)
    remove_unused(model)
    common.NameFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def _lift_constants(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _describe_preprocessing(model: ir.Model) -> None:
    """Shape inference stops at scikit-learn's preprocessing, and would miss every layer's rank."""
    for node in model.graph:
        if node.domain == "ai.onnx.ml" and node.op_type in _KEEPS_TYPE:
            x, y = required(node, 0), node.outputs[0]
            y.shape = x.shape
            y.type = x.type if _KEEPS_TYPE[node.op_type] else ir.TensorType(ir.DataType.FLOAT)


def _forget_sizes(model: ir.Model) -> None:
    """Annotations go stale when a model's inputs are edited, so only their ranks are trusted."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))


def fix_weights(model: ir.Model, fed: Container[str]) -> int:
    """Take weights off the list of inputs, but not true defaults. Returns how many went."""
    weights = listed_weights(model, fed)
    for value in weights:
        model.graph.inputs.remove(value)
    for value in listed(model):
        TRAINABLE.set(value, False)
    model.ir_version = max(model.ir_version, OVERRIDABLE_IR)
    return len(weights)


def name_nodes(model: ir.Model) -> None:
    """Give each node a name that no other has, in subgraphs too. Layers go by these names."""
    editor = Editor(model)
    seen: set[str] = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
