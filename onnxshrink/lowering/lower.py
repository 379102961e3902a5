"""Lowering the working model to packed codes, in the QDQ and integer patterns that get fused."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxshrink.backends import ONNXRUNTIME, Backend
from onnxshrink.graph.edit import (
    CONTRIB,
    Editor,
    is_op,
    producer_before,
    remove_unused,
    required,
    sole_reader,
)
from onnxshrink.graph.meta import MetaKey
from onnxshrink.graph.operators import MOVERS, read_by
from onnxshrink.layers import fake_quant
from onnxshrink.layers.exits import CROSS_VALIDATED, early_flags, exits
from onnxshrink.layers.fake_quant import Kernel
from onnxshrink.layers.layer import Kind, Layer, find_layers, layers_of
from onnxshrink.lowering import block_kernels, lstm_kernel, xnor
from onnxshrink.lowering.branches import branch_at_exits
from onnxshrink.lowering.fusions import guide_fusions
from onnxshrink.lowering.heads import put_tokens_first
from onnxshrink.lowering.stored import Stored, flat
from onnxshrink.solve.grids import bias_codes
from onnxshrink.utils.arrays import Array

#: On a lowered cascade: makes the model that tells which rows it answers early.
EARLY_FLAGS = MetaKey[Callable[[], ir.Model] | None]("early flags", None)


def lower(model: ir.Model, backend: Backend = ONNXRUNTIME, packed: bool = True) -> ir.Model:
    """A copy of the working model that stores its grids' codes and runs on integer kernels.

    Without ``packed`` it computes the same, at the same speed, but is quicker to make and load.
    """
    working, model = model, model.clone()
    editor = Editor(model)
    layers = find_layers(model)
    put_tokens_first(editor, layers)
    stored = {
        weight: Stored(editor, weight, gridded, backend, packed)
        for graph in model.graphs()
        for weight in list(graph.initializers.values())
        if (gridded := fake_quant.grid_of(weight))
    }
    _shield(editor, {layer.node for layer in layers if fake_quant.is_integer(layer)})
    for layer in layers:
        weight, kernel = stored.get(layer.weight), fake_quant.kernel_of(layer)
        if weight is None or (kernel is not None and kernel not in backend.kernels):
            continue
        if kernel is Kernel.LSTM:
            if layer.slot == 1:
                _integer_lstm(editor, [stored[x.weight] for x in layers_of(layer.node)], layer.node)
        elif kernel is Kernel.BLOCKS:
            block_kernels.emit(layer, weight)
        elif kernel is Kernel.XNOR:
            xnor.emit(layer, weight)
        elif kernel is Kernel.INTEGER:
            _integer_layer(editor, layer, weight, backend)
        elif layer.kind is Kind.EMBEDDING:
            _lookup(editor, layer, weight)
    _shield_pools(editor)
    guide_fusions(model)
    remove_unused(model)
    for value, weight in stored.items():
        weight.take_over(value)
    remove_unused(model)
    branch_at_exits(model)
    if exits(working):
        CROSS_VALIDATED.set(model, CROSS_VALIDATED.get(working))
        EARLY_FLAGS.set(model, lambda: lower(early_flags(working), backend, packed=False))
    return model


def _integer_lstm(editor: Editor, weights: list[Stored], node: ir.Node) -> None:
    scales = (editor.constant(node.graph, flat(each.grid.scale), "scale") for each in weights)
    parts = [(each.codes, scale, each.offset) for each, scale in zip(weights, scales, strict=True)]
    lstm_kernel.emit(editor, node, parts)


def _lookup(editor: Editor, layer: Layer, weight: Stored) -> None:
    if weight.layout == layer.layout and layer.layout.channel_axis == 0 and not weight.grid.block:
        editor.replace(layer.output, weight.decode(layer.node, layer.dtype, layer.input))


def _shield(editor: Editor, integer: set[ir.Node]) -> None:
    """Keep float layers in float. Behind a DequantizeLinear, onnxruntime would requantize them."""
    for node in list(editor.model.graph):
        if node in integer or not is_op(node, "Conv", "ConvTranspose", "Gemm"):
            continue
        # onnxruntime moves a DequantizeLinear across the movers when it loads a model.
        if fake_quant.is_simulated(producer_before(required(node, 0), *MOVERS)):
            node.replace_input_with(0, editor.op(node, "Sum", required(node, 0)))


def is_dilated_average(node: ir.Node) -> bool:
    """Whether the node is an AveragePool with dilations, which its integer kernel refuses."""
    return is_op(node, "AveragePool") and "dilations" in node.attributes


def _shield_pools(editor: Editor) -> None:
    """Keep float pools in float. onnxruntime would pick a very slow uint8 kernel, or fail."""
    for node in list(editor.model.graph):
        source = required(node, 0).producer() if is_op(node, "MaxPool") else None
        in_float = is_op(node, "MaxPool") and not fake_quant.is_simulated(source)
        if in_float or is_dilated_average(node):
            for reader in node.outputs[0].consumers():
                if fake_quant.is_simulated(reader):
                    reader.replace_input_with(0, editor.op(reader, "Sum", node.outputs[0]))


def _integer_layer(editor: Editor, layer: Layer, weight: Stored, backend: Backend) -> None:
    step = fake_quant.input_scale(layer)
    if step is None:
        _dynamic_product(editor, layer, weight)
    elif layer.bias_node is not None and backend.fuses_static_bias:
        _fused_product(editor, layer, weight)
    else:
        _dequantized(editor, layer, weight, step)


def _integer_operands(layer: Layer, weight: Stored) -> tuple[ir.Value, ...]:
    """The input's codes, scale and zero point, and the weight's codes as ``(inputs, outputs)``."""
    source = layer.input.producer()
    assert source is not None
    matrix = weight.codes_as(layer.node, layer.layout.axes[::-1])
    return *(required(source, index) for index in range(3)), matrix


def _dynamic_product(editor: Editor, layer: Layer, weight: Stored) -> None:
    """Emit a dynamic product as standard operators that onnxruntime fuses into one kernel."""
    node = layer.node
    codes, scale, zero, matrix = _integer_operands(layer, weight)
    sums = editor.op(node, "MatMulInteger", codes, matrix, zero, weight.offset, name=layer.name)
    result = editor.op(node, "Cast", sums, to=ir.DataType.FLOAT)
    result = editor.op(node, "Mul", result, editor.op(node, "Mul", scale, weight.scale))
    if layer.has_bias:
        result = editor.op(node, "Add", result, layer.bias()[0])
    editor.replace(layer.output, result)


def _fused_product(editor: Editor, layer: Layer, weight: Stored) -> None:
    """Emit MatMulIntegerToFloat, since no QDQ pattern gets a MatMul's bias into the kernel."""
    codes, scale, zero, matrix = _integer_operands(layer, weight)
    inputs = codes, matrix, scale, weight.scale, zero, weight.offset, layer.bias()[0]
    result = editor.op(layer.node, "MatMulIntegerToFloat", *inputs, domain=CONTRIB, name=layer.name)
    editor.replace(layer.output, result)


