"""Rules for layers, where channels begin and end."""

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import WeightCut, cut_count, cut_default
from onnxshrink.channels.tracer import Rule, Tracer, along
from onnxshrink.graph.edit import constant, is_op, operand, required
from onnxshrink.graph.operators import MOVERS, permutation
from onnxshrink.layers.layer import Kind, Layer, layers_of
from onnxshrink.layers.recurrent import BIAS, CELL, GATES, HIDDEN, PEEPHOLES
from onnxshrink.utils.arrays import Array


def product(tracer: Tracer, node: ir.Node) -> None:
    layer = tracer.layers.get((node, 1))
    if layer is not None and layer.kind is Kind.DENSE:
        _finish(tracer, layer, dense_outputs(tracer, layer))
    elif node.op_type == "MatMul" and not layers_of(node):
        tracer.pass_through(node)  # This ties the channels that are summed over into a head.


def dense_outputs(tracer: Tracer, layer: Layer) -> Array:
    """Note the cuts along both axes of a matrix, and return new labels for its outputs."""
    outputs, inputs = layer.layout.axes
    tracer.cuts.append(WeightCut(tracer.line(layer.node, 0, -1), layer, inputs, reads=True))
    line = tracer.fresh(layer.layout.channels)
    tracer.cuts.append(WeightCut(line, layer, outputs, reads=False))
    return line


def _finish(tracer: Tracer, layer: Layer, line: Array) -> None:
    """Label the bias and the output."""
    output = layer.node.outputs[0]
    tracer.follow(layer.node, 2, line)
    tracer.give(output, along(line, layer.channel_axis, len(tracer.shape(output))))


def _stored_axis(layer: Layer, axis: int) -> int:
    """The axis of the stored weight that the node sees as ``axis``."""
    value = required(layer.node, layer.slot)
    while (producer := value.producer()) is not None:
        if is_op(producer, "Transpose"):
            axis = permutation(producer, len(layer.layout.shape))[axis]
        value = required(producer, 0)
    return axis


def convolution(tracer: Tracer, node: ir.Node) -> None:
    """A layer of many small groups loses whole groups. Otherwise each loses the same channels."""
    if (layer := tracer.layers.get((node, 1))) is None:
        return
    groups, transposed = node.attributes.get_int("group", 1), node.op_type == "ConvTranspose"
    inputs = tracer.line(node, 0, 1).reshape(groups, -1)
    outputs = tracer.fresh(tracer.shape(node.outputs[0])[1]).reshape(groups, -1)
    # The weight's first axis runs over all channels of one side, its second over one group's.
    whole, part = (inputs, outputs) if transposed else (outputs, inputs)
    first, second = _stored_axis(layer, 0), _stored_axis(layer, 1)
    if groups > 1 and groups >= inputs.shape[1]:
        tracer.tie(inputs, outputs[:, :1])
        tracer.tie(outputs, outputs[:, :1])
        tracer.cuts.append(WeightCut(whole.ravel(), layer, first, reads=False))
        tracer.cut(cut_count, outputs, node, "group")
        tracer.unsteady.append(outputs)
    else:
        tracer.tie(inputs, inputs[:1])
        tracer.tie(outputs, outputs[:1])
        tracer.cuts.append(WeightCut(whole.ravel(), layer, first, reads=transposed))
        tracer.cuts.append(WeightCut(part[0], layer, second, reads=not transposed))
    _finish(tracer, layer, outputs.ravel())


def recurrent(tracer: Tracer, node: ir.Node) -> None:
    """A hidden unit leaves every gate, both directions and the recurrent weight's input."""
    forward, loop = (tracer.layers.get((node, slot)) for slot in (1, 2))
    if forward is None or loop is None:
        return
    units = tracer.fresh(tracer.shape(required(node, 2))[-1])
    gates = np.tile(units, GATES[node.op_type])
    for layer, line in ((forward, tracer.line(node, 0, -1)), (loop, units)):
        tracer.cuts.append(WeightCut(line, layer, _stored_axis(layer, 2), reads=True))
        tracer.cuts.append(WeightCut(gates, layer, _stored_axis(layer, 1), reads=False))
    tracer.cut(cut_count, units, node, "hidden_size")
    tracer.unsteady.append(units)
    tracer.follow(node, BIAS, np.tile(gates, 2))
    tracer.follow(node, PEEPHOLES, np.tile(units, 3))
    for slot in (HIDDEN, CELL):
        if _is_zero(operand(node, slot)):
            tracer.cut(cut_default, units, node, slot)
        else:
            tracer.follow(node, slot, units)
    for index, value in enumerate(node.outputs):
        if value.name:
            tracer.give(value, along(units, -1, 3 if index else 4))


def _is_zero(value: ir.Value | None) -> bool:
    """Whether this is the zero state that exporters build to the size of the batch."""
    while value is not None and (node := value.producer()) is not None:
        if is_op(node, "ConstantOfShape"):
            fill = node.attributes.get_tensor("value")
            return fill is None or not fill.numpy().any()
        if not is_op(node, *MOVERS, "Cast", "Expand", "Gather", "Tile"):
            return False
        value = node.inputs[0]
    array = constant(value)
    return array is not None and not array.any()


RULES: dict[str, Rule] = {
    "MatMul": product,
    "Gemm": product,
    "Conv": convolution,
    "ConvTranspose": convolution,
    **dict.fromkeys(GATES, recurrent),
}
