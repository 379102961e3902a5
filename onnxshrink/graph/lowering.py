"""From the working model to the file: packed codes, in the patterns that onnxruntime fuses."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.graph import fake
from onnxshrink.graph.edit import (
    CONTRIB,
    Editor,
    content,
    is_op,
    name_of,
    remove_unused,
    required,
    sole_reader,
)
from onnxshrink.graph.fusions import steer_fusions
from onnxshrink.graph.heads import put_tokens_first
from onnxshrink.graph.layers import Kind, Layer, find_layers

#: Operators across which onnxruntime moves a DequantizeLinear when it loads a model.
_MOVERS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Flatten")


def lower(model: ir.Model, portable: bool = False) -> ir.Model:
    """A copy of the working model that stores its grids' codes and runs on integer kernels."""
    model = model.clone()
    editor = Editor(model)
    layers = find_layers(model)
    put_tokens_first(editor, layers)
    packed = {
        weight: _Packed(editor, weight, gridded)
        for graph in model.graphs()
        for weight in list(graph.initializers.values())
        if (gridded := fake.grid_of(weight))
    }
    for layer in layers:
        weight = packed.get(layer.weight)
        if weight is not None and fake.is_integer(layer):
            _integer_layer(editor, layer, weight, portable)
        elif weight is not None and layer.kind is Kind.EMBEDDING:
            _lookup(editor, layer, weight)
        else:
            _shield(editor, layer)
    _shield_pools(editor)
    steer_fusions(model)
    remove_unused(model)
    for value, weight in packed.items():
        weight.take_over(value)
    remove_unused(model)
    return model


class _Packed:
    """The stored form of one weight, which all of its readers share."""

    def __init__(self, editor: Editor, weight: ir.Value, gridded: fake.WeightGrid) -> None:
        assert weight.graph is not None
        self._editor, self._graph, self._name = editor, weight.graph, name_of(weight)
        self.grid, self.layout = gridded.grid, gridded.layout
        codes = self.grid.encode(self.layout.to_matrix(content(weight)).astype(np.float32))
        self._codes = self.layout.to_tensor(codes)
        self._values: dict[str, ir.Value] = {}

    def _stored(self, suffix: str, array: Array) -> ir.Value:
        if suffix not in self._values:
            self._values[suffix] = self._editor.constant(self._graph, array, self._name + suffix)
        return self._values[suffix]

    @property
    def codes(self) -> ir.Value:
        return self._stored("_q", self._codes)

    @property
    def scale(self) -> ir.Value:
        return self._stored("_scale", _flat(self.grid.scale))

    @property
    def zero(self) -> ir.Value:
        return self._stored("_zero", _flat(self.grid.zero))

    @property
    def offset(self) -> ir.Value:
        """As :attr:`zero`, but a scalar if all agree, which the product kernels take faster."""
        zero = self.grid.zero
        return self.zero if np.ptp(zero) else self._stored("_zero0", np.array(zero.flat[0]))

    def codes_as(self, before: ir.Node, axes: tuple[int, ...]) -> ir.Value:
        """The codes with their axes in this order. onnxruntime transposes them once, at load."""
        if axes == tuple(range(len(axes))):
            return self.codes
        return self._editor.op(before, "Transpose", self.codes, perm=axes)

    def decode(self, before: ir.Node, dtype: ir.DataType, rows: ir.Value | None = None) -> ir.Value:
        """The float weight, or some rows of it.

        Unlike DequantizeLinear, these operators are folded at load, so the reader keeps its
        fast float kernel; and a lookup decodes only the rows that it reads.
        """

        def pick(value: ir.Value) -> ir.Value:
            whole = rows is None or content(value).ndim == 0
            return value if whole else self._editor.op(before, "Gather", value, rows)

        def spread(suffix: str, array: Array) -> ir.Value:
            shaped = self.layout.spread(array) if array.size > 1 else array.reshape(())
            return pick(self._stored(suffix, shaped.astype(np.float32)))

        value = self._editor.op(before, "Cast", pick(self.codes), to=ir.DataType.FLOAT)
        if self.grid.zero.any():
            value = self._editor.op(before, "Sub", value, spread("_offset", self.grid.zero))
        value = self._editor.op(before, "Mul", value, spread("_step", self.grid.scale))
        if dtype != ir.DataType.FLOAT:
            value = self._editor.op(before, "Cast", value, to=dtype)
        return value

    def take_over(self, weight: ir.Value) -> None:
        """Serve whatever still reads the float weight."""
        if weight.uses() or weight.is_graph_output():
            assert weight.const_value is not None
            decoded = self.decode(self._graph[0], weight.const_value.dtype)
            self._graph.initializers.pop(self._name)
            self._editor.replace(weight, decoded)


def _flat(array: Array) -> Array:
    return array.reshape(-1) if array.size > 1 else array.reshape(())


