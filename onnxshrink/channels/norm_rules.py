"""Rules for normalisations, whose statistics may reach across channels."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.channels.cuts import cut_count
from onnxshrink.channels.tracer import Rule, Tracer, along, spanned
from onnxshrink.graph.edit import required
from onnxshrink.graph.operators import NORMS, argument
from onnxshrink.utils.arrays import Array


def per_channel(tracer: Tracer, node: ir.Node) -> None:
    """The node treats each channel of axis 1 alone, and its other inputs hold a number for each."""
    line = tracer.line(node, 0, 1)
    for slot in range(1, len(node.inputs)):
        tracer.follow(node, slot, line)
    tracer.give(node.outputs[0], along(line, 1, len(tracer.shape(node.outputs[0]))))


def group_norm(tracer: Tracer, node: ir.Node) -> None:
    per_channel(tracer, node)
    if (labels := tracer.labels.get(node.outputs[0])) is None:
        return
    groups = labels.reshape(node.attributes.get_int("num_groups", 1), -1)
    if tracer.shape(required(node, 1)) != (labels.size,):  # Opsets below 21 scale whole groups.
        tracer.pin(labels, "normalised with one scale per group")
    tracer.tie(groups, groups[:, :1])
    tracer.cut(cut_count, groups, node, "num_groups")


def local_norm(tracer: Tracer, node: ir.Node) -> None:
    if (labels := tracer.take(node)) is not None:
        tracer.normalised.append(labels)
        tracer.give(node.outputs[0], labels)


def _normalises(tracer: Tracer, labels: Array | None, axes: list[int]) -> bool:
    """Note whether statistics over these axes take in all of the channels."""
    if labels is None or not {axis % labels.ndim for axis in axes}.issuperset(spanned(labels)):
        return False
    tracer.normalised.append(labels)
    return True


def layer_norm(tracer: Tracer, node: ir.Node) -> None:
    rank, labels = len(tracer.shape(node.outputs[0])), tracer.take(node)
    axes = list(range(node.attributes.get_int("axis", -1) % rank, rank))
    if not _normalises(tracer, labels, axes):
        labels = tracer.merge(labels, axes, node)
    if labels is not None:
        for slot in (1, 2):
            tracer.follow(node, slot, labels)
        tracer.give(node.outputs[0], labels)


def mean(tracer: Tracer, node: ir.Node) -> None:
    """A ReduceMean over all channels that keeps its axes is part of a written-out layer norm."""
    axes, labels = argument(node, "axes", 1), tracer.labels.get(required(node, 0))
    keeps = node.attributes.get_int("keepdims", 1)
    if axes and keeps and _normalises(tracer, labels, axes):
        tracer.take(node)
    else:
        tracer.pass_through(node)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), per_channel),
    **dict.fromkeys(NORMS, layer_norm),
    "GroupNormalization": group_norm,
    "LRN": local_norm,
    "ReduceMean": mean,
}
