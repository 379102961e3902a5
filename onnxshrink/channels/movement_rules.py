"""Rules for operators that move channels about."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import varying_axes
from onnxshrink.channels.shape_cuts import ShapeCut, SliceCut, SplitCut, TargetCut, integers
from onnxshrink.channels.tracer import Rule, Shape, Tracer, along, spanned
from onnxshrink.graph.edit import is_op, operand, required
from onnxshrink.utils.arrays import Array

_SIZES = 3  # The input of Resize that gives the output's shape.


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
    source = target.producer()
    parts = source.inputs if source is not None and is_op(source, "Concat") else ()
    pieces = tuple(tracer.shape(part)[0] for part in parts if part is not None)
    tracer.cuts.append(TargetCut(labels, node, slot, tracer.shape(target)[0], pieces))


def reshape(tracer: Tracer, node: ir.Node) -> None:
    if node.op_type == "Squeeze" and not integers(node, "axes", 1):
        return  # It would also squeeze a channel axis that has shrunk to 1.
    if (labels := tracer.take(node)) is not None:
        labels = _reshaped(labels, tracer.shape(required(node, 0)), tracer.shape(node.outputs[0]))
        if node.op_type == "Reshape":
            _retarget(tracer, node, 1, labels)
        tracer.give(node.outputs[0], labels)


def transpose(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is not None:
        tracer.give(node.outputs[0], labels.transpose(node.attributes.get_ints("perm")))


def expand(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is not None:
        labels = labels[(None,) * (len(tracer.shape(node.outputs[0])) - labels.ndim)]
        _retarget(tracer, node, 1, labels)
        tracer.give(node.outputs[0], labels)


def stretch(tracer: Tracer, node: ir.Node) -> None:
    """Pad, Tile and Resize: channels pass along the axes that keep their size."""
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
        tracer.cuts.append(ShapeCut(labels, node))


def concat(tracer: Tracer, node: ir.Node) -> None:
    rank, slots = len(tracer.shape(node.outputs[0])), range(len(node.inputs))
    axis = node.attributes.get_int("axis", 0) % rank
    found = [tracer.take(node, slot) for slot in slots]
    if all(labels is None or spanned(labels) == [axis] for labels in found):
        lines = [tracer.line(node, slot, axis) for slot in slots]
        tracer.give(node.outputs[0], along(np.concatenate(lines), axis, rank))
        return
    shapes = {slot: tracer.shape(required(node, slot)) for slot in slots}
    found = [tracer.merge(labels, [axis], node) for labels in found]
    tracer.unsteady += [labels for labels in found if labels is not None]
    tracer.give(node.outputs[0], tracer.combine(node, shapes, found, rank))


def split(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is None:
        return
    axis = node.attributes.get_int("axis", 0) % labels.ndim
    parts: list[Array | None]
    if spanned(labels) == [axis]:
        starts = np.cumsum([0] + [tracer.shape(value)[axis] for value in node.outputs[:-1]])
        tracer.cuts.append(SplitCut(labels.ravel(), node, starts))
        parts = list(np.split(labels, starts[1:], axis))
    else:
        parts = [tracer.merge(labels, [axis], node)] * len(node.outputs)
    for value, part in zip(node.outputs, parts, strict=True):
        tracer.give(value, part)


def slice_(tracer: Tracer, node: ir.Node) -> None:
    starts, ends, axes, steps = (
        integers(node, name, slot)
        for slot, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if axes is None or not (axes or starts) or (labels := tracer.take(node)) is None:
        return
    axes = [axis % labels.ndim for axis in axes or range(len(starts or ()))]
    axis, *others = spanned(labels)
    if others or axis not in axes or not (starts and ends) or steps is None or {*steps} - {1}:
        tracer.give(node.outputs[0], tracer.merge(labels, axes, node))
        return
    index = axes.index(axis)
    tracer.cuts.append(SliceCut(labels.ravel(), node, index))
    tracer.give(
        node.outputs[0], along(labels.ravel()[starts[index] : ends[index]], axis, labels.ndim)
    )


def gather(tracer: Tracer, node: ir.Node) -> None:
    axis = node.attributes.get_int("axis", 0)
    if (labels := tracer.merge(tracer.take(node), [axis], node)) is not None:
        axis %= labels.ndim
        picked = (1,) * len(tracer.shape(required(node, 1)))
        tracer.give(
            node.outputs[0],
            labels.reshape(*labels.shape[:axis], *picked, *labels.shape[axis + 1 :]),
        )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), reshape),
    **dict.fromkeys(("Pad", "Resize", "Tile", "Upsample"), stretch),
    "Concat": concat,
    "Expand": expand,
    "Gather": gather,
    "Shape": shape,
    "Slice": slice_,
    "Split": split,
    "Transpose": transpose,
}
