"""Folding per-channel scales and shifts into the layer before them.

If a layer gives ``y = x @ W + b``, and its only reader gives ``g * y + h``, the layer can give
that itself with ``W * g`` and ``b * g + h``. This covers BatchNormalization in inference
mode, and Mul, Div, Add and Sub with a constant that is one number or one per channel.

A weight that others read is not scaled, as that would need a copy.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import (
    Editor,
    assign,
    constant,
    content,
    is_op,
    operand,
    other_input,
    remove_unused,
    sole_reader,
)
from onnxshrink.layers.layer import Kind, Layer, find_layers
from onnxshrink.utils.arrays import Array


def fold_affine(model: ir.Model) -> dict[str, str]:
    """Fold what follows each layer, and return a line for each layer that has changed."""
    editor = Editor(model)
    changed = {}
    for layer in find_layers(model):
        folded = []
        while (reader := sole_reader(layer.output)) and _fold(editor, layer, reader):
            folded.append(reader.op_type)
        if folded:
            changed[layer.name] = f"folded {', '.join(folded)}"
    remove_unused(model)
    return changed


def _fold(editor: Editor, layer: Layer, reader: ir.Node) -> bool:
    transposed = is_op(layer.node, "ConvTranspose") and layer.weight is layer.node.inputs[1]
    if not (layer.kind in (Kind.DENSE, Kind.CONV) or transposed):
        return False
    weight = content(layer.weight)
    groups = layer.node.attributes.get_int("group", 1)
    channels = weight.shape[1] * groups if transposed else layer.layout.channels
    affine = _affine(layer, reader, channels)
    stored = operand(layer.node, 2) if transposed else None
    if affine is None or (stored is not None and constant(stored) is None):
        return False
    gain, shift = affine
    if transposed:
        bias = np.zeros(channels) if stored is None else content(stored)
        gains = gain.reshape(groups, -1).repeat(len(weight) // groups, axis=0)
        gains = gains.reshape(*gains.shape, *[1] * (weight.ndim - 2))
    else:
        bias, gains = layer.bias().reshape(-1), layer.layout.spread(gain)
    scales = bool((gain != 1).any())
    if scales and (layer.shared or layer.weight.dtype != layer.dtype):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        weight = weight * gains.astype(weight.dtype) if scales else weight
        bias = (bias * gain + shift).astype(layer.dtype.numpy())
    if not (np.isfinite(weight).all() and np.abs(bias).max() < 1e4 * (1 + np.abs(weight).max())):
        return False  # The weight would overflow, or the shift is an attention mask.
    if scales:
        assign(layer.weight, weight)
    # The bias goes in first: once the reader is gone, the next Add would pass for it.
    if bias.any() or layer.has_bias or stored is not None:
        layer.set_bias(editor, bias)
    editor.replace(reader.outputs[0], layer.output)
    editor.remove(reader)
    return True


def _affine(layer: Layer, node: ir.Node, channels: int) -> tuple[Array, Array] | None:
    """The gain and the shift per channel that ``node`` applies to the layer's output."""
    output = layer.output
    rank = len(layer.layout.shape) if layer.node.op_type != "MatMul" else None
    rank = rank or (None if output.shape is None else len(output.shape))
    if is_op(node, "BatchNormalization"):
        arrays = [constant(value) for value in node.inputs[1:]]
        found = [a.astype(np.float64) for a in arrays if a is not None and a.shape == (channels,)]
        training = node.attributes.get_int("training_mode", 0) or len(node.outputs) > 1
        if len(found) < 4 or training or (layer.channel_axis != 1 and rank != 2):
            return None
        scale, shift, mean, variance = found
        gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return gain, shift - gain * mean
    if not is_op(node, "Mul", "Div", "Add", "Sub"):
        return None
    array = constant(other_input(node, output))
    if array is None or array.ndim > (rank or 1):
        return None
    axis = -1 if layer.channel_axis == -1 else 1 - (rank or 0)
    along = array.ndim >= -axis and array.shape[axis] == array.size == channels
    if array.size != 1 and not along:
        return None
    vector = np.broadcast_to(array.reshape(-1), channels).astype(np.float64)
    ones, zeros, first = np.ones(channels), np.zeros(channels), node.inputs[0] is output
    if node.op_type == "Div":
        return (1 / vector, zeros) if first and vector.all() else None
    if node.op_type == "Sub":
        return (ones, -vector) if first else (-ones, vector)
    return (vector, zeros) if node.op_type == "Mul" else (ones, vector)
