"""Steering onnxruntime's own fusions: toward one that pays, and away from one that does not."""

import onnx_ir as ir

from onnxshrink.graph.edit import constant, is_op, sole_reader
from onnxshrink.graph.gelu import Gelu, match_gelu
from onnxshrink.io.opset import opset


def guide_fusions(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if gelu := match_gelu(node):
            _order_gelu(node, gelu)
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


def _order_gelu(last: ir.Node, gelu: Gelu) -> None:
    """onnxruntime fuses ``(x * (1 + erf)) * 0.5``, but not ``x * (0.5 * (1 + erf))``."""
    half, product = constant(gelu.half), gelu.inner.outputs[0]
    if gelu.x in last.inputs and sole_reader(product) and half is not None and half.ndim == 0:
        for node, operands in ((gelu.inner, (gelu.x, gelu.gate)), (last, (product, gelu.half))):
            for index, value in enumerate(operands):
                node.replace_input_with(index, value)
