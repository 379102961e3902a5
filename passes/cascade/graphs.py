"""The nodes of a cheap stage: a smaller image, pooled features, a head, and its tests."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import Padding
from onnxshrink.graph.edit import Editor, ints, name_of, remove_unused
from onnxshrink.graph.operators import set_argument
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers.exits import IS_EXIT
from onnxshrink.solve.ridge import Distance
from onnxshrink.utils.arrays import Array

from .trunk import Exit, Size, Trunk


def _floats(array: Any) -> Array:
    return np.asarray(array, np.float32)


class Builder:
    """Adds stages to a copy of the model. Stages of one resolution share what they compute."""

    def __init__(self, trunk: Trunk, padding: Padding | None) -> None:
        self._trunk, self._padding, self.model = trunk, padding, trunk.model.clone()
        graph, self._editor = self.model.graph, Editor(self.model)
        self._values = {
            name_of(x): x for x in (*graph.inputs, *(x for n in graph for x in n.outputs))
        }
        self.scores = self._values[trunk.scores]
        self._twins: dict[Size, dict[ir.Value | None, ir.Value]] = {}
        self._pooled: dict[Exit, ir.Value] = {}
        # New nodes go ahead of this one, which the final scores replace.
        self._end = self._editor.op_after(graph[-1], "Identity", self.scores).producer()
        self._readers = [x for x in self.scores.consumers() if x is not self._end]

    def op(self, op_type: str, *inputs: ir.Value | Array | None, **attributes: Any) -> ir.Value:
        return self._node(op_type, *inputs, **attributes).outputs[0]

    def _node(self, op_type: str, *inputs: ir.Value | Array | None, **attributes: Any) -> ir.Node:
        assert self._end is not None
        name = self._editor.fresh(f"cascade/{op_type}")
        return self._editor.node(self._end, op_type, inputs, name=name, **attributes)

    def _reduce(self, op_type: str, x: ir.Value, axes: Iterable[int], keep: bool) -> ir.Value:
        node = self._node(op_type, x, keepdims=int(keep))
        set_argument(self._editor, node, "axes", 1, list(axes))
        return node.outputs[0]

    def tensor(self, at: Exit) -> ir.Value:
        """The exit's tensor. At a lower resolution, twins of the nodes compute it."""
        value, image = self._values[at.value], self._values.get(self._trunk.image)
        if not at.size:
            return value
        if at.size not in self._twins:
            leading = self.op("Slice", self.op("Shape", image), ints(0), ints(2))
            sizes = self.op("Concat", leading, ints(*at.size), axis=0)
            resized = self.op("Resize", image, None, None, sizes, mode="linear")
            self._twins[at.size] = {image: resized}
        twins = self._twins[at.size]
        assert self._end is not None
        for node in ancestors([value], {self._trunk.image}):
            if node.outputs[0] not in twins and any(x in twins for x in node.inputs):
                twin = self._editor.copy(self._end, node, [twins.get(x, x) for x in node.inputs])
                twins |= zip(node.outputs, twin.outputs, strict=True)
        return twins[value]

    def _real(self, at: Exit) -> ir.Value | None:
        """``[batch, tokens, 1]``: true at the real tokens, if the exit's tensor is padded."""
        shapes, padding = self._trunk.shapes, self._padding
        padded = padding and not at.channels_first and shapes[at.value][:-1] == shapes[padding.name]
        return self._mask if padded else None

    @cached_property
    def _mask(self) -> ir.Value:
        assert self._padding is not None
        mask = self.op("Cast", self._values[self._padding.name], to=ir.DataType.BOOL)
        return self.op("Unsqueeze", mask if self._padding.real else self.op("Not", mask), ints(2))

    def pooled(self, at: Exit) -> ir.Value:
        """``[batch, features]``: the mean, beside the first token or the largest pixel."""
        if at not in self._pooled:
            x, rank = self.tensor(at), len(self._trunk.shapes[at.value])
            self._pooled[at] = x if rank == 2 else self._pool(at, x, rank)
        return self._pooled[at]

    def _pool(self, at: Exit, x: ir.Value, rank: int) -> ir.Value:
        axes = range(2, rank) if at.channels_first else range(1, rank - 1)
        reduce = partial(self._reduce, axes=axes, keep=False)
        if (real := self._real(at)) is None:
            mean = reduce("ReduceMean", x)
        else:
            count = reduce("ReduceSum", self.op("Cast", real, to=ir.DataType.FLOAT))
            mean = self.op("Div", reduce("ReduceSum", self.op("Where", real, x, _floats(0))), count)
        if self._trunk.per_token:
            return mean
        tokens = rank == 3 and not at.channels_first
        other = (
            self.op("Gather", x, np.array(0, np.int64), axis=1)
            if tokens
            else reduce("ReduceMax", x)
        )
        return self.op("Concat", mean, other, axis=1)

    def features(self, at: Exit) -> ir.Value:
        """What the exit's head reads."""
        return self.tensor(at) if self._trunk.per_token else self.pooled(at)

    def head(self, at: Exit, weight: Array, bias: Array) -> ir.Value:
        """A scalar ``weight`` only scales the model's own scores."""
        product = self.op("MatMul" if weight.ndim else "Mul", self.features(at), _floats(weight))
        return self.op("Add", product, _floats(bias))

    def leads(self, at: Exit, scores: ir.Value, exclusive: bool, least: float) -> ir.Value:
        """For each row, whether all of its answers lead their rivals by more than ``least``."""
        if exclusive:
            top = self._node("TopK", scores, ints(2), outputs=2).outputs[0]
            lead = self.op("Sub", *self._node("Split", top, ints(1, 1), axis=-1, outputs=2).outputs)
        else:
            lead = self._reduce("ReduceMin", self.op("Abs", scores), [-1], keep=True)
        if self._trunk.per_token:
            if (real := self._real(at)) is not None:
                lead = self.op("Where", real, lead, _floats(np.inf))
            lead = self._reduce("ReduceMin", lead, [1], keep=True)
        return self.op("Greater", lead, _floats(least))

    def is_near(self, at: Exit, distance: Distance, most: float) -> ir.Value:
        """For each row, whether its features are like those of the samples."""
        centred = self.op("Sub", self.pooled(at.watched or at), _floats(distance.mean))
        scaled = self.op("Mul", centred, _floats(distance.gain))
        directions = self.op("Cast", distance.directions.astype(np.float16), to=ir.DataType.FLOAT)
        parts = scaled, self.op("MatMul", scaled, directions)
        squares = (self._reduce("ReduceSumSquare", each, [1], keep=True) for each in parts)
        near = self.op("Less", self.op("Sub", *squares), _floats(most))
        return self.op("Unsqueeze", near, ints(2)) if self._trunk.per_token else near

    @cached_property
    def detail(self) -> ir.Value:
        """``[batch, 1]``: the mean step between neighbouring pixels, which a resize would hide."""
        image, axes, steps = self._values[self._trunk.image], ints(2, 3), ints(4, 4)
        ends = (ints(0, 0), ints(-1, -1)), (ints(1, 1), ints(1 << 30, 1 << 30))
        difference = self.op("Sub", *(self.op("Slice", image, *x, axes, steps) for x in ends))
        return self._reduce("ReduceMean", self.op("Flatten", self.op("Abs", difference)), [1], True)

    def has_detail(self, least: float, most: float) -> ir.Value:
        """For each row, whether the image is neither more blurred nor noisier than the samples."""
        above = self.op("GreaterOrEqual", self.detail, _floats(least))
        return self.op("And", above, self.op("LessOrEqual", self.detail, _floats(most)))

    def exit(self, sure: ir.Value, early: ir.Value, later: ir.Value) -> ir.Value:
        node = self._node("Where", sure, early, later)
        IS_EXIT.set(node, True)
        return node.outputs[0]

    def finish(self, scores: ir.Value) -> ir.Model:
        """The model, with these scores in place of its own."""
        others = [x for x in self.scores.consumers() if x not in self._readers]
        self._editor.replace(self.scores, scores, keep=others)
        scores.type = ir.TensorType(ir.DataType.FLOAT)
        self.model.graph.sort()
        remove_unused(self.model)
        return self.model

    def showing(self, values: Iterable[ir.Value]) -> ir.Model:
        """The model, with only these values as its outputs."""
        self.model.graph.outputs.clear()
        self.model.graph.outputs.extend(dict.fromkeys(values))
        remove_unused(self.model)
        return self.model
