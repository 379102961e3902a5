"""Conversions between ONNX's, NumPy's and torch's tensors."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.utils.arrays import Array

# torch cannot compute on sub-byte integers, so each is held in a whole byte.
TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT2: torch.int8,
    ir.DataType.INT4: torch.int8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.UINT2: torch.uint8,
    ir.DataType.UINT4: torch.uint8,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.UINT32: torch.uint32,
    ir.DataType.UINT64: torch.uint64,
}
# The wider type comes later above, so it is the one that a torch type maps back to.
ONNX_TYPES = {held: dtype for dtype, held in TORCH_TYPES.items()}


def to_tensor(array: Array) -> Tensor:
    """Copy an array into a new CPU tensor."""
    held = TORCH_TYPES[ir.DataType.from_numpy(array.dtype)]
    if held == torch.bfloat16:
        return torch.from_numpy(array.astype(np.float32, order="C")).to(held)
    return torch.from_numpy(array.astype(ONNX_TYPES[held].numpy(), order="C"))


def to_array(tensor: Tensor, dtype: ir.DataType | None = None) -> Array:
    """Copy a tensor into a new array of ONNX type `dtype`, by default its own."""
    target = (dtype or ONNX_TYPES[tensor.dtype]).numpy()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True).astype(target, order="C")


def full_precision(x: Tensor) -> Tensor:
    """`x` as float32, or as it is if it is float64."""
    return x.to(torch.float64 if x.dtype == torch.float64 else torch.float32)
