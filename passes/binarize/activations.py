"""Binary inputs for a layer.

A channel becomes 1 above its mean and 0 below: ``round(clip((x - mean) / (2 * reach) + 1/2))``.
That is the sign of ``(x - mean) / reach``, shifted, so that it is also a uint8 grid of scale 1;
the shift goes into the layer's bias. The Clip passes gradients only where ``|x - mean| < reach``.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.layerwise import is_observable
from onnxshrink.graph.edit import Editor, is_op, required
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import TRAINABLE, Kind, Layer, layers_of
from onnxshrink.solve.ranges import ActivationStats
from onnxshrink.utils.arrays import Array


def refusal(layer: Layer, model: ir.Model) -> str | None:
    """Why the layer's input stays in float."""
    plain = layer.kind in (Kind.DENSE, Kind.CONV) and layer.dtype == ir.DataType.FLOAT
    if not plain or not is_observable(layer, model):
        return "no integer kernel for it"
    if not any(map(layers_of, ancestors([layer.input]))):
        return "it reads the model's input"
    return None


def binarize_input(editor: Editor, layer: Layer, stats: ActivationStats) -> None:
    """Insert the rounding, and rescale the layer to read each bit as a typical value."""
    rows, graph, x = stats.rows, editor.model.graph, layer.input
    mean = rows.mean(axis=0)
    above = rows > mean
    high, low = ((rows * side).sum(0) / side.sum(0).clip(1) for side in (above, ~above))
    swing = np.where(above.any(axis=0), high - low, 0)
    gain = 1 / np.maximum(2 * swing, max(0.1 * float(swing.mean()), 1e-12))
    if is_op(producer := x.producer(), "Relu") and producer:
        x = required(producer, 0)  # The Relu changes no bit, and would only stop gradients.
    spatial = (1,) * (len(layer.layout.shape) - 2)

    def per_channel(array: Array) -> ir.Value:
        value = editor.constant(graph, array.astype(np.float32).reshape(-1, *spatial), "threshold")
        TRAINABLE.set(value, True)
        return value

    x = editor.op(layer.node, "Mul", x, per_channel(gain))
    x = editor.op(layer.node, "Add", x, per_channel(0.5 - mean * gain))
    x = editor.op(layer.node, "Clip", x, *(np.array(bound, np.float32) for bound in (0, 1)))
    layer.node.replace_input_with(0, on_grid(editor, x, 1.0, 0)[1])
    matrix = layer.matrix()
    taps = layer.layout.fan_in * layer.layout.groups // len(mean)
    low, swing = (np.tile(a.reshape(len(matrix), -1), taps)[..., None] for a in (low, swing))
    layer.set_bias(editor, layer.bias() + (low * matrix).sum(axis=1))
    layer.set_matrix(matrix * swing)


def on_grid(editor: Editor, value: ir.Value, scale: float, zero: int) -> tuple[ir.Value, ir.Value]:
    step = editor.constant(editor.model.graph, np.array(scale, np.float32), "scale")
    TRAINABLE.set(step, False)
    point = editor.constant(editor.model.graph, np.array(zero, np.uint8), "zero")
    return fake_quant.quantize_static(editor, value, step, point)
