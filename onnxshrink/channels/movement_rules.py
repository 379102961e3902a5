"""Rules for operators that regroup channels, or that spell out how many there are."""

import math

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import varying_axes
from onnxshrink.channels.shape_cuts import cut_shape, cut_slice, cut_split, cut_target
from onnxshrink.channels.tracer import Rule, Shape, Tracer, along, spanned
from onnxshrink.graph.edit import operand, required
from onnxshrink.graph.operators import RESHAPES, argument, made_by, selected
from onnxshrink.utils.arrays import Array

_SIZES = 3  # This input of Resize gives the output's shape.


def _reshaped(labels: Array, old: Shape, new: Shape) -> Array:
    """The labels of a reshaped tensor, spelled out only over the axes that they touch."""
    first, *_, last = spanned(labels) * 2
    outer, inner = math.prod(old[:first]), math.prod(old[last + 1 :])
    start = max(i for i in range(len(new)) if outer % math.prod(new[:i]) == 0)
    stop = min(i for i in range(start, len(new) + 1) if inner % math.prod(new[i:]) == 0)
    spread = np.broadcast_to(
        labels.reshape(1, *labels.shape[first : last + 1], 1),
        (outer // math.prod(new[:start]), *old[first : last + 1], inner // math.prod(new[stop:])),
    ).reshape([size if start <= axis < stop else 1 for axis, size in enumerate(new)])
    kept = varying_axes(spread)
    return spread[tuple(slice(None if axis in kept else 1) for axis in range(len(new)))].copy()


def _retarget(tracer: Tracer, node: ir.Node, slot: int, labels: Array) -> None:
    target = required(node, slot)
    parts = source.inputs if (source := made_by(target, "Concat")) else ()
    pieces = tuple(tracer.shape(part)[0] for part in parts if part is not None)
    tracer.cut(cut_target, labels, node, slot, tracer.shape(target)[0], pieces)


def reshape(tracer: Tracer, node: ir.Node) -> None:
    if node.op_type == "Squeeze" and not argument(node, "axes", 1):
        return  # Without axes, it would also squeeze a channel axis that has shrunk to 1.
    if (labels := tracer.take(node)) is not None:
        labels = _reshaped(labels, tracer.shape(required(node, 0)), tracer.shape(node.outputs[0]))
        if node.op_type == "Reshape":
            _retarget(tracer, node, 1, labels)
        tracer.give(node.outputs[0], labels)


def expand(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is not None:
        labels = labels[(None,) * (len(tracer.shape(node.outputs[0])) - labels.ndim)]
        _retarget(tracer, node, 1, labels)
        tracer.give(node.outputs[0], labels)


def stretch(tracer: Tracer, node: ir.Node) -> None:
    """Channels pass a Pad, Tile or Resize along the axes that keep their size."""
    if "axes" in node.attributes:
        return
    old, new = tracer.shape(required(node, 0)), tracer.shape(node.outputs[0])
    changed = (axis for axis in range(len(old)) if old[axis] != new[axis])
    labels = tracer.merge(tracer.take(node), changed, node)
    sizes = operand(node, _SIZES) if node.op_type == "Resize" else None
    if labels is not None and sizes is not None and tracer.shape(sizes)[0]:
        _retarget(tracer, node, _SIZES, labels)
    tracer.give(node.outputs[0], labels)


def shape(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is not None:
        tracer.cut(cut_shape, labels, node)


def concat(tracer: Tracer, node: ir.Node) -> None:
    rank, slots = len(tracer.shape(node.outputs[0])), range(len(node.inputs))
    axis = node.attributes.get_int("axis", 0) % rank
    found = [tracer.take(node, slot) for slot in slots]
    if all(labels is None or spanned(labels) == [axis] for labels in found):
        lines = [tracer.line(node, slot, axis) for slot in slots]
        tracer.give(node.outputs[0], along(np.concatenate(lines), axis, rank))
    else:
        tracer.pass_through(node)


def split(tracer: Tracer, node: ir.Node) -> None:
    axis = node.attributes.get_int("axis", 0) % len(tracer.shape(node.outputs[0]))
    if (labels := tracer.take(node)) is None or spanned(labels) != [axis]:
        tracer.pass_through(node)
        return
    starts = np.cumsum([0] + [tracer.shape(value)[axis] for value in node.outputs[:-1]])
    tracer.cut(cut_split, labels.ravel(), node, starts)
    for value, part in zip(node.outputs, np.split(labels, starts[1:], axis), strict=True):
        tracer.give(value, part)


def slice_(tracer: Tracer, node: ir.Node) -> None:
    labels = tracer.labels.get(required(node, 0))
    if labels is None or (bounds := selected(node, labels.ndim)) is None:
        return
    axis, *others = spanned(labels)
    if others or (span := bounds.get(axis)) is None:
        tracer.pass_through(node)
        return
    line = tracer.line(node, 0, axis)
    tracer.cut(cut_slice, line, node, list(bounds).index(axis))
    tracer.give(node.outputs[0], along(line[slice(*span)], axis, labels.ndim))


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, reshape),
    **dict.fromkeys(("Pad", "Resize", "Tile", "Upsample"), stretch),
    "Concat": concat,
    "Expand": expand,
    "Shape": shape,
    "Slice": slice_,
    "Split": split,
}
