"""A product of signs as XOR and a count of bits, in standard operators.

With inputs ``a`` of 0 and 1 and weights ``w`` of -1 and 1, ``a @ w`` is the number of positive
weights, less the number of places at which ``a`` differs from ``w > 0``.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import required
from onnxshrink.layers.layer import Layer
from onnxshrink.lowering.stored import Stored, flat

#: Of BitwiseXor.
OPSET = 18


def emit(layer: Layer, weight: Stored) -> None:
    """The layer's input must be codes of 0 and 1, at the scale 1."""
    editor, node, source = weight.editor, layer.node, layer.input.producer()
    assert source is not None

    def op(op_type: str, *inputs: ir.Value | list[int], **attributes: object) -> ir.Value:
        values = (np.array(x, np.int64) if isinstance(x, list) else x for x in inputs)
        return editor.op(node, op_type, *values, **attributes)

    positive, bits = weight.matrix[0].T > 0, required(source, 0)
    signs = weight.once("_signs", lambda packer: packer.plain(np.packbits(positive, axis=1)))
    shape = op("Concat", op("Shape", bits, end=-1), [len(positive)], axis=0)
    if extra := -positive.shape[1] % 8:
        bits = editor.op(node, "Pad", bits, np.array([0, extra]), None, np.array([-1]))
    powers = (1 << np.arange(8)[::-1, None]).astype(np.uint8)
    packed = editor.op(node, "MatMulInteger", op("Reshape", bits, [-1, 8]), powers)
    packed = op("Cast", packed, to=ir.DataType.UINT8)
    packed = op("Reshape", packed, [-1, 1, (positive.shape[1] + extra) // 8])
    differing = op("Cast", op("BitwiseXor", packed, signs), to=ir.DataType.INT32)
    counts = editor.op(node, "Gather", np.bitwise_count(np.arange(256)).astype("f4"), differing)
    counts = op("ReduceSum", counts, [-1], keepdims=0)
    scale = flat(weight.grid.scale)
    result = editor.op(node, "Mul", counts, -np.asarray(scale).reshape(-1))
    offset = layer.bias()[0] + scale * positive.sum(axis=1).astype(np.float32)
    result = op("Reshape", editor.op(node, "Add", result, offset), shape, allowzero=1)
    editor.replace(layer.output, result)
