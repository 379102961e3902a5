"""Where a model could stop early, and at which lower resolutions it could run."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.evaluation.pairs import row_count
from onnxshrink.graph.edit import is_op, name_of
from onnxshrink.graph.flow import SHAPE_READERS, bottlenecks, dependents
from onnxshrink.graph.operators import made_by
from onnxshrink.graph.segment import ancestors, reads, subgraphs
from onnxshrink.layers.layer import Kind, find_layers
from onnxshrink.runtime.session import RunError
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Shapes

from ..gridding import require_opset

_OPSET = 13
_DECIDING = ("Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "TopK", "Greater", "Less", "Cast")
#: Operators behind the scores that change neither the answer nor the point at which it flips.
_PLAIN = (
    *("Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "Identity", "Cast", "Reshape", "Squeeze"),
    *("Flatten", "Concat", "Sub", "Normalizer", "ZipMap", "ArrayFeatureExtractor"),
)
_SCALES = (0.3, 0.43, 0.57, 0.72)  # The lower resolutions, as shares of each side.
_MOST_CHANNELS = 4  # An image has no more channels than this.
_MOST_FEATURES = 4096
#: A head may have this share of the model's weights, or this many.
_HEAD_SHARE, _HEAD_WEIGHTS = 0.02, 1 << 14

Size = tuple[int, ...]


@dataclass(frozen=True)
class Exit:
    """A tensor that a head can read. It is named after the first layer behind it."""

    layer: str
    value: str
    channels_first: bool = False
    size: Size = ()  #: The resolution at which the model runs up to here, if that is a lower one.
    watched: Exit | None = (
        None  #: Another tensor, if that tells whether an input is like the samples.
    )

    @property
    def name(self) -> str:
        return f"{self.layer} at {'x'.join(map(str, self.size))}" if self.size else self.layer


@dataclass(frozen=True)
class Trunk:
    """A model all of whose outputs follow from one tensor of scores."""

    model: ir.Model  #: The model, at an opset that has all that an exit needs.
    shapes: Shapes
    scores: str  #: The ``[batch, classes]`` or ``[batch, tokens, classes]`` tensor.
    exits: list[Exit]  #: The exits at the model's own resolution, in the order in which they run.
    image: str  #: The tensor that can be resized. Empty if there is none.
    by_rows: bool  #: Whether each input has a row for each sample.

    @property
    def per_token(self) -> bool:
        return len(self.shapes[self.scores]) == 3

    def is_plain(self) -> bool:
        """Whether each output is all of the scores, perhaps normalised, or their best class."""
        ahead = set(
            ancestors(x for n in self.model.graph for x in n.outputs if x.name == self.scores)
        )
        return all(x.op_type in _PLAIN for x in self.model.graph if x not in ahead)

    def sizes(self) -> list[Size]:
        """The lower resolutions. Their sides stay multiples of the usual strides."""
        sides = np.array(self.shapes[self.image][2:] if self.image else ())
        step = 32 if sides.min(initial=1 << 30) >= 128 else 8
        sizes = (tuple(map(int, step * np.rint(scale * sides / step))) for scale in _SCALES)
        return [x for x in dict.fromkeys(sizes) if x and min(x) > step and (x < sides).all()]


def find_trunk(model: ir.Model, context: Context) -> Trunk | str:
    """The exits of a model, or why it has none. The cheap checks come first."""
    if any(map(subgraphs, model.graph)) or any(x.is_initializer() for x in model.graph.inputs):
        return "the model has subgraphs, or inputs with defaults"
    if not len(model.graph) or not list(_runs(model))[-1][1]:
        return "no single tensor of scores gives all outputs"
    model = model.clone()
    if not require_opset(model, context, _OPSET):
        return f"cannot be converted to opset {_OPSET}"
    shapes, feed = context.shapes(model), context.job.feed
    try:
        wider = observe_shapes(model, {name: np.r_[x, x[:1], x[:1]] for name, x in feed.items()})
        rows = row_count(feed), row_count(feed) + 2
    except RunError, IndexError:  # The batch is fixed, or an input has no axis for it.
        wider, rows = shapes, (1, 1)

    def per_row(value: ir.Value) -> bool:
        firsts = (each.get(name_of(value), ())[:1] for each in (shapes, wider))
        return tuple(firsts) == tuple((count,) for count in rows)

    *runs, (_, last) = _runs(model)
    fitting = [x for x in last if per_row(x) and len(shapes[name_of(x)]) in (2, 3)]
    if not fitting or any(x.weight.dtype != ir.DataType.FLOAT for x in find_layers(model)):
        return "the scores are no float32 rows of a batch that may shrink"
    scores, weights = shapes[name_of(fitting[-1])], sum(x.layout.size for x in find_layers(model))
    widest = min(max(_HEAD_SHARE * weights, _HEAD_WEIGHTS) / scores[-1], _MOST_FEATURES)
    layers, found = {x.node: x for x in find_layers(model)}, []
    excluded = context.layers(model)[1]
    for node, run in runs:
        if not run or not all(map(per_row, _gathered(model, run[-1]))):
            continue
        shape, layer = shapes[name_of(run[-1])], layers[node]
        first = (
            layer.kind is Kind.CONV
            and len(shape) > 2
            and shape[1] == shapes[name_of(layer.input)][1]
        )
        aligned = len(scores) == 2 or (shape[:-1] == scores[:-1] and not first)
        if aligned and len(shape) > 1 and shape[1 if first else -1] <= widest:
            found.append(Exit(layer.name, name_of(run[-1]), first))
    if excluded:  # Such a layer must see all inputs, as they are.
        order = [layer.name for layer in find_layers(model)]
        found = [at for at in found if excluded.keys().isdisjoint(order[order.index(at.layer) :])]
    image = _image(model, shapes) if len(scores) == 2 and not excluded else ""
    return Trunk(
        model, shapes, name_of(fitting[-1]), found, image, all(map(per_row, model.graph.inputs))
    )


def _runs(model: ir.Model) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Each layer after the first, with the bottlenecks between it and the layer before.

    The last item has those between the last layer and the first decision. A mask, which no layer
    has computed, may pass by a bottleneck.
    """
    graph, layers = (
        model.graph,
        {x.node for x in find_layers(model) if x.kind is not Kind.EMBEDDING},
    )
    data = dependents(graph, graph.inputs)
    signal = dependents(graph, (v for node in layers for v in node.outputs if v in data))
    last = [node for node in graph if node in layers][-1:]
    run: list[ir.Value] | None = None
    for node, value in bottlenecks(graph, signal):
        if node in layers:
            if run is not None:
                yield node, run
            run, last = [], [] if node in last else last
        elif not last and is_op(node, *_DECIDING):
            break
        if run is not None and value is not None and _is_float(node):
            run.append(value)
    yield graph[-1], run or []


