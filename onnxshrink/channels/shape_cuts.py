"""Patching the sizes that a graph spells out or computes.

Exporters do all kinds of arithmetic on shapes, and none of it needs to be understood: a ``Shape``
goes on reporting the old width, and whatever takes a size is given the new one.
"""

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import line_of, shrunk
from onnxshrink.graph.edit import Editor, constant, ints, is_op, required
from onnxshrink.graph.operators import argument, integers, set_argument
from onnxshrink.utils.arrays import Array


def _ratio(axes: range, chosen: Container[int], above: int, below: int) -> tuple[Array, Array]:
    """What to multiply and divide a shape by, to scale the chosen axes alone."""
    first, second = (ints(*(n if axis in chosen else 1 for axis in axes)) for n in (above, below))
    return first, second


def cut_shape(editor: Editor, mask: Array, node: ir.Node) -> None:
    """Let the ``Shape`` of a tensor that shrinks report the old width, if anything reads that."""
    axis, line = line_of(mask)
    axes, sizes = _reported(node, mask.ndim), node.outputs[0]
    read = sizes.is_graph_output() or any(axis in _picked(n, axes) for n in sizes.consumers())
    if read and axis in axes:
        report_old_shape(editor, node, mask.ndim, [axis], len(line), int(line.sum()))


def report_old_shape(
    editor: Editor, shape: ir.Node, rank: int, axes: Container[int], old: int, new: int
) -> None:
    """Let a ``Shape`` go on giving the sizes from before these axes shrank from old to new."""
    sizes, (above, below) = shape.outputs[0], _ratio(_reported(shape, rank), axes, old, new)
    product = editor.op_after(shape, "Mul", sizes, above)
    restored = editor.op_after(product.producer(), "Div", product, below)
    editor.replace(sizes, restored, keep=[product.producer()])


def _reported(shape: ir.Node, rank: int) -> range:
    """The axes whose sizes a ``Shape`` gives."""
    return range(rank)[shape.attributes.get_int("start") : shape.attributes.get_int("end")]


def _picked(reader: ir.Node, axes: range) -> Sequence[int]:
    """The axes whose sizes a reader of a ``Shape`` may look at."""
    if is_op(reader, "Gather") and (indices := integers(reader, 1)):
        return [axes[index] for index in indices]
    return axes


def cut_target(
    editor: Editor, mask: Array, node: ir.Node, slot: int, length: int, pieces: Sequence[int]
) -> None:
    """Narrow the shape that a Reshape, Resize or Expand is asked for. The mask is its output's.

    That shape has ``length`` entries, since Expand may leave out leading axes. If a Concat
    computes it, ``pieces`` are the lengths of the parts.
    """
    axis, line = line_of(mask)
    index, target = axis + length - mask.ndim, required(node, slot)
    if index < 0:
        return
    if (sizes := constant(target)) is not None:
        editor.set_constant(node, slot, _patched(sizes, index, line))
        return
    if (concat := target.producer()) is not None and pieces:
        piece = int(np.searchsorted(np.cumsum(pieces), index, side="right"))
        parts: list[ir.Value | Array | None] = list(concat.inputs)
        if (sizes := constant(concat.inputs[piece])) is not None:
            parts[piece] = patched = _patched(sizes, index - sum(pieces[:piece]), line)
            if (patched != sizes).any():
                node.replace_input_with(slot, editor.op(node, "Concat", *parts, axis=0))
            return
    above, below = _ratio(range(length), [index], int(line.sum()), len(line))
    if is_op(node, "Expand"):  # Its input has the width, and a size of 1 leaves that alone.
        target = editor.op(node, "Where", below > 1, np.ones(1, np.int64), target)
    else:
        target = editor.op(node, "Div", editor.op(node, "Mul", target, above), below)
    node.replace_input_with(slot, target)


def _patched(sizes: Array, index: int, line: Array) -> Array:
    patched = sizes.copy()
    if sizes[index] > 1:  # A smaller entry means "as the input" or "the rest".
        patched[index] = shrunk(int(sizes[index]), line)
    return patched


def cut_split(editor: Editor, mask: Array, node: ir.Node, starts: Array) -> None:
    """Resize the parts of a Split along the channels, which start at these positions."""
    node.attributes.pop("num_outputs", None)
    set_argument(editor, node, "split", 1, np.add.reduceat(mask.astype(np.int64), starts).tolist())


def cut_slice(editor: Editor, mask: Array, node: ir.Node, index: int) -> None:
    """Move the constant bounds of a Slice. The channel axis is at ``index`` in their lists."""
    for slot, name in enumerate(("starts", "ends"), 1):
        bounds = argument(node, name, slot) or []
        bounds[index] = int(mask[: bounds[index]].sum())
        set_argument(editor, node, name, slot, bounds)
