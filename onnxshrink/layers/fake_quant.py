"""Fake quantization: how the working model carries quantization until it is lowered.

Until it is lowered, a model keeps float weights and simulates its integers, so that it can still
be run, fitted and trained as an ordinary ONNX graph:

- a weight holds values that lie on its grid, and carries that grid (:func:`attach_grid`);
- an activation passes through a QDQ pair: a quantize node and a DequantizeLinear;
- a layer that is to leave its float kernel is marked (:func:`set_kernel`).
"""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, constant, is_op, operand, required, sole_reader
from onnxshrink.graph.meta import MetaKey
from onnxshrink.layers.layer import TRAINABLE, Layer
from onnxshrink.layers.layout import Layout
from onnxshrink.solve.grids import QuantParams, bias_codes
from onnxshrink.utils.arrays import Array

QDQ_OPS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class WeightGrid:
    """A grid, and the matrix view of the weight to which it applies."""

    grid: QuantParams
    layout: Layout


class Kernel(StrEnum):
    INTEGER = auto()  #: An integer product or Conv, whose input comes from a DequantizeLinear.
    XNOR = auto()  #: XOR and bit count, for a dequantized input that holds only 0 and 1.
    BLOCKS = auto()  #: MatMulNBits or its Gather: a float input, and a scale per block.
    LSTM = auto()  #: DynamicQuantizeLSTM: a float input, and both weights on grids.


#: The grid on which a weight's values lie.
GRID = MetaKey[WeightGrid | None]("grid", None)
#: The entries of a weight that training must leave alone, as booleans in the weight's shape.
FROZEN = MetaKey[Array | None]("frozen", None)
#: The kernel to which a node is lowered; None for its float kernel.
_KERNEL = MetaKey[Kernel | None]("kernel", None)
#: Whether a scale belongs to a QDQ pair of :func:`quantize_static`, and not to the user's model.
_SIMULATED = MetaKey("simulated", False)


def attach_grid(layer: Layer, grid: QuantParams) -> None:
    GRID.set(layer.weight, WeightGrid(grid, layer.layout))


def grid_of(weight: ir.Value) -> WeightGrid | None:
    return GRID.get(weight)


def set_kernel(layer: Layer, kernel: Kernel) -> None:
    """Choose the kernel that lowering emits. The caller must also put the weight on a grid."""
    _KERNEL.set(layer.node, kernel)


def kernel_of(layer: Layer) -> Kernel | None:
    return _KERNEL.get(layer.node)


def is_integer(layer: Layer) -> bool:
    """Whether the layer's products are summed as integers, channel by channel."""
    return kernel_of(layer) not in (None, Kernel.BLOCKS)


def quantize_static(
    editor: Editor, value: ir.Value, scale: ir.Value, zero: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Add a uint8 QDQ pair after a value of the main graph, and return its two outputs."""
    codes = editor.op_after(value.producer(), "QuantizeLinear", value, scale, zero)
    restored = editor.op_after(codes.producer(), "DequantizeLinear", codes, scale, zero)
    _SIMULATED.set(scale, True)
    return codes, restored


def is_simulated(node: ir.Node | None) -> bool:
    """Whether ``node`` belongs to a QDQ pair of :func:`quantize_static`, not of the user's."""
    if node is None or not is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return False
    return _SIMULATED.get(required(node, 1))


def pin_scales(model: ir.Model) -> None:
    """Forbid training to change the scales of all static activations."""
    for node in filter(is_simulated, model.graph):
        TRAINABLE.set(required(node, 1), False)


def quantize_dynamic(editor: Editor, before: ir.Node, value: ir.Value) -> ir.Value:
    """``value`` rounded to a uint8 grid that spans it in each run."""
    quantized = editor.node(before, "DynamicQuantizeLinear", [value], outputs=3)
    return editor.op(before, "DequantizeLinear", *quantized.outputs)


def has_integer_bias(layer: Layer) -> bool:
    """Whether the layer's kernel takes an int32 bias, at the input's scale times the weight's."""
    return input_scale(layer) is not None and layer.has_bias and layer.bias_node is None


def round_bias(editor: Editor, layer: Layer) -> None:
    """Give the layer the int32 bias that the file will have, if its kernel takes one.

    The change is tiny, but a binary input further on turns it into flipped bits.
    """
    if has_integer_bias(layer) and (gridded := grid_of(layer.weight)):
        step = (gridded.grid.scale[:, 0] * input_scale(layer)).astype(np.float64)
        layer.set_bias(editor, bias_codes(layer.bias(), step) * step)


def input_scale(layer: Layer) -> Array | None:
    """The fixed scale of an integer layer's input; None if it is found in each run."""
    producer, fixed = layer.input.producer(), kernel_of(layer) is Kernel.INTEGER
    return constant(required(producer, 1)) if producer and fixed else None


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip whose constant bounds include zero."""
    if is_op(node, "Relu"):
        return 0.0, np.inf
    if node is None or not is_op(node, "Clip") or node.attributes:
        return None
    bounds = []
    for index, default in ((1, -np.inf), (2, np.inf)):
        bound = np.array(default) if operand(node, index) is None else constant(node.inputs[index])
        if bound is None:
            return None
        bounds.append(float(bound.item()))
    return (bounds[0], bounds[1]) if bounds[0] <= 0 < bounds[1] else None


def clamped(value: ir.Value) -> ir.Value:
    """``value`` after the Relu or Clip that alone reads it, which a following grid absorbs."""
    reader = sole_reader(value)
    return reader.outputs[0] if reader and clamp_bounds(reader) else value
