"""Choosing a layer's form by timing the layer alone in each."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import name_of, remove_unused
from onnxshrink.graph.segment import ancestors, segment
from onnxshrink.io.opset import opset
from onnxshrink.layers.layer import Layer, find_layers
from onnxshrink.runtime.timing import latencies
from onnxshrink.solve.circulant import BlockCirculant
from onnxshrink.utils.arrays import Shapes
from onnxshrink.utils.torchrun import agreed

from .rewrite import Rewriter
from .weight import OPSETS, CirculantWeight, Form

_SECONDS = 0.06


class Autotuner:
    """Times the forms of layers, once for all layers of the same shapes."""

    def __init__(self, model: ir.Model, shapes: Shapes, threads: int) -> None:
        self._model, self._shapes, self._threads = model, shapes, threads
        self._winners: dict[Hashable, Form] = {}

    def fastest(self, layer: Layer, block: int) -> Form:
        """The fastest form at the input's observed shape or, in a subgraph, at a guessed one."""
        width = layer.layout.fan_in
        seen = [self._shapes.get(name_of(v)) for v in (layer.input, layer.node.outputs[0])]
        hidden = [1] * (2 if layer.input.shape is None else len(layer.input.shape))
        if layer.channel_axis == 1:
            hidden = [1, 1, *[8] * (len(layer.layout.shape) - 2)]
        hidden[layer.channel_axis] = width
        shape = seen[0] or tuple(hidden)
        key = layer.node.op_type, layer.dtype, layer.layout, block, shape, seen[1]
        if key not in self._winners:
            self._winners[key] = agreed(partial(self._time, layer, block, shape))
        return self._winners[key]

    def _time(self, layer: Layer, block: int, shape: tuple[int, ...]) -> Form:
        models = [self._alone(layer, block, form) for form in Form]
        feed = {name_of(layer.input): np.ones(shape, layer.dtype.numpy())}
        return list(Form)[np.argmin(latencies(models, [feed], self._threads, _SECONDS))]

    def _alone(self, layer: Layer, block: int, form: Form) -> ir.Model:
        nodes = ancestors(layer.node.outputs, {name_of(layer.input)})
        part = segment(self._model, nodes, layer.node.outputs)
        part.opset_imports[""] = max(opset(part), OPSETS[form])
        part.graph.inputs[0].type = ir.TensorType(layer.dtype)
        target = CirculantWeight(find_layers(part)[-1:])
        _, inputs, outputs = target.shape
        vectors = np.ones((1, -(-inputs // block), -(-outputs // block), block), np.float32)
        found = BlockCirculant(vectors, inputs, outputs)
        Rewriter(part).rewrite(target, found, {layer.name: form})
        remove_unused(part)
        return part
