"""Bringing ``alpha * op(A) @ op(B) + beta * C`` to the form ``A @ op(B) + bias``.

- ``transA`` becomes a Transpose.
- ``alpha`` goes into the weight or, if others read that weight, into a Mul of the input.
- ``beta`` goes into a constant ``C``. A ``C`` that is no vector of biases becomes an Add.
- A MatMul of a matrix, with a bias, becomes the Gemm that onnxruntime would make of it.

A Gemm whose ``B`` is not a stored weight is left as it is.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, constant, is_op, operand, other_input, required
from onnxshrink.io.opset import opset
from onnxshrink.layers.layer import Kind, Layer, find_layers


def normalise_gemms(model: ir.Model) -> None:
    editor = Editor(model)
    for layer in find_layers(model):
        if is_op(layer.node, "Gemm") and layer.slot == 1 and layer.kind is not Kind.DENSE:
            _normalise(editor, layer)
        elif layer.bias_node is not None and layer.input.shape and len(layer.input.shape) == 2:
            _to_gemm(editor, layer, layer.bias_node)


def _normalise(editor: Editor, layer: Layer) -> None:
    node, dtype, channels = layer.node, layer.dtype.numpy(), layer.layout.channels
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if node.attributes.get_int("transA", 0):
        node.replace_input_with(0, editor.op(node, "Transpose", required(node, 0), perm=(1, 0)))
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)
    in_weight = not layer.shared and layer.weight.dtype == layer.dtype
    if alpha != 1 and in_weight:
        layer.set_matrix(alpha * layer.matrix())
    elif alpha != 1:
        scaled = editor.op(node, "Mul", required(node, 0), np.array(alpha, dtype))
        node.replace_input_with(0, scaled)
    addend = operand(node, 2)
    if addend is None:
        return
    fixed = constant(addend)
    if fixed is not None and (fixed.ndim < 2 or len(fixed) == 1):
        layer.set_bias(editor, np.broadcast_to(beta * fixed.reshape(-1), channels))
        return
    if opset(editor.model) < 11:  # C is not optional yet.
        layer.set_bias(editor, np.zeros(channels))
    else:
        node.resize_inputs(2)
    if beta != 1:
        addend = editor.op(node, "Mul", addend, np.array(beta, dtype))
    editor.replace(node.outputs[0], editor.op_after(node, "Add", node.outputs[0], addend))


def _to_gemm(editor: Editor, layer: Layer, add: ir.Node) -> None:
    node = layer.node
    bias = other_input(add, node.outputs[0])
    editor.replace(add.outputs[0], editor.op(node, "Gemm", *node.inputs, bias, name=layer.name))
    editor.remove(add, node)