def _lookup(editor: Editor, layer: Layer, weight: _Packed) -> None:
    if weight.layout == layer.layout and layer.layout.channel_axis == 0:
        editor.replace(layer.output, weight.decode(layer.node, layer.dtype, layer.input))


def _shield(editor: Editor, layer: Layer) -> None:
    """Keep a float layer in float. Behind a DequantizeLinear, onnxruntime would requantize it."""
    if not is_op(layer.node, "Conv", "ConvTranspose", "Gemm") or layer.slot != 1:
        return
    producer = layer.input.producer()
    while producer is not None and is_op(producer, *_MOVERS):
        producer = required(producer, 0).producer()
    if fake.is_simulated(producer):
        layer.node.replace_input_with(0, editor.op(layer.node, "Sum", layer.input))


def is_dilated_average(node: ir.Node) -> bool:
    """The integer kernel of AveragePool refuses the attribute."""
    return is_op(node, "AveragePool") and "dilations" in node.attributes


def _shield_pools(editor: Editor) -> None:
    """Keep float pools in float. onnxruntime would pick a very slow uint8 kernel, or fail."""
    for node in list(editor.model.graph):
        in_float = is_op(node, "MaxPool") and not fake.is_simulated(required(node, 0).producer())
        if in_float or is_dilated_average(node):
            for reader in node.outputs[0].consumers():
                if fake.is_simulated(reader):
                    reader.replace_input_with(0, editor.op(reader, "Sum", node.outputs[0]))


def _integer_layer(editor: Editor, layer: Layer, weight: _Packed, portable: bool) -> None:
    step = fake.input_scale(layer)
    if step is None:
        _dynamic_product(editor, layer, weight)
    elif layer.bias_node is not None and not portable:
        _fused_product(editor, layer, weight)
    else:
        _dequantized(editor, layer, weight, step)


def _integer_operands(layer: Layer, weight: _Packed) -> tuple[ir.Value, ...]:
    """The input's codes, scale and zero point, and the weight's codes as ``(inputs, outputs)``."""
    source = layer.input.producer()
    assert source is not None
    matrix = weight.codes_as(layer.node, layer.layout.axes[::-1])
    return *(required(source, index) for index in range(3)), matrix


def _dynamic_product(editor: Editor, layer: Layer, weight: _Packed) -> None:
    """Standard operators that onnxruntime fuses, with the bias, into one kernel."""
    node = layer.node
    codes, scale, zero, matrix = _integer_operands(layer, weight)
    sums = editor.op(node, "MatMulInteger", codes, matrix, zero, weight.offset, name=layer.name)
    result = editor.op(node, "Cast", sums, to=ir.DataType.FLOAT)
    result = editor.op(node, "Mul", result, editor.op(node, "Mul", scale, weight.scale))
    if layer.has_bias:
        result = editor.op(node, "Add", result, layer.bias()[0])
    editor.replace(layer.output, result)


def _fused_product(editor: Editor, layer: Layer, weight: _Packed) -> None:
    """No standard pattern with a fixed input scale gets the bias into the kernel."""
    codes, scale, zero, matrix = _integer_operands(layer, weight)
    inputs = codes, matrix, scale, weight.scale, zero, weight.offset, layer.bias()[0]
    result = editor.op(layer.node, "MatMulIntegerToFloat", *inputs, domain=CONTRIB, name=layer.name)
    editor.replace(layer.output, result)


def _dequantized(editor: Editor, layer: Layer, weight: _Packed, step: Array) -> None:
    """The float operator between DequantizeLinear nodes."""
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
    if (add := layer.bias_node) is not None:
        add.op_type = "Sum"  # With an Add, onnxruntime would form a float Gemm first.
    elif layer.has_bias:
        scale = _flat(step * weight.grid.scale)
        limits = np.iinfo(np.int32)
        bias = np.rint(layer.bias().reshape(-1) / scale.astype(np.float64))
        bias = bias.clip(limits.min, limits.max).astype(np.int32)
        node.replace_input_with(2, editor.op(node, "DequantizeLinear", bias, scale, axis=0))
    node.replace_input_with(1, restored)
    if layer.kind is Kind.DENSE:
        _unfuse_clamp(editor, node.outputs[0])


def _unfuse_clamp(editor: Editor, value: ir.Value) -> None:
    """A Relu or Clip with a float result keeps the product before it in float; Max does not."""
    clamp = sole_reader(value)
    bounds = fake.clamp_bounds(clamp)
    if clamp is None or bounds is None or is_op(sole_reader(clamp.outputs[0]), "QuantizeLinear"):
        return
    for op_type, bound in zip(("Max", "Min"), bounds, strict=True):
        if np.isfinite(bound):
            value = editor.op(clamp, op_type, value, np.array(bound, np.float32))
    editor.replace(clamp.outputs[0], value)
