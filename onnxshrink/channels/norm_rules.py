"""Rules for normalisations, whose statistics may reach across channels."""

import onnx_ir as ir

from onnxshrink.channels.cuts import cut_count
from onnxshrink.channels.tracer import Rule, Tracer, along, spanned
from onnxshrink.graph.axes import axis_routes
from onnxshrink.graph.edit import required
from onnxshrink.graph.operators import NORMS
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


def _normalised(tracer: Tracer, node: ir.Node) -> Array | None:
    """Take the labels of a node's input if its statistics take in all of the channels."""
    labels, routes = tracer.labels.get(required(node, 0)), axis_routes(node, tracer.shape)
    if labels is None or routes is None or any(axis in routes[0] for axis in spanned(labels)):
        return None
    tracer.normalised.append(labels)
    return tracer.take(node)


def layer_norm(tracer: Tracer, node: ir.Node) -> None:
    if (labels := _normalised(tracer, node)) is None:
        tracer.pass_through(node)
        return
    for slot in (1, 2):
        tracer.follow(node, slot, labels)
    tracer.give(node.outputs[0], labels)


def mean(tracer: Tracer, node: ir.Node) -> None:
    """A ReduceMean over all channels that keeps its axes is part of a written-out layer norm."""
    if not node.attributes.get_int("keepdims", 1) or _normalised(tracer, node) is None:
        tracer.pass_through(node)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), per_channel),
    **dict.fromkeys(NORMS, layer_norm),
    "GroupNormalization": group_norm,
    "LRN": local_norm,
    "ReduceMean": mean,
}
