"""Finding where tokens can merge: behind each attention, where one tensor carries everything."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.core.context import EXCLUDED, Context
from onnxshrink.graph.edit import constant, is_op, name_of, required
from onnxshrink.graph.flow import bottlenecks, dependents
from onnxshrink.graph.symbolic import SymbolicShapes
from onnxshrink.io.opset import opset
from onnxshrink.layers.layer import Layer, find_layers
from onnxshrink.runtime.session import RunError
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Shapes

from ..gridding import require_opset
from .axes import Flow

_OPSET = 13
_FEWEST_TOKENS = 8
NO_ATTENTION = "no attention that is written out with a Softmax"
_BYPASSED = "no tensor alone carries the tokens, as with a padding mask or a single block"


@dataclass(frozen=True)
class MergePoint:
    """A tensor at which tokens can merge. It is named after the first layer behind it."""

    tokens: str  #: The ``[batch, tokens, channels]`` tensor.
    seen: str  #: The input of that layer, by which tokens are compared.


@dataclass(frozen=True)
class Stream:
    model: ir.Model  #: The model, at an opset that has all that a merge needs.
    flow: Flow
    points: dict[str, MergePoint]  #: The merge points, in the order in which they run.
    doubled: Shapes  #: The shapes when each free batch axis is twice as long.

    def layers_from(self, point: str) -> list[Layer]:
        """The layers that see fewer tokens after a merge at this point."""
        layers = find_layers(self.model)
        first = [layer.name for layer in layers].index(point)
        return [layer for layer in layers[first:] if self.flow.of(layer.input)]


def find_stream(model: ir.Model, context: Context) -> Stream | str:
    """The merge points of a model, or why it has none. The cheap checks come first."""
    if not any(is_op(node, "Softmax") and node.outputs[0].uses() for node in model.graph):
        return NO_ATTENTION
    if isinstance(found := _candidates(model), str):
        return found
    if opset(model) < _OPSET:
        model = model.clone()
        if not require_opset(model, context, _OPSET):
            return f"cannot be converted to opset {_OPSET}"
        return find_stream(model, context)
    shapes, excluded = context.shapes(model), context.layers(model)[1]
    layers, reason = find_layers(model), "too few tokens"
    for start in found:
        if len(shape := shapes.get(name_of(start), ())) != 3 or shape[1] < _FEWEST_TOKENS:
            continue
        flow = Flow(model, start, shapes)
        behind = [layer for layer in layers if flow.of(layer.input)]
        if obstacle := _obstacle(model, flow, behind, excluded, context):
            reason = obstacle
        elif points := _merge_points(model, flow, found, behind):
            doubled = _doubled(model, context)
            return Stream(model, flow, points, doubled) if doubled else "the batch is not free"
    return reason


def _candidates(model: ir.Model) -> list[ir.Value] | str:
    """The first bottleneck behind each Softmax that may hold enough tokens, or why none does."""
    shapes, found, attended = SymbolicShapes(model.graph), [], False
    fixed = all(
        value.shape is not None and all(isinstance(size, int) for size in value.shape[1:])
        for value in model.graph.inputs
    )
    data = dependents(model.graph, model.graph.inputs)
    for node, bottleneck in bottlenecks(model.graph, data):
        attended |= is_op(node, "Softmax") and node.outputs[0] in data
        shape = shapes.of(bottleneck)
        count = shape[1].number if shape is not None and len(shape) == 3 else None
        unsuited = (shape is not None and len(shape) != 3) or (count and count < _FEWEST_TOKENS)
        if attended and bottleneck is not None and not unsuited:
            found.append((bottleneck, fixed or count is not None))
            attended = False
    if not found:
        return _BYPASSED
    return [value for value, steady in found if steady] or "the number of tokens is not fixed"


def _obstacle(
    model: ir.Model, flow: Flow, behind: list[Layer], excluded: dict[str, str], context: Context
) -> str | None:
    if flow.obstacle:
        return flow.obstacle
    if any(layer.name in excluded for layer in behind):
        return EXCLUDED
    if any(layer.weight.dtype != ir.DataType.FLOAT for layer in behind):
        return "not float32"
    masks = [required(n, flow.masks[name_of(n)]) for n in model.graph if n.name in flow.masks]
    if dependents(model.graph, model.graph.inputs).intersection(masks):
        return _BYPASSED
    arrays = [array for mask in masks if (array := constant(mask)) is not None]
    if computed := [mask for mask in dict.fromkeys(masks) if constant(mask) is None]:
        if any(mask.producer() is None for mask in computed):
            return _BYPASSED
        cache = ActivationCache(model, context.job.validation.samples.head(1))
        arrays += [spool[0] for spool in cache.fetch(*computed)]
    return "attention has a mask or a bias by position" if any(map(np.any, arrays)) else None


def _merge_points(
    model: ir.Model, flow: Flow, bottlenecks: list[ir.Value], behind: list[Layer]
) -> dict[str, MergePoint]:
    readers, points, bottleneck = {layer.node: layer for layer in behind}, {}, None
    for node in model.graph:
        if bottleneck is not None and (layer := readers.get(node)):
            points[layer.name] = MergePoint(name_of(bottleneck), name_of(layer.input))
            bottleneck = None
        if (value := node.outputs[0]) in bottlenecks and flow.of(value) == {1: 1}:
            shape = flow.shapes[name_of(value)]
            bottleneck = value if shape[:-1] == (flow.batch, flow.count) else None
    return points


def _doubled(model: ir.Model, context: Context) -> Shapes | None:
    feed = dict(context.job.feed)
    for value in model.graph.inputs:
        free = value.shape is None or (len(value.shape) and not isinstance(value.shape[0], int))
        if free and (name := name_of(value)) in feed and feed[name].ndim:
            feed[name] = np.concatenate([feed[name]] * 2)
    try:
        return observe_shapes(model, feed)
    except RunError:
        return None
