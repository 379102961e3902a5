"""Rules for operators that leave channels where they are."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.channels.cuts import CountCut
from onnxshrink.channels.shape_cuts import integers
from onnxshrink.channels.tracer import Rule, Tracer, along, spanned
from onnxshrink.graph import operators
from onnxshrink.graph.edit import CONTRIB, required
from onnxshrink.utils.arrays import Array

_GELUS = ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
ELEMENTWISE = [*operators.ELEMENTWISE, "Dropout", *(f"{CONTRIB}.{name}" for name in _GELUS)]
_POOLS = [f"{scope}{kind}Pool" for scope in ("", "Global") for kind in ("Average", "Lp", "Max")]
_REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def elementwise(tracer: Tracer, node: ir.Node) -> None:
    shapes = {slot: tracer.shape(v) for slot, v in enumerate(node.inputs) if v is not None}
    found = [tracer.take(node, slot) for slot in shapes]
    rank = len(tracer.shape(node.outputs[0]))
    tracer.give(node.outputs[0], tracer.combine(node, shapes, found, rank))


def per_channel(tracer: Tracer, node: ir.Node) -> None:
    """Works on each channel of axis 1 alone. Further inputs hold one number for each."""
    line = tracer.line(node, 0, 1)
    for slot in range(1, len(node.inputs)):
        tracer.follow(node, slot, line)
    tracer.give(node.outputs[0], along(line, 1, len(tracer.shape(node.outputs[0]))))


def group_norm(tracer: Tracer, node: ir.Node) -> None:
    per_channel(tracer, node)
    if (labels := tracer.labels.get(node.outputs[0])) is None:
        return
    groups = labels.reshape(node.attributes.get_int("num_groups", 1), -1)
    if tracer.shape(required(node, 1)) != (labels.size,):  # Before opset 21: one per group.
        tracer.pin(labels, "normalised with one scale per group")
    tracer.tie(groups, groups[:, :1])
    tracer.cuts.append(CountCut(groups, node, "num_groups"))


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


def softmax(tracer: Tracer, node: ir.Node) -> None:
    rank = len(tracer.shape(node.outputs[0]))
    if node.graph is not None and node.graph.opset_imports.get("", 0) < 13:
        axes = list(range(node.attributes.get_int("axis", 1) % rank, rank))
    else:
        axes = [node.attributes.get_int("axis", -1)]
    tracer.give(node.outputs[0], tracer.merge(tracer.take(node), axes, node))


def reduction(tracer: Tracer, node: ir.Node) -> None:
    if not (axes := integers(node, "axes", 1)):
        return
    labels, keeps = tracer.take(node), node.attributes.get_int("keepdims", 1)
    if node.op_type == "ReduceMean" and keeps and _normalises(tracer, labels, axes):
        return  # A layer norm that is written out.
    if (labels := tracer.merge(labels, axes, node)) is not None:
        tracer.give(node.outputs[0], labels if keeps else labels.squeeze(tuple(axes)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys([*_POOLS, "BatchNormalization", "InstanceNormalization"], per_channel),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS), reduction),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), layer_norm
    ),
    "GroupNormalization": group_norm,
    "LRN": local_norm,
    "Softmax": softmax,
    "LogSoftmax": softmax,
}
