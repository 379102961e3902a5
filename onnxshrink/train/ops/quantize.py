"""The QDQ operators for QAT, with straight-through gradients.

An integer tensor cannot carry a gradient, so codes that need one are whole numbers in a float
tensor. Rounding passes the gradient on unchanged and saturation stops it. Differentiating
`scale * (clamp(round(x / scale) + zero) - zero)` under those two rules gives the scale the
gradient of learned step size quantization: the rounding error inside the range, the bound outside.
"""

from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.graph.edit import CONTRIB
from onnxshrink.train.constants import known_type
from onnxshrink.train.ops.table import op
from onnxshrink.train.tensors import ONNX_TYPES, TORCH_TYPES, full_precision

# Unset, then uint8, int8, uint16, int16, uint4, int4, uint2 and int2
CodeType = Literal[0, 2, 3, 4, 5, 21, 22, 25, 26]


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    parameter = full_precision(parameter)
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if parameter.numel() == 1:
        return parameter.reshape(())
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _codes(steps: Tensor, zero: Tensor | int, dtype: ir.DataType) -> Tensor:
    low = -(2 ** (dtype.bitwidth - 1)) if dtype.is_signed() else 0
    rounded = steps.detach().round() + zero
    codes = rounded.clamp(low, low + 2**dtype.bitwidth - 1)
    if not steps.requires_grad:
        return codes.to(TORCH_TYPES[dtype])
    return codes + torch.where(codes == rounded, steps - steps.detach(), 0)


@op("QuantizeLinear")
@op("QuantizeLinear", CONTRIB)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: CodeType = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
    node: ir.Node,
) -> Tensor:
    steps = full_precision(x) / _spread(scale, x, axis, block_size)
    if zero is None:
        return _codes(steps, 0, ir.DataType(output_dtype or ir.DataType.UINT8))
    # Only the graph knows that a byte holds a 4-bit zero point.
    declared = known_type(node.inputs[2]) if node.inputs[2] is not None else None
    return _codes(steps, _spread(zero, x, axis, block_size), declared or ONNX_TYPES[zero.dtype])


@op("DequantizeLinear")
@op("DequantizeLinear", CONTRIB)
def dequantize_linear(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = full_precision(codes)
    if zero is not None:
        steps = steps - _spread(zero, codes, axis, block_size)
    dtype = TORCH_TYPES[ir.DataType(output_dtype)] if output_dtype else scale.dtype
    return (steps * _spread(scale, codes, axis, block_size)).to(dtype)


@op("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to the range of ``x``. No gradient flows through the scale or the zero point."""
    x = full_precision(x)
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = _codes(-low / scale, 0, ir.DataType.UINT8)
    return _codes(x / scale, zero, ir.DataType.UINT8), scale, zero


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b = a.double(), b.double()  # Sums of products outgrow float32's 24 bits.
    if a_zero is not None:
        a = a - (a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero)
    y = a @ (b if b_zero is None else b - b_zero)
    return y if y.requires_grad else y.int()
