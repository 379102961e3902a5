"""Steering onnxruntime's own fusions: toward one that pays, and away from one that does not."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.graph.edit import constant, is_op, other_input, required, sole_reader
from onnxshrink.io.opset import opset


def guide_fusions(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if is_op(node, "Erf"):
            _order_gelu(node)
        elif is_op(node, "Add") and opset(model) >= 8 and _feeds_layer_norm(node):
            # Add and LayerNormalization would become SkipLayerNormalization, whose CPU kernel
            # takes six times as long as the two.
            node.op_type = "Sum"


def _feeds_layer_norm(add: ir.Node) -> bool:
    if any(value is None or value.is_initializer() for value in add.inputs):
        return False
    readers = add.outputs[0].consumers()
    written_out = {"ReduceMean", "Sub"} <= {node.op_type for node in readers}
    normalised = written_out or any(is_op(node, "LayerNormalization") for node in readers)
    return normalised and add.outputs[0].dtype in (None, ir.DataType.FLOAT)


def _order_gelu(erf: ir.Node) -> None:
    """``x * (0.5 * (1 + erf))`` is not recognised as GELU, but ``(x * (1 + erf)) * 0.5`` is."""
    add = sole_reader(erf.outputs[0])
    inner = add and sole_reader(add.outputs[0])
    outer = inner and sole_reader(inner.outputs[0])
    if not (add and inner and outer and is_op(inner, "Mul") and is_op(outer, "Mul")):
        return
    half, x = other_input(inner, add.outputs[0]), other_input(outer, inner.outputs[0])
    scaling, factor = required(erf, 0).producer(), constant(half)
    if factor is not None and factor.ndim == 0 and scaling and x in scaling.inputs:
        for node, operands in ((inner, (x, add.outputs[0])), (outer, (inner.outputs[0], half))):
            for index, value in enumerate(operands):
                node.replace_input_with(index, value)
