"""Rules for layers, where channels begin and end."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import CountCut, DefaultCut, WeightCut
from onnxshrink.channels.tracer import Rule, Tracer, along
from onnxshrink.graph.edit import constant, is_op, operand, required
from onnxshrink.layers.layer import Kind, Layer, layers_of
from onnxshrink.layers.recurrent import BIAS, CELL, GATES, HIDDEN, PEEPHOLES
from onnxshrink.utils.arrays import Array


def product(tracer: Tracer, node: ir.Node) -> None:
    layer = tracer.layers.get((node, 1))
    if layer is not None and layer.kind is Kind.DENSE:
        outputs, inputs = layer.layout.axes
        tracer.cuts.append(WeightCut(tracer.line(node, 0, -1), layer, inputs, reads=True))
        line = tracer.fresh(layer.layout.channels)
        tracer.cuts.append(WeightCut(line, layer, outputs, reads=False))
        _finish(tracer, layer, line)
    elif node.op_type == "MatMul" and not layers_of(node):
        _batched_product(tracer, node)


def _finish(tracer: Tracer, layer: Layer, line: Array) -> None:
    """Label the bias and the output."""
    output = layer.node.outputs[0]
    tracer.follow(layer.node, 2, line)
    tracer.give(output, along(line, layer.channel_axis, len(tracer.shape(output))))


def _batched_product(tracer: Tracer, node: ir.Node) -> None:
    """Channels that are summed over go as a whole, which makes a head of them."""
    left, right = (tracer.shape(required(node, slot)) for slot in (0, 1))
    if min(len(left), len(right)) < 2:
        return
    found = [tracer.merge(tracer.take(node, slot), [-1 - slot], node) for slot in (0, 1)]
    tracer.unsteady += [labels for labels in found if labels is not None]
    shapes = {0: (*left[:-1], 1), 1: (*right[:-2], 1, right[-1])}
    tracer.give(node.outputs[0], tracer.combine(node, shapes, found, max(len(left), len(right))))


def _stored_axis(layer: Layer, axis: int) -> int:
    """The axis of the stored weight that the node sees as ``axis``."""
    value = required(layer.node, layer.slot)
    while (producer := value.producer()) is not None:
        if is_op(producer, "Transpose"):
            axis = producer.attributes.get_ints("perm", range(len(layer.layout.shape))[::-1])[axis]
        value = required(producer, 0)
    return axis


def convolution(tracer: Tracer, node: ir.Node) -> None:
    """Many small groups go whole, as in depthwise layers. A few wide ones all lose alike."""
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
        tracer.cuts.append(CountCut(outputs, node, "group"))
        tracer.unsteady.append(outputs)
    else:
        tracer.tie(inputs, inputs[:1])
        tracer.tie(outputs, outputs[:1])
        tracer.cuts.append(WeightCut(whole.ravel(), layer, first, reads=transposed))
        tracer.cuts.append(WeightCut(part[0], layer, second, reads=not transposed))
    _finish(tracer, layer, outputs.ravel())


def recurrent(tracer: Tracer, node: ir.Node) -> None:
    """A unit goes from every gate and both directions, and from the recurrence's input."""
    forward, loop = (tracer.layers.get((node, slot)) for slot in (1, 2))
    if forward is None or loop is None:
        return
    units = tracer.fresh(tracer.shape(required(node, 2))[-1])
    gates = np.tile(units, GATES[node.op_type])
    for layer, line in ((forward, tracer.line(node, 0, -1)), (loop, units)):
        tracer.cuts.append(WeightCut(line, layer, _stored_axis(layer, 2), reads=True))
        tracer.cuts.append(WeightCut(gates, layer, _stored_axis(layer, 1), reads=False))
    tracer.cuts.append(CountCut(units, node, "hidden_size"))
    tracer.unsteady.append(units)
    tracer.follow(node, BIAS, np.tile(gates, 2))
    tracer.follow(node, PEEPHOLES, np.tile(units, 3))
    for slot in (HIDDEN, CELL):
        if _is_zero(operand(node, slot)):
            tracer.cuts.append(DefaultCut(units, node, slot))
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
        if not is_op(node, "Expand", "Slice", "Gather", "Unsqueeze", "Reshape", "Cast", "Tile"):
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
