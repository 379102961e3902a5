"""The record that the rules keep while they follow channels through a graph.

Each channel that a layer computes gets a number, its *label*. A tensor's labels are an array of
the tensor's rank that broadcasts to it: ``(1, C, 1, 1)`` behind a Conv, ``(1, heads, 1, size)``
inside attention. Channels that can only go together are *tied*; those that must stay are *pinned*.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import Cut, WeightCut, cut_annotation, cut_constant
from onnxshrink.graph.axes import Route, axis_routes
from onnxshrink.graph.edit import Editor, describe, is_constant, name_of, operand, required
from onnxshrink.layers.layer import Layer
from onnxshrink.utils.arrays import Array, Shapes

type Shape = tuple[int, ...]
#: A rule takes the labels of a node's inputs and labels its outputs.
type Rule = Callable[[Tracer, ir.Node], None]
P = ParamSpec("P")


def spanned(labels: Array) -> list[int]:
    """The axes that carry channels."""
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def along(line: Array, axis: int, rank: int) -> Array:
    """One label per channel, as the labels of a tensor."""
    return line.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


class Tracer:
    def __init__(self, shapes: Shapes, layers: Iterable[Layer]) -> None:
        self.shapes = shapes
        self.layers = {(layer.node, layer.slot): layer for layer in layers}
        self.count = 0
        self.labels: dict[ir.Value, Array] = {}
        self.ties: list[Array] = []  #: Each array holds pairs of labels, as ``(2, pairs)``.
        self.pins: list[tuple[Array, str]] = []
        self.cuts: list[Cut | WeightCut] = []
        #: Channels that take part in statistics over channels: removing one moves the others.
        self.normalised: list[Array] = []
        #: Channels that may vary with the input even if the weights that compute them are zero.
        self.unsteady: list[Array] = []
        #: The inputs that a rule has dealt with. The labels of any other get pinned.
        self.taken: set[tuple[ir.Node, int]] = set()

    def shape(self, value: ir.Value) -> Shape:
        return self.shapes[name_of(value)]

    def fresh(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def take(self, node: ir.Node, slot: int = 0) -> Array | None:
        """The labels of an input. Unless a rule takes them, they get pinned."""
        self.taken.add((node, slot))
        value = operand(node, slot)
        return None if value is None else self.labels.get(value)

    def give(self, value: ir.Value, labels: Array | None) -> None:
        if labels is not None and labels.size > 1 and value.name:
            self.labels[value] = labels
            self.cut(cut_annotation, labels, value)
        else:
            self.pin(labels, "a single channel")

    def cut(
        self,
        edit: Callable[Concatenate[Editor, Array, P], None],
        labels: Array,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Note an edit that is due if any of these channels goes."""
        self.cuts.append(Cut(labels, lambda editor, mask: edit(editor, mask, *args, **kwargs)))

    def tie(self, first: Array, second: Array) -> None:
        if first is not second:
            pairs = np.stack(np.broadcast_arrays(first, second)).reshape(2, -1)
            self.ties.append(pairs[:, pairs[0] != pairs[1]])

    def pin(self, labels: Array | None, reason: str) -> None:
        if labels is not None:
            self.pins.append((labels, reason))

    def fixed(self, count: int, node: ir.Node) -> Array:
        """Labels for channels that come from where they cannot be removed."""
        labels = self.fresh(count)
        self.pin(labels, f"tied to a tensor of fixed width at {describe(node)}")
        return labels

    def merge(
        self, labels: Array | None, axes: Iterable[int], node: ir.Node, why: str = "mixed by"
    ) -> Array | None:
        """Tie the channels along axes that cannot shrink, or pin them if they span no other."""
        if labels is None:
            return None
        chosen = {axis % labels.ndim for axis in axes}
        if chosen.issuperset(spanned(labels)):
            self.pin(labels, f"{why} {describe(node)}")
            return None
        if chosen.isdisjoint(spanned(labels)):
            return labels
        first = labels[tuple(slice(1 if axis in chosen else None) for axis in range(labels.ndim))]
        self.tie(labels, first)
        return first

    def line(self, node: ir.Node, slot: int, axis: int) -> Array:
        """One label per channel of an input that can shrink along this axis alone."""
        shape, labels = self.shape(required(node, slot)), self.take(node, slot)
        others = (other for other in range(len(shape)) if other != axis % len(shape))
        labels = self.merge(labels, others, node)
        return self.fixed(shape[axis], node) if labels is None else labels.ravel()

    def combine(
        self, node: ir.Node, operands: dict[int, Shape], found: Sequence[Array | None], rank: int
    ) -> Array | None:
        """The labels of a result that broadcasts some inputs, given by slot with their shapes.

        ``found`` holds the labels of each. Constants are sliced; the axes that any other
        unlabelled input spans cannot shrink.
        """
        padded = {
            slot: labels if labels.ndim == rank else labels[(None,) * (rank - labels.ndim)]
            for slot, labels in zip(operands, found, strict=True)
            if labels is not None
        }
        if not padded:
            return None
        result = min(padded.values(), key=spanned)
        held: set[int] = set()
        for slot, shape in operands.items():
            if slot in padded and set(spanned(padded[slot])).intersection(spanned(result)):
                self.tie(result, padded[slot])
            elif is_constant(node.inputs[slot]) and shape == self.shape(required(node, slot)):
                self.cut(cut_constant, result, node, slot)
            else:
                self.pin(padded.get(slot), f"crosses other channels at {describe(node)}")
                held.update(axis for axis in range(-len(shape), 0) if shape[axis] > 1)
                self.unsteady.append(result)
        return self.merge(result, held, node, "tied to a tensor of fixed width at")

    def pass_through(self, node: ir.Node) -> None:
        """The default rule: channels follow the axes that pass the node."""
        if (routes := axis_routes(node, self.shape)) is None:
            return
        rank = len(self.shape(node.outputs[0]))
        found = [self._routed(node, slot, route, rank) for slot, route in routes.items()]
        shapes = {slot: self.shape(required(node, slot)) for slot in routes}
        if node.op_type == "MatMul":  # The axis that is summed over does not reach the result.
            shapes = {0: (*shapes[0][:-1], 1), 1: (*shapes[1][:-2], 1, shapes[1][-1])}
        labels = self.combine(node, shapes, found, rank)
        for value in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            self.give(value, labels)
        if labels is not None and node.op_type in ("Concat", "MatMul"):
            self.unsteady.append(labels)  # Each channel also takes in the other operands.

    def _routed(self, node: ir.Node, slot: int, route: Route, rank: int) -> Array | None:
        """The labels of an input, on the axes of the output."""
        axes = range(len(self.shape(required(node, slot))))
        labels = self.merge(self.take(node, slot), set(axes).difference(route), node)
        if labels is None:
            return None
        sizes = {target: labels.shape[axis] for axis, target in route.items()}
        ordered = labels.transpose(sorted(axes, key=lambda axis: route.get(axis, -1)))
        return ordered.reshape([sizes.get(target, 1) for target in range(rank)])

    def follow(self, node: ir.Node, slot: int, labels: Array) -> None:
        """Let an optional input, whose last axes line up with the labels, shrink with them."""
        if (value := operand(node, slot)) is not None:
            shapes = {0: labels.shape, slot: self.shape(value)}
            rank = max(map(len, shapes.values()))
            self.combine(node, shapes, [labels, self.take(node, slot)], rank)
