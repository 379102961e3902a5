"""Evening out the ranges of an activation's channels, so that one scale serves them all.

Dividing channel ``c`` by ``s[c]``, and multiplying the weights that read it, changes no result.
The division goes into the layers or the normalisation that make the tensor, through operators
with ``f(x / s) = f(x) / s``: this is cross-layer equalization, over whole residual streams.
Where that is blocked, a matrix product with outliers in its input gets a Mul, as in SmoothQuant.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.axes import axis_routes
from onnxshrink.graph.edit import (
    Editor,
    constant,
    content,
    is_op,
    name_of,
    operand,
    required,
    sole_reader,
)
from onnxshrink.graph.operators import POOLS, RESHAPES, made_by
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.solve.ranges import ActivationStats
from onnxshrink.utils.arrays import Array, Shapes
from onnxshrink.utils.progress import Track

from .noise import NoiseModel, by_input_channel

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_SPREAD = 64  # No channel is raised by more than this: it may be quiet only on these samples.
_WORTH_FOLDING, _WORTH_A_NODE = 1.05, 2.0  # The noise must fall by these factors.
_NEGLIGIBLE = 2e-3  # Noise below this is not worth a new node.
#: Besides Relu and Clip, these operators have ``f(x / s) = f(x) / s`` for any positive ``s``.
_HOMOGENEOUS = ("LeakyRelu", *POOLS, *RESHAPES)


@dataclass
class _Stream:
    """Tensors whose channels must be scaled alike."""

    values: dict[ir.Value, None] = field(default_factory=dict)
    readers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    gains: list[tuple[ir.Node, int]] = field(default_factory=list)  #: Constant inputs to divide.
    ceiling: float = np.inf  #: The lowest upper bound of the stream's Clip nodes.
    closed: bool = True  #: Whether no other node reads or writes the tensors.


class Equalizer:
    """Rescales a model in place, and updates ``activation_stats`` to match.

    ``free`` are the layers whose weights may change. ``weight_share`` is how much of the noise of
    plain rounding the weights will really add. Only ``per_channel`` weights can scale their
    outputs at no cost.
    """

    def __init__(
        self,
        model: ir.Model,
        free: Iterable[Layer],
        activation_stats: dict[str, ActivationStats],
        shapes: Shapes,
        weight_share: float,
        per_channel: bool,
    ) -> None:
        self._editor, self._stats, self._shapes = Editor(model), activation_stats, shapes
        self._weight_share, self._per_channel = weight_share, per_channel
        plain = [
            layer
            for layer in free
            if layer.kind in (Kind.DENSE, Kind.CONV)
            and not layer.shared
            and layer.weight.dtype == ir.DataType.FLOAT
        ]
        self._by_node = {layer.node: layer for layer in plain}
        self._by_output = {layer.output: layer for layer in plain}

    def run(self, integer: list[Layer], track: Track) -> None:
        """Even out the inputs of the layers that will run on integers."""
        chosen = {x.node for x in integer if name_of(x.input) in self._stats}
        done: set[ir.Value] = set()
        for layer in track(integer, "Equalizing channels"):
            if layer.input in done or layer.node not in chosen or layer.node not in self._by_node:
                continue
            stream = self._trace(layer)
            if stream.closed and (self._per_channel or not stream.writers):
                done.update(stream.values)
                self._fold(stream, [x for x in stream.readers if x.node in chosen])
            elif layer.kind is Kind.DENSE:
                nodes = [node for node in layer.input.consumers() if node in chosen]
                readers = [self._by_node[node] for node in nodes if node in self._by_node]
                self._smooth(layer.input, readers)
                done.add(layer.input)
            else:
                done.update(stream.values)

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._shapes.get(name_of(value), ())

    def _scales(self, stream: _Stream, readers: list[Layer], worth: float) -> Array | None:
        """The scales with the least predicted noise, if they cut it by the factor ``worth``."""
        inputs = [self._stats[name_of(layer.input)] for layer in readers]
        models = [NoiseModel(*pair) for pair in zip(readers, inputs, strict=True)]
        # Every quantized tensor in the stream adds noise, also those that no layer reads.
        tensors = [self._stats[n] for n in map(name_of, stream.values) if n in self._stats]
        # Scales come from half of the samples, so that the rest show what new ones will do.
        halves = [stats.half().reach for stats in tensors]
        reach = np.max([half / (half.max() + 1e-30) for half in halves], axis=0)
        if readers[0].kind is Kind.CONV:  # A Conv's input always has a static range.
            tensors = [stats.pooled() for stats in tensors]
        pull = np.max([model.reach for model in models], axis=0)
        # Under a Clip, a channel may be raised only until it meets the bound.
        least = np.maximum(np.max([s.reach for s in tensors], axis=0) / stream.ceiling, 1 / _SPREAD)

        def noise(scales: Array) -> float:
            rounding = float(np.mean([stats.dynamic_noise(scales) for stats in tensors]))
            return sum(
                model.from_activations(rounding, scales)
                + self._weight_share * model.from_weights(scales)
                for model in models
            )

        options = []
        for strength in _STRENGTHS:
            scales = reach**strength / np.maximum(pull, 0.05 * pull.max() + 1e-30) ** (1 - strength)
            scales = np.maximum(scales / (scales.max() + 1e-30), least).clip(None, 1)
            options.append((noise(scales), scales.astype(np.float32)))
        after, scales = min(options, key=lambda option: option[0])
        before = noise(np.ones_like(scales))
        negligible = worth == _WORTH_A_NODE and before < _NEGLIGIBLE * len(readers)
        return scales if before > worth * after and not negligible else None

    def _fold(self, stream: _Stream, integer: list[Layer]) -> None:
        scales = self._scales(stream, integer, _WORTH_FOLDING)
        if scales is None:
            return
        for layer in stream.readers:
            _scale_inputs(layer, scales)
        for layer in stream.writers:
            per_group = scales.reshape(layer.layout.groups, -1)
            layer.set_matrix(layer.matrix() / per_group[:, None])
            if layer.has_bias:
                layer.set_bias(self._editor, layer.bias() / per_group)
        for node, index in stream.gains:
            self._editor.set_constant(node, index, content(required(node, index)) / scales)
        for name in map(name_of, stream.values):
            if name in self._stats:
                self._stats[name] = self._stats[name].divided(scales)

    def _smooth(self, value: ir.Value, readers: list[Layer]) -> None:
        scales = self._scales(_Stream({value: None}), readers, _WORTH_A_NODE)
        if scales is None:
            return
        smoothed = self._editor.op_after(value.producer(), "Mul", value, 1 / scales)
        self._stats[name_of(smoothed)] = self._stats[name_of(value)].divided(scales)
        self._shapes[name_of(smoothed)] = self._shapes[name_of(value)]
        for layer in readers:
            layer.node.replace_input_with(0, smoothed)
            _scale_inputs(layer, scales)

    def _trace(self, start: Layer) -> _Stream:
        """Collect the tensors that must be scaled along with a layer's input."""
        stream, todo, shape = _Stream(), [start.input], self._shape(start.input)
        channels = shape[start.channel_axis]
        axis = 1 if len(shape) == 2 else start.channel_axis  # In a matrix, the last axis is axis 1.

        def on_axis(layer: Layer, value: ir.Value) -> bool:
            return len(self._shape(value)) == 2 or layer.channel_axis == axis

        def cross(node: ir.Node | None) -> None:
            linked = None if node is None else self._linked(node, axis, stream)
            stream.closed &= linked is not None
            todo.extend(linked or ())

        while todo:
            value = todo.pop()
            if value in stream.values:
                continue
            stream.values[value] = None
            shape = self._shape(value)
            if len(shape) <= max(axis, 0) or shape[axis] != channels:
                stream.closed = False
                continue
            stream.closed &= not value.is_graph_output()
            if (writer := self._by_output.get(value)) and on_axis(writer, value):
                stream.writers.append(writer)
            elif gains := _gains(value.producer(), len(shape), axis, channels):
                stream.gains += gains
            else:
                cross(value.producer())
            for node, index in value.uses():
                if index == 0 and (reader := self._by_node.get(node)) and on_axis(reader, value):
                    stream.readers.append(reader)
                elif not is_op(node, "Shape"):
                    cross(node if node.graph is value.graph else None)
        return stream

    def _linked(self, node: ir.Node, axis: int, stream: _Stream) -> list[ir.Value] | None:
        """The tensors of a node that commutes with scaling each channel, or else None."""
        if is_op(node, "Add"):
            return [required(node, 0), required(node, 1), node.outputs[0]]
        if (bounds := fake_quant.clamp_bounds(node)) is not None and bounds[0] == 0:
            stream.ceiling = min(stream.ceiling, bounds[1])
        elif not is_op(node, *_HOMOGENEOUS) or len(node.outputs) != 1:
            return None
        pair = [required(node, 0), node.outputs[0]]
        old, new = map(self._shape, pair)
        if is_op(node, *RESHAPES):
            return pair if axis == 1 and old[:2] == new[:2] else None
        routes = axis_routes(node, self._shape)
        return pair if old and routes and axis % len(old) in routes[0] else None