def _dequantized(editor: Editor, layer: Layer, weight: Stored, step: Array) -> None:
    """Emit the QDQ form: the float operator, with a DequantizeLinear ahead of each input."""
    node, axes = layer.node, layer.layout.axes
    if layer.kind is Kind.CONV:
        order, axis = (axes[0], axes[-1], *axes[1:-1]), 0
    elif node.op_type == "Gemm":
        order, axis = (0, 1), axes[0]
        node.attributes["transB"] = ir.AttrInt64("transB", 1 - axis)
    else:
        order, axis = axes[::-1], 1
    codes = weight.codes_as(node, order)
    restored = editor.op(node, "DequantizeLinear", codes, weight.scale, weight.zero, axis=axis)
    if node.op_type == "MatMul" and (add := read_by(node.outputs[0], "Add")):
        # With an Add, of a bias or of a skip path, onnxruntime would form a float Gemm first.
        add.op_type = "Sum"
    elif layer.has_bias:
        scale = flat(step * weight.grid.scale)
        bias = bias_codes(layer.bias().reshape(-1), scale.astype(np.float64)).astype(np.int32)
        # Beside narrow codes these scales would weigh, so they are worked out at load.
        stated = editor.op(node, "Mul", weight.scale, step) if weight.grid.narrow else scale
        node.replace_input_with(2, editor.op(node, "DequantizeLinear", bias, stated, axis=0))
    node.replace_input_with(1, restored)
    if layer.kind is Kind.DENSE:
        _unfuse_clamp(editor, node.outputs[0])


def _unfuse_clamp(editor: Editor, value: ir.Value) -> None:
    """Write a Relu or Clip with a float result as Max and Min, or the product stays in float."""
    clamp = sole_reader(value)
    bounds = fake_quant.clamp_bounds(clamp)
    if clamp is None or bounds is None or is_op(sole_reader(clamp.outputs[0]), "QuantizeLinear"):
        return
    for op_type, bound in zip(("Max", "Min"), bounds, strict=True):
        if np.isfinite(bound):
            value = editor.op(clamp, op_type, value, np.array(bound, np.float32))
    editor.replace(clamp.outputs[0], value)
