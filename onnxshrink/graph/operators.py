"""The kinds of operators, and their integer arguments wherever the opset puts them."""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, Editor, constant, is_op, operand, required, sole_reader

#: Each element of the result depends only on the same element of the broadcast operands.
ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf"),
    *("Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity"),
    *("IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu"),
    *("Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh"),
    *("ThresholdedRelu", "Where", "Xor"),
)
FUSED_GELUS = tuple(f"{CONTRIB}.{kind}Gelu" for kind in ("", "Bias", "Fast", "Quick"))
REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
SOFTMAXES = ("Softmax", "LogSoftmax")
POOLS = tuple(f"{scope}{kind}Pool" for scope in ("", "Global") for kind in ("Average", "Lp", "Max"))
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: Each element of the result is a copy of one element of the first input.
MOVERS = (*RESHAPES, "Transpose", "Slice", "MaxPool")
#: These operators only reorder, add, drop or collapse whole axes: see :func:`source_axes`.
AXIS_WISE = ("Transpose", "Squeeze", "Unsqueeze", *REDUCTIONS)
#: A Slice bound from here on means "to the end".
FAR = 2**31 - 1
#: From these opsets on, an operator takes its axes, bounds or sizes as inputs, not as attributes.
INPUTS_SINCE = {"Slice": 10}
INPUTS_SINCE |= dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSumSquare"), 18)
INPUTS_SINCE |= dict.fromkeys(("ReduceSum", "Split", "Squeeze", "Unsqueeze"), 13)


def qualified(node: ir.Node) -> str:
    """A node's operator, with its domain in front unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def opset_of(node: ir.Node) -> int:
    """The standard opset of a node of the main graph."""
    assert node.graph is not None
    return node.graph.opset_imports.get("", 0)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of these standard operators."""
    return value.producer() if value is not None and is_op(value.producer(), *op_types) else None


def read_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader of a value, if it is one of these standard operators."""
    return reader if is_op(reader := sole_reader(value), *op_types) else None


def integers(node: ir.Node, index: int, default: list[int] | None = None) -> list[int] | None:
    """The numbers in a constant input: ``default`` if it is absent, None if it is computed."""
    value = operand(node, index)
    if value is None:
        return default
    array = constant(value)
    return None if array is None else [int(number) for number in array.flat]


def argument(node: ir.Node, name: str, slot: int) -> list[int] | None:
    """A list that older opsets hold as an attribute: empty if absent, None if it is computed."""
    return integers(node, slot, list(node.attributes.get_ints(name, ())))


def set_argument(editor: Editor, node: ir.Node, name: str, slot: int, items: list[int]) -> None:
    """Store a list as an attribute or as an input, whichever the opset asks for."""
    if opset_of(node) < INPUTS_SINCE[node.op_type]:
        node.attributes[name] = ir.AttrInt64s(name, items)
    else:
        old = constant(operand(node, slot))
        editor.set_constant(node, slot, np.array(items, np.int64 if old is None else old.dtype))


def selected(node: ir.Node, rank: int) -> dict[int, tuple[int, int] | None] | None:
    """The axes along which a Gather or Slice selects, or None if they are computed.

    Each axis has the ``(start, end)`` that hold all it reads, or None if those are computed or a
    Slice takes steps.
    """
    if node.op_type == "Gather":
        axis, indices = node.attributes.get_int("axis", 0) % rank, integers(node, 1)
        return {axis: (min(indices), max(indices) + 1 or FAR) if indices else None}
    names = enumerate(("starts", "ends", "axes", "steps"), 1)
    starts, ends, axes, steps = (argument(node, name, slot) for slot, name in names)
    if axes == []:  # A Slice without axes works on as many leading axes as it has starts.
        count = len(starts) if starts else (required(node, 1).shape or [None])[0]
        axes = list(range(count)) if isinstance(count, int) else None
    if axes is None:
        return None
    axes = [axis % rank for axis in axes]
    if not starts or not ends or steps is None or {*steps} - {1}:
        return dict.fromkeys(axes)
    return dict(zip(axes, zip(starts, ends, strict=True), strict=True))


def permutation(transpose: ir.Node, rank: int) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", range(rank)[::-1]))


def source_axes(node: ir.Node, rank: int) -> list[int | None] | None:
    """For each axis of an ``AXIS_WISE`` result, the input's axis, or None for a new one of size 1.

    The answer is None if the axes are computed or left to the input's shape.
    """
    if node.op_type == "Transpose":
        return [*permutation(node, rank)]
    axes = argument(node, "axes", 1)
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