def _gains(node: ir.Node | None, rank: int, axis: int, channels: int) -> list[tuple[ir.Node, int]]:
    """The per-channel gain and shift with which a normalisation ends."""

    def vectors(node: ir.Node, indices: Iterable[int]) -> list[tuple[ir.Node, int]]:
        arrays = ((index, constant(operand(node, index))) for index in indices)
        return [
            (node, i) for i, array in arrays if array is not None and array.shape == (channels,)
        ]

    last = axis == -1 or rank == 2
    if node is None:
        return []
    layer_norm = last and is_op(node, "LayerNormalization")
    if layer_norm or (axis == 1 and is_op(node, "BatchNormalization")):
        given = [index for index in (1, 2) if operand(node, index) is not None]
        return found if len(found := vectors(node, given)) == len(given) else []
    if last and is_op(node, "Mul"):
        return vectors(node, (0, 1))[:1]
    if last and is_op(node, "Add") and len(shift := vectors(node, (0, 1))) == 1:
        scaled = required(node, 1 - shift[0][1])
        gain = _gains(made_by(scaled, "Mul"), rank, axis, channels) if sole_reader(scaled) else []
        return gain and gain + shift
    return []


def _scale_inputs(layer: Layer, scales: Array) -> None:
    weight = by_input_channel(layer)
    scaled = weight * scales.reshape(len(weight), 1, -1, 1)
    layer.set_matrix(scaled.reshape(len(weight), -1, weight.shape[3]))
