"""Shapes that hold on every run, derived from the model's inputs and constants.

ONNX's inference loses track at each computed Reshape, and an exporter's annotations may describe
only the run that it traced. So this follows the shape arithmetic itself, in one sweep. It takes
on trust that input dimensions of the same name are equal, and the annotated rank of an operator
that it does not know. Sizes are reasoned about as positive numbers.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxshrink.graph.dims import ONE, ZERO, Dim, Dims, Unknowns, fixed, product, quotient
from onnxshrink.graph.edit import constant, is_constant, is_op, operand, required
from onnxshrink.graph.operators import (
    AXIS_WISE,
    ELEMENTWISE,
    FAR,
    NORMS,
    SOFTMAXES,
    integers,
    source_axes,
)

#: The elements of an integer scalar or vector; None where nothing is known.
Entries = Sequence[Dim | None]

_SHORT = 16  # The longest vector, and the longest product, that is followed.
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
_SAME_SHAPE = (*NORMS, *SOFTMAXES, "CumSum", "Dropout", "Trilu", "ScatterND")
_REST = fixed(-1)


class SymbolicShapes:
    """The shapes in a sorted graph, without those in its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self._unknowns = Unknowns()
        self._shapes: dict[ir.Value | None, Dims] = {}
        self._entries: dict[ir.Value | None, Entries] = {}
        for value in graph.inputs:
            if value.shape is not None:
                self._shapes[value] = tuple(map(self._declared, value.shape))
        for value in graph.initializers.values():
            self._add_constant(value)
        for node in graph:
            self._add_node(node)

    def of(self, value: ir.Value | None) -> Dims | None:
        """The shape of a value, or None if not even its rank is known."""
        return self._shapes.get(value)

    def _declared(self, dim: int | ir.SymbolicDim) -> Dim:
        return fixed(dim) if isinstance(dim, int) else self._unknowns.new(dim.value)

    def _add_constant(self, value: ir.Value) -> None:
        tensor = value.const_value
        if tensor is None or not is_constant(value):
            return
        self._shapes[value] = tuple(map(fixed, tensor.shape.numpy()))
        if tensor.dtype in _INTEGERS and len(tensor.shape) <= 1 and tensor.size <= _SHORT:
            self._entries[value] = [fixed(int(number)) for number in tensor.numpy().flat]

    def _add_node(self, node: ir.Node) -> None:
        shapes = [self.of(value) for value in node.inputs if value is not None]
        known = [shape for shape in shapes if shape is not None]
        followed = node.domain == "" and known and len(known) == len(shapes)
        shape = self._shape(node, known) if followed else None
        for index, value in enumerate(node.outputs):
            if shape is not None and (index == 0 or is_op(node, "Split")):
                self._shapes[value] = tuple(dim or self._unknowns.new() for dim in shape)
            elif value.shape is not None:
                self._shapes[value] = tuple(self._unknowns.new() for _ in value.shape)
        if shape is not None and len(shape) <= 1:
            entries = self._compute(node, known[0])
            if entries is not None and len(entries) <= _SHORT:
                self._entries[node.outputs[0]] = entries

    def _read(self, node: ir.Node, index: int) -> Entries | None:
        """The elements of an input, if at least their number is known."""
        value = operand(node, index)
        shape = self.of(value)
        if value in self._entries or shape is None or len(shape) > 1:
            return self._entries.get(value)
        length = product(shape).number
        return None if length is None or length > _SHORT else [None] * length

    def _shape(self, node: ir.Node, shapes: list[Dims]) -> Entries | None:
        x, attributes, broadcast = shapes[0], node.attributes, self._unknowns.broadcast
        axis = attributes.get_int("axis", 0) % max(len(x), 1) if "axis" in attributes else 0
        match node.op_type:
            case name if name in ELEMENTWISE:
                return broadcast(*shapes)
            case name if name in _SAME_SHAPE:
                return x
            case name if name in AXIS_WISE and (axes := source_axes(node, len(x))) is not None:
                return [ONE if source is None else x[source] for source in axes]
            case "Squeeze" if len(shapes) == 1 and all(dim.number is not None for dim in x):
                return [dim for dim in x if dim != ONE]
            case "MatMul" if len(x) > 1 and len(shapes[1]) > 1:
                return (*broadcast(x[:-2], shapes[1][:-2]), x[-2], shapes[1][-1])
            case "Gemm" if len(x) == len(shapes[1]) == 2:
                flip_a, flip_b = (attributes.get_int(name, 0) for name in ("transA", "transB"))
                return x[1 if flip_a else 0], shapes[1][0 if flip_b else 1]
            case "Conv":
                return (x[0], shapes[1][0], *[None] * (len(x) - 2))
            case "Shape":
                return [fixed(len(_shape_part(node, x)))]
            case "Gather":
                return (*x[:axis], *shapes[1], *x[axis + 1 :])
            case "GatherElements":
                return shapes[1]
            case "GatherND" if (depth := shapes[1][-1].number) is not None:
                return (*shapes[1][:-1], *x[attributes.get_int("batch_dims", 0) + depth :])
            case "Concat":
                columns = list(zip(*shapes, strict=False))
                sizes = [dim.number for dim in columns[axis]]
                total = None if None in sizes else fixed(sum(filter(None, sizes)))
                return [total if at == axis else min(dims) for at, dims in enumerate(columns)]
            case "Split":
                return (*x[:axis], None, *x[axis + 1 :])
            case "Flatten":
                cut = attributes.get_int("axis", 1)
                return product(x[:cut]), product(x[cut:])
            case "Range":
                start, end, step = ((self._read(node, i) or [None])[0] for i in range(3))
                return [_size(end) if (start, step) == (ZERO, ONE) else None]
            case "ConstantOfShape":
                return self._read(node, 0)
            case "Expand" if (target := self._read(node, 1)) is not None:
                return broadcast(x, tuple(dim or self._unknowns.new() for dim in target))
            case "Reshape" if (target := self._read(node, 1)) is not None:
                return _reshaped(x, target, bool(attributes.get_int("allowzero", 0)))
            case "Slice":
                return self._sliced(node, x)
        return None

    def _sliced(self, node: ir.Node, x: Dims) -> Entries | None:
        starts, ends = self._read(node, 1), self._read(node, 2)
        if starts is None or ends is None:
            return None
        axes = integers(node, 3, list(range(len(starts))))
        steps = integers(node, 4, [1] * len(starts))
        if axes is None or steps is None:
            return None
        result: list[Dim | None] = list(x)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
            if start and end and step == 1:
                result[axis] = self._extent(x[axis], start, end)
            else:
                result[axis] = None
        return result

    def _extent(self, size: Dim, start: Dim, end: Dim) -> Dim | None:
        """The length of ``range(size)[start:end]``."""
        first, last = start.number, end.number
        if first is None or last is None:
            return self._unknowns.least(size, end) if first == 0 and _size(end) else None
        if size.number is not None:
            return fixed(len(range(size.number)[first:last]))
        return size if first == 0 and last >= FAR else None

    def _compute(self, node: ir.Node, shape: Dims) -> Entries | None:
        """The elements of a short result."""
        if node.op_type == "Shape":
            return _shape_part(node, shape)
        operands = [self._read(node, index) for index in range(len(node.inputs))]
        x = operands[0]
        if x is None:
            return None
        match node.op_type:
            case "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
                return x
            case "Cast" if node.attributes.get_int("to") in _INTEGERS:
                return x
            case "Concat" if None not in operands:
                return [entry for part in operands for entry in part or ()]
            case "Gather" if constant(required(node, 1)) is not None:
                return [x[i] if -len(x) <= i < len(x) else None for i in integers(node, 1) or ()]
            case "Slice" if integers(node, 4, [1]) == [1]:
                starts, ends = integers(node, 1), integers(node, 2)
                return x[starts[0] : ends[0]] if starts and ends else None
            case "Equal" | "Mul" | "Where" if all(operands):
                parts = [list(part or ()) for part in operands]
                length = max(map(len, parts))
                rows = zip(*(part * (length // len(part)) for part in parts), strict=False)
                return [_combine(node.op_type, *row) for row in rows]
        return None


def _size(dim: Dim | None) -> Dim | None:
    """``dim``, if it cannot be negative."""
    return dim if dim is not None and dim.factor > 0 else None


def _shape_part(node: ir.Node, shape: Dims) -> Dims:
    return shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]


def _reshaped(x: Dims, target: Entries, allow_zero: bool) -> Entries:
    copied = () if allow_zero else x
    dims = [copied[i] if dim == ZERO and i < len(copied) else dim for i, dim in enumerate(target)]
    stated = [dim for dim in dims if dim is not None and _size(dim)]
    rest = quotient(product(x), product(stated)) if len(stated) == len(dims) - 1 else None
    return [rest if dim == _REST else _size(dim) for dim in dims]


def _combine(op_type: str, a: Dim | None, b: Dim | None, c: Dim | None = None) -> Dim | None:
    """One element of an Equal, Mul or Where. Exporters turn Expand's -1 into 1 with these."""
    if op_type == "Where":
        return b if a == ONE else c if a == ZERO else None
    if a is None or b is None:
        return None
    if op_type == "Mul":
        result = product((a, b))
        return result if len(result.unknowns) <= _SHORT and abs(result.factor) < FAR else None
    differ = a.factor * b.factor < 0 or not (a.unknowns or b.unknowns)
    return ONE if a == b else ZERO if differ else None
