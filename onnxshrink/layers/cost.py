"""What layers cost: multiplies, and a model of onnxruntime's time.

Time is counted in float multiply-adds, from shapes alone, so the same request gives the same
model on any machine and under any load. The constants come from timing single operators on
x86; where processors differ they take the side that is less kind to integer kernels.
"""

import math

import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, is_constant, is_op, name_of, required
from onnxshrink.graph.meta import MetaKey
from onnxshrink.layers.layer import Kind, Layer, layers_of
from onnxshrink.layers.recurrent import is_recurrent
from onnxshrink.utils.arrays import Shapes

INTEGER_KERNELS = (
    *("QLinearConv", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulNBits"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention", "DynamicQuantizeLSTM"),
)
FUSED_PRODUCTS = (
    *("FusedMatMul", "FusedGemm", "QGemm", "MatMulNBits", "MatMulBnb4"),
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
)
#: The share of the inputs for which a node of a cascade runs.
REACHED = MetaKey("reached", 1.0)
#: Channel counts at which both the float and the integer kernels run at full speed.
ALIGNMENT = 16
#: The time that starting any operator takes.
NODE = 30_000
#: The time to quantize or dequantize one element, with the change of layout around a Conv.
CONVERSION = 18
_INTEGER_SPEEDUP = 2.2
_READ_FLOAT, _READ_INTEGER = 6, 1.7  # The time to fetch a weight, however little it is used.
_CHANNEL_SCALE = 350  # Integer kernels work out each channel's scale in every run.
_REQUANTIZE = 8  # The time to requantize one output element.
_GATHER_TAP = 300  # A grouped integer convolution copies each tap of each group.
_DEPTHWISE_FLOAT, _DEPTHWISE_INTEGER = 4.0, 3.0  # Memory bandwidth sets these times per multiply.


def elements(value: ir.Value, shapes: Shapes) -> int:
    """The size of a tensor; 0 if it was not seen."""
    return math.prod(shapes.get(name_of(value), (0,)))


def multiplies(model: ir.Model, shapes: Shapes) -> int:
    """Multiply-adds of the products, convolutions and recurrent layers in the main graph."""
    return round(sum(REACHED.get(node) * node_multiplies(node, shapes) for node in model.graph))


def node_multiplies(node: ir.Node, shapes: Shapes) -> int:
    """The multiply-adds of one node, be it a standard operator or one of onnxruntime's own."""

    def shape(index: int) -> tuple[int, ...]:
        return shapes.get(name_of(required(node, index)), (0, 0))

    def is_any(*op_types: str) -> bool:
        return node.domain in ("", CONTRIB) and node.op_type in op_types

    if is_any("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", *FUSED_PRODUCTS):
        summed = shape(0)[-2 if node.attributes.get_int("transA", 0) else -1]
        return elements(node.outputs[0], shapes) * summed
    if is_any("Conv", "ConvInteger", "QLinearConv", "FusedConv"):
        weight = shape(3 if node.op_type == "QLinearConv" else 1)
        return elements(node.outputs[0], shapes) * math.prod(weight[1:])
    if is_any("ConvTranspose"):
        return math.prod(shape(0)) * math.prod(shape(1)[1:])
    if is_any("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"):
        return math.prod(shape(0)[:2]) * (math.prod(shape(1)) + math.prod(shape(2)))
    if node.domain == CONTRIB and is_any("Attention", "QAttention"):
        attending = 2 * elements(node.outputs[0], shapes) * shape(0)[1]
        return math.prod(shape(0)[:2]) * math.prod(shape(1)) + attending
    return 0


def weighted_products(model: ir.Model) -> int:
    """How many nodes multiply by stored weights, be they float or already quantized."""

    def counts(node: ir.Node) -> bool:
        sources = filter(None, (value.producer() for value in node.inputs if value is not None))
        restored = any(is_op(x, "DequantizeLinear") and is_constant(x.inputs[0]) for x in sources)
        if node.op_type in INTEGER_KERNELS or (restored and is_op(node, "MatMul", "Gemm", "Conv")):
            return True
        return bool(layers_of(node)) and "Gather" not in node.op_type

    return sum(map(counts, model.graph.all_nodes()))


def positions(layer: Layer, shapes: Shapes) -> int:
    """How many times a layer applies its matrix in one run; 1 if its output was not seen."""
    if is_recurrent(layer):
        return max(math.prod(shapes.get(name_of(layer.input), ())[:2]), 1)
    width = layer.layout.fan_in if layer.kind is Kind.EMBEDDING else layer.layout.channels
    return max(elements(layer.output, shapes) // width, 1)


def float_uses(layer: Layer, shapes: Shapes) -> int:
    """The time that each float weight of a layer costs."""
    return max(positions(layer, shapes), _READ_FLOAT)


def float_time(layer: Layer, shapes: Shapes) -> float:
    if layer.kind is Kind.EMBEDDING:
        return NODE
    rate = _DEPTHWISE_FLOAT if layer.depthwise else 1.0
    return NODE + rate * float_uses(layer, shapes) * layer.layout.size


def integer_time(layer: Layer, shapes: Shapes) -> float:
    """The time of a dense or Conv layer on an integer kernel, without conversions."""
    layout, count = layer.layout, positions(layer, shapes)
    rate = _DEPTHWISE_INTEGER if layer.depthwise else 1 / _INTEGER_SPEEDUP
    time = NODE + max(rate * count, _READ_INTEGER) * layout.size
    time += (_REQUANTIZE * count + _CHANNEL_SCALE) * layout.channels
    if layout.groups > 1 and not layer.depthwise:
        time += _GATHER_TAP * count * layout.groups * math.prod(layout.kernel)
    return time
