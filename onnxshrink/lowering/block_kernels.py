"""Weights with a scale per block, on onnxruntime's kernels that read them packed.

Unlike all other narrow weights, these also stay small in memory. Where one row is multiplied at a
time, as in a decoder, fetching the weights is most of the work, so fewer bits are also faster.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, ints
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.layers.layout import Layout
from onnxshrink.lowering.packing import Packer
from onnxshrink.lowering.stored import Stored
from onnxshrink.utils.arrays import Array

BLOCKS = (16, 32, 64, 128, 256)
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy level that quantizes activations, block by block.


def can_emit(readers: Sequence[Layer], layout: Layout, block: int) -> bool:
    return all(
        (layer.kind is Kind.DENSE or (layer.kind is Kind.EMBEDDING and not layout.fan_in % block))
        and layer.dtype == ir.DataType.FLOAT
        and layer.layout == layout
        for layer in readers
    )


def _width(weight: Stored) -> int:
    """The bits per code that the kernel reads. Its 2-bit form is too slow to be used."""
    return 4 if weight.grid.bits <= 4 else 8


def _nibbles(array: Array) -> Array:
    """Two numbers to a byte along the last axis, the first in its low bits."""
    array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, array.shape[-1] % 2)])
    packed: Array = array[..., ::2] | array[..., 1::2] << 4
    return packed


def _codes(weight: Stored, packer: Packer) -> ir.Value:
    """The unsigned codes, as ``(channels, blocks, bytes)``. Odd widths are widened at load."""
    width, codes = _width(weight), weight.in_blocks(weight.matrix)
    offset = 1 << width - 1 if weight.grid.low else 0
    if weight.grid.bits == width:
        codes = codes.view(np.uint8) + np.uint8(offset)
        return packer.plain(_nibbles(codes) if width == 4 else codes)
    if width == 8:
        return weight.pack(packer, codes, offset)
    halves = weight.pack(packer, np.stack([codes[..., ::2], codes[..., 1::2]]), offset)
    low, high = (packer.op("Gather", halves, np.array(half)) for half in (0, 1))
    return packer.op("Add", low, packer.op("Mul", high, np.array(16, np.uint8)))


def emit(layer: Layer, weight: Stored) -> None:
    editor, node, grid, width = weight.editor, layer.node, weight.grid, _width(weight)
    channels, options = layer.layout.channels, {"bits": width, "block_size": grid.block}
    codes = weight.once("_q", lambda packer: _codes(weight, packer))
    scale, zero = weight.floats("_scale", weight.in_blocks(grid.scale)[..., 0]), None
    if not grid.low:
        zeros = weight.in_blocks(grid.zero)[..., 0]
        zero = weight.once("_zero", lambda p: p.plain(_nibbles(zeros) if width == 4 else zeros))
    if layer.kind is Kind.EMBEDDING:
        rows = editor.op(node, "Reshape", codes, ints(channels, -1))
        op_type, inputs = "GatherBlockQuantized", [rows, layer.input, scale, zero]
    else:
        bias = layer.bias()[0] if layer.has_bias else None
        op_type, inputs = "MatMulNBits", [layer.input, codes, scale, zero, None, bias]
        options |= {"K": layer.layout.fan_in, "N": channels, "accuracy_level": _INTEGER_ARITHMETIC}
    while inputs[-1] is None:
        inputs.pop()
    result = editor.op(node, op_type, *inputs, domain=CONTRIB, name=layer.name, **options)
    editor.replace(layer.output, result)
