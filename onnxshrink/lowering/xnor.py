"""A product of signs as XOR and a count of bits, in standard operators.

With inputs ``a`` of 0 and 1 and weights ``w`` of -1 and 1, ``a @ w`` is the number of positive
weights, less the number of places at which ``a`` differs from ``w > 0``.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import ints, required
from onnxshrink.layers.layer import Layer
from onnxshrink.lowering.stored import Stored, flat

#: The first opset with BitwiseXor.
OPSET = 18


def emit(layer: Layer, weight: Stored) -> None:
    """Emit the XOR form of a layer whose input is codes of 0 and 1, at the scale 1."""
    editor, node, source = weight.editor, layer.node, layer.input.producer()
    assert source is not None

    op = partial(editor.op, node)
    positive, bits = weight.matrix[0].T > 0, required(source, 0)
    signs = weight.once("_signs", lambda packer: packer.plain(np.packbits(positive, axis=1)))
    shape = op("Concat", op("Shape", bits, end=-1), ints(len(positive)), axis=0)
    if extra := -positive.shape[1] % 8:
        bits = op("Pad", bits, ints(0, extra), None, ints(-1))
    powers = (1 << np.arange(8)[::-1, None]).astype(np.uint8)
    packed = op("MatMulInteger", op("Reshape", bits, ints(-1, 8)), powers)
    packed = op("Cast", packed, to=ir.DataType.UINT8)
    packed = op("Reshape", packed, ints(-1, 1, (positive.shape[1] + extra) // 8))
    differing = op("Cast", op("BitwiseXor", packed, signs), to=ir.DataType.INT32)
    counts = op("Gather", np.bitwise_count(np.arange(256)).astype("f4"), differing)
    counts = op("ReduceSum", counts, ints(-1), keepdims=0)
    scale = flat(weight.grid.scale)
    result = op("Mul", counts, -np.asarray(scale).reshape(-1))
    offset = layer.bias()[0] + scale * positive.sum(axis=1).astype(np.float32)
    result = op("Reshape", op("Add", result, offset), shape, allowzero=1)
    editor.replace(layer.output, result)
