"""Families of operators, and their integer arguments wherever the opset puts them."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.graph.edit import constant, is_op, operand

#: Each element of the result depends only on the same element of the broadcast operands.
ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf"),
    *("Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity"),
    *("IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu"),
    *("Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh"),
    *("ThresholdedRelu", "Where", "Xor"),
)
REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
NORMS = ("LayerNormalization", "RMSNormalization")
SOFTMAXES = ("Softmax", "LogSoftmax")
#: Operators that only reorder, add, drop or collapse whole axes: see :func:`source_axes`.
AXIS_WISE = ("Transpose", "Squeeze", "Unsqueeze", *REDUCTIONS)
#: A Slice bound from here on means "to the end".
FAR = 2**31 - 1


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of these standard operators."""
    return value.producer() if value is not None and is_op(value.producer(), *op_types) else None


def integers(node: ir.Node, index: int, default: list[int] | None = None) -> list[int] | None:
    """The numbers in a constant input: ``default`` if it is absent, None if it is computed."""
    value = operand(node, index)
    if value is None:
        return default
    array = constant(value)
    return None if array is None else [int(number) for number in array.flat]


def source_axes(node: ir.Node, rank: int) -> list[int | None] | None:
    """For each axis of an ``AXIS_WISE`` result, the input's axis, or None for a new one of size 1.

    None if the axes are computed or left to the input's shape.
    """
    if node.op_type == "Transpose":
        return list(node.attributes.get_ints("perm", range(rank)[::-1]))
    axes = node.attributes.get_ints("axes") or integers(node, 1)
    if not axes:
        return None
    if node.op_type == "Unsqueeze":
        total, old = rank + len(axes), iter(range(rank))
        added = {axis % total for axis in axes}
        return [None if axis in added else next(old) for axis in range(total)]
    gone = {axis % max(rank, 1) for axis in axes}
    if node.op_type != "Squeeze" and node.attributes.get_int("keepdims", 1) != 0:
        return [None if axis in gone else axis for axis in range(rank)]
    return [axis for axis in range(rank) if axis not in gone]
