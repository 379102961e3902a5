"""Which constants are weights, that is, which ones training may change.

A constant is a weight when a layer reads it as one, directly or through nodes that only rearrange
or convert it, or when it is the bias or the gain of a layer that the exporter took apart. It is
frozen all the same when it is also read as a statistic or a scale, or when its numbers show it to
be a table. The annotation `TRAINABLE` overrides all this.
"""

from collections.abc import Container, Iterator, Mapping

import onnx_ir as ir

from onnxshrink.graph.flow import dependents, nodes
from onnxshrink.layers.layer import TRAINABLE
from onnxshrink.train.constants import constants, stored, tensor_of
from onnxshrink.train.tables import is_table
from onnxshrink.utils.errors import ModelError

_NORMS = {
    "BatchNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3, 4),
    "SkipSimplifiedLayerNormalization": (2, 3),
}
# The inputs that each operator reads as weights.
_LAYERS = _NORMS | {
    "BiasGelu": (1,),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Einsum": (0, 1, 2, 3),
    "FastGelu": (1,),
    "FusedMatMul": (0, 1),
    "Gather": (0,),
    "Gemm": (0, 1, 2),
    "GRU": (1, 2, 3),
    "LSTM": (1, 2, 3, 7),
    "MatMul": (0, 1),
    "MatMulInteger": (),
    "MatMulNBits": (),
    "PRelu": (1,),
    "RNN": (1, 2, 3),
}
_SCALES = {"QuantizeLinear": (1,), "DequantizeLinear": (1,)}
_FIXED = _SCALES | {"BatchNormalization": (3, 4), "GRU": (5,), "LSTM": (5, 6), "RNN": (5,)}
# The result of these operators is their first input in another form.
_CARRIERS = {
    *("Cast", "CastLike", "DequantizeLinear", "DFT", "Expand", "Flatten", "Gather", "Identity"),
    *("Neg", "Pad", "QuantizeLinear", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
}
_NORMED = {"Sqrt", *_NORMS}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def find_weights(graph: ir.Graph) -> set[ir.Value]:
    """The constants of a graph and of its branches that training may change."""
    varying = dependents(graph, (v for v in graph.inputs if not v.is_initializer()))
    layers = [node for node in nodes(graph) if node.op_type in _LAYERS]
    features = dependents(graph, (v for node in layers for v in node.outputs if v in varying))
    found = {leaf for node in nodes(graph) for leaf in _read_as_weights(node, varying, features)}
    found -= _read_at(graph, _FIXED, varying)
    found = {v for v in found if _is_float(v) and not is_table(tensor_of(v).numpy())}
    for value in constants(graph):
        if (wish := TRAINABLE.get(value)) is None:
            continue
        if wish and not _is_float(value):
            raise ModelError(f"'{value.name}' is marked trainable, but does not hold floats.")
        (found.add if wish else found.discard)(value)
    return found


def find_scales(graph: ir.Graph) -> set[ir.Value]:
    """The constants that serve as quantization scales."""
    return _read_at(graph, _SCALES, ())


def _read_as_weights(
    node: ir.Node, varying: Container[ir.Value], features: Container[ir.Value]
) -> Iterator[ir.Value]:
    kind = node.op_type
    for position, value in enumerate(node.inputs):
        if value is None or value in varying:
            continue
        others = [v for v in node.inputs if v is not None and v in features]
        for leaf in _leaves(value, varying):
            tensor = tensor_of(leaf)
            long_axes = sum(length > 1 for length in tensor.shape.numpy())
            if position in _LAYERS.get(kind, ()):
                if kind != "Gather" or long_axes > 1:
                    yield leaf
            elif kind in ("Add", "Sum", "Concat") and others and _is_float(leaf):
                # A bias may start out uniform. Embeddings and tokens do not; masks and padding do.
                is_bias = kind != "Concat" and long_axes == 1
                is_only_bias = tensor.shape.rank() == 1 and _comes_from(others[0], {"MatMul"}, 0)
                if is_bias or is_only_bias or (long_axes and _varies(tensor)):
                    yield leaf
            elif kind == "Mul" and long_axes and any(_comes_from(v, _NORMED, 4) for v in others):
                yield leaf


def _read_at(
    graph: ir.Graph, positions: Mapping[str, tuple[int, ...]], varying: Container[ir.Value]
) -> set[ir.Value]:
    return {
        leaf
        for node in nodes(graph)
        for position, value in enumerate(node.inputs)
        if value is not None and position in positions.get(node.op_type, ())
        for leaf in _leaves(value, varying)
    }


def _leaves(value: ir.Value | None, varying: Container[ir.Value]) -> list[ir.Value]:
    """The constants whose numbers make up `value`."""
    if value is None or value in varying:
        return []
    if stored(value) is not None:
        return [value]
    if (node := value.producer()) is None:
        return []
    if node.op_type in _CARRIERS:
        return _leaves(node.inputs[0], varying)
    if node.op_type != "Concat" and node.op_type not in _ARITHMETIC:
        return []
    operands = [_leaves(operand, varying) for operand in node.inputs]
    found = [leaf for leaves in operands for leaf in leaves]
    if node.op_type == "Concat":
        return found
    # What is broadcast over a weight, or multiplies unpacked codes, is a scale or an offset.
    largest = max((tensor_of(leaf).size for leaf in found), default=0)
    return [leaf for leaf in found if tensor_of(leaf).size == largest and all(operands)]


def _comes_from(value: ir.Value | None, kinds: Container[str], hops: int) -> bool:
    """Whether one of `kinds` made `value`, give or take `hops` rescalings."""
    node = None if value is None else value.producer()
    if node is None or node.op_type in kinds:
        return node is not None
    rescales = node.op_type in ("Cast", "Div", "Mul", "Reciprocal", "Reshape")
    return rescales and hops > 0 and any(_comes_from(v, kinds, hops - 1) for v in node.inputs)


def _is_float(value: ir.Value) -> bool:
    dtype = tensor_of(value).dtype
    return dtype.is_floating_point() and dtype.bitwidth >= 16


def _varies(tensor: ir.TensorProtocol) -> bool:
    array = tensor.numpy()
    return bool(array.size and array.min() != array.max())
