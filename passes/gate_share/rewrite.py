"""Putting shared matrices in the place of a recurrent layer's weight.

The operator always takes a full matrix, so ``coefficients @ basis`` builds one at load:

- *expanded*, the basis is the shared matrices, and the layer runs as it did;
- *projected*, a MatMul ahead of the node applies them once for all gates, and the basis is an
  identity that hands each unit its part of the result.
"""

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, ints
from onnxshrink.io.opset import opset
from onnxshrink.layers import cost, recurrent
from onnxshrink.layers.layer import Layer
from onnxshrink.layers.recurrent import Gates
from onnxshrink.utils.arrays import Shapes

from .fit import Sharing

_EYE_OPSET = 9
_WORTHWHILE = 0.1  # The share of the input product's time that projecting must save.


def can_project(model: ir.Model, layer: Gates) -> bool:
    return not layer.on_state and opset(model) >= _EYE_OPSET


def projecting_pays(layer: Gates, matrices: int, shapes: Shapes) -> bool:
    """Whether projecting is faster. The operator keeps a product, so the input must be wide."""
    projected = layer.directions * matrices * layer.units
    outputs = layer.directions * layer.layout.channels
    uses = cost.float_uses(layer, shapes)
    time = cost.NODE + uses * projected * (layer.width + cost.CONVERSION + outputs)
    return time < (1 - _WORTHWHILE) * uses * layer.layout.size


def share(editor: Editor, readers: list[Layer], sharing: Sharing, project: bool) -> None:
    lead, shared = readers[0], sharing.shared
    columns = shared.reshape(-1, shared.shape[-1]).T
    stored = recurrent.store(editor, lead, columns if project else shared, "_shared")
    coefficients = recurrent.store(editor, lead, sharing.coefficients, "_gates")
    for layer in readers:
        node, basis = layer.node, stored
        if project:
            recurrent.project_input(editor, layer, stored)
            square = editor.op(node, "ConstantOfShape", ints(*columns.shape[1:] * 2))
            identity = editor.op(node, "EyeLike", square)
            basis = editor.op(node, "Reshape", identity, ints(*shared.shape[:-1], -1))
        by_unit = recurrent.multiply_at_load(editor, layer, coefficients, basis)
        by_gate = editor.op(node, "Transpose", by_unit, perm=(0, 2, 1, 3))
        shape = ints(len(shared), layer.layout.channels, -1)
        recurrent.set_weight(editor, layer, editor.op(node, "Reshape", by_gate, shape))