def _is_float(node: ir.Node) -> bool:
    """Whether a node gives floats that another reader can take without harm to a fused kernel."""
    dynamic = is_op(node, "DequantizeLinear") and made_by(node.inputs[0], "DynamicQuantizeLinear")
    return not (dynamic or is_op(node, "QuantizeLinear", "DynamicQuantizeLinear", "Cast"))


def _gathered(model: ir.Model, site: ir.Value) -> set[ir.Value]:
    """The values whose rows the rest of the model reads, or takes sizes from."""
    ahead, data = set(ancestors([site])), dependents(model.graph, model.graph.inputs)
    read = {value for node in model.graph if node not in ahead for value in reads(node)}
    read = {value for value in read if value.producer() in ahead or value.is_graph_input()}
    measuring = ancestors(read - data, {name_of(value) for value in data})
    return data & (read | {x for n in measuring if n.op_type in SHAPE_READERS for x in reads(n)})


def _image(model: ir.Model, shapes: Shapes) -> str:
    """The first ``[batch, channels, height, width]`` floats through which all data passes."""
    graph = model.graph
    passing = (value for _, value in bottlenecks(graph, dependents(graph, graph.inputs)))
    layers = {layer.output for layer in find_layers(model)}
    for value in (*(graph.inputs if len(graph.inputs) == 1 else ()), *filter(None, passing)):
        if not layers.isdisjoint(x for node in ancestors([value]) for x in node.outputs):
            break
        shape = shapes.get(name_of(value), ())
        if len(shape) == 4 and shape[1] <= _MOST_CHANNELS and value.dtype == ir.DataType.FLOAT:
            return name_of(value)
    return ""
