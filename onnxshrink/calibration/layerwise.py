"""Gathering each layer's moments in order, as GPTQ does, while the model is being compressed."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.calibration.recurrent_steps import step_inputs
from onnxshrink.data.padding import draw_positions
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import (
    in_main_graph,
    is_constant,
    is_op,
    other_input,
    required,
    sole_reader,
)
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, layers_by_name
from onnxshrink.layers.recurrent import Gates, gates_of
from onnxshrink.layers.rows import channel_rows, layer_rows
from onnxshrink.solve.moments import Moments, gather_moments
from onnxshrink.utils.arrays import Array

#: The widest layer whose covariance is gathered: 1 GiB of float32.
MAX_FAN_IN = 16384
_ROWS_PER_INPUT, _LEAST_ROWS = 8, 16384


def is_observable(layer: Layer, model: ir.Model) -> bool:
    """Whether samples can show all inputs that the layer's weight is applied to."""
    return in_main_graph(layer.node, model) and not layer.shared and not is_constant(layer.input)


def can_fit(layer: Layer, model: ir.Model) -> bool:
    """Whether the layer's moments can be gathered. A recurrent layer must come as ``Gates``."""
    plain = layer.kind in (Kind.DENSE, Kind.CONV)
    fits = layer.bias_is_stored if isinstance(layer, Gates) else plain
    return fits and is_observable(layer, model) and layer.layout.fan_in <= MAX_FAN_IN


class LayerwiseCalibrator:
    """Pairs a layer's inputs in ``model``, as compressed so far, with its outputs in ``reference``.

    Ask for layers in the order in which they run, and edit each before asking for the next.
    Layers are matched by name. Without a reference, the model is fitted to itself.
    """

    def __init__(
        self, model: ir.Model, reference: ir.Model | None, samples: Samples, seed: int
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._places = {node: place for place, node in enumerate(model.graph)}
        self._twins = layers_by_name(reference or model)
        self._model, self._original = model, reference or model
        self._reference = None if reference is None else ActivationCache(reference, samples)
        self._current = ActivationCache(model, samples, self._reference)

    def moments(self, layer: Layer, kept: Array | None = None) -> Moments | None:
        """The moments of the layer's inputs and wanted outputs; None if no input was finite.

        ``kept`` marks the output channels of the reference that the layer still has.
        """
        rows = self._gate_rows(layer, kept) if isinstance(layer, Gates) else self._rows(layer, kept)
        return gather_moments(layer.matrix(), rows)

    def second_moment(self, layer: Layer) -> Array | None:
        """``XᵀX`` of a dense layer, which is all that a weight with other readers can go by."""
        draw, (inputs,) = self._drawing(layer), self._current.fetch(layer.input)
        pairs = zip(inputs, self._current.masks, strict=True)
        rows = (channel_rows(x, -1, draw(x.shape, mask))[None].astype("f4") for x, mask in pairs)
        nothing = np.zeros((1, layer.layout.fan_in, 1), np.float32)
        found = gather_moments(nothing, ((x, x @ nothing) for x in rows if x.size))
        return None if found is None else found.through_origin().covariance

    def counts(self, layer: Layer) -> Array:
        """How often each row of an embedding table is looked up, padding left out."""
        counts = np.zeros(layer.layout.channels)
        for rows, mask in zip(*self._current.fetch(layer.input), self._current.masks, strict=True):
            padded = mask is not None and mask.shape == rows.shape
            np.add.at(counts, rows[mask] if padded else rows, 1)
        return counts

    def _rows(self, layer: Layer, kept: Array | None) -> Iterator[tuple[Array, Array]]:
        draw = self._drawing(layer)
        for (x, y), mask in zip(self._tensors(layer, kept), self._current.masks, strict=True):
            if len(positions := draw(y.shape, mask)):
                yield layer_rows(layer, x, y, positions)

    def _drawing(self, layer: Layer) -> Callable[[tuple[int, ...], Array | None], Array]:
        """Draws the positions of one batch after another."""
        left = max(_ROWS_PER_INPUT * layer.layout.fan_in, _LEAST_ROWS)
        batches = len(self._current.masks)

        def draw(shape: tuple[int, ...], mask: Array | None) -> Array:
            nonlocal left, batches
            # Short sequences come first, and leave the rows that they do not need to long ones.
            most = max(-(-left // batches), 1)
            positions, _ = draw_positions(shape, layer.channel_axis, mask, most, self._rng)
            left, batches = left - len(positions), batches - 1
            return positions

        return draw

    def _gate_rows(self, layer: Gates, kept: Array | None) -> Iterator[tuple[Array, Array]]:
        """The rows of a recurrent matrix. R gets the reference's states, which no fit changes."""
        twin, draw = gates_of(self._twins[layer.name]), self._drawing(layer)
        matrix, bias = twin.matrix(), twin.bias()[:, None]
        if kept is not None:
            matrix, bias = matrix.compress(kept, -1), bias.compress(kept, -1)
        own = None
        if self._reference is not None and not layer.on_state:
            own = step_inputs(self._model, self._current, layer)
        for wanted, mask in step_inputs(self._original, self._reference or self._current, twin):
            given = wanted if own is None else next(own)[0]
            if not len(positions := draw(wanted.shape[1:], mask)):
                continue
            sample, step = np.divmod(positions, wanted.shape[2])
            x, source = (t[:, sample, step].astype(np.float32, order="C") for t in (given, wanted))
            if layer.on_state and kept is not None:
                x = x.compress(kept[: twin.units], -1)
            yield x, source @ matrix + bias

    def _tensors(self, layer: Layer, kept: Array | None) -> Iterator[tuple[Array, Array]]:
        """The input and the wanted output. A residual branch also makes up for its skip path."""
        if self._reference is None:
            yield from zip(*self._current.fetch(layer.input, layer.output), strict=True)
            return

        def narrow(y: Array) -> Array:
            return y if kept is None else y.compress(kept, layer.channel_axis)

        target = self._twins[layer.name].output
        add, skip = sole_reader(target), self._skip(layer)
        if add is None or skip is None or not is_op(add, "Add"):
            inputs, (outputs,) = self._current.fetch(layer.input), self._reference.fetch(target)
            yield from zip(*inputs, map(narrow, outputs), strict=True)
            return
        current = self._current.fetch(layer.input, skip)
        for x, past, y, total in zip(
            *current, *self._reference.fetch(target, add.outputs[0]), strict=True
        ):
            alike, y = total.shape == y.shape, narrow(y)
            fits = alike and y.shape == past.shape and np.abs(past).max(initial=0) < 1e4
            yield x, narrow(total) - past if fits else y

    def _skip(self, layer: Layer) -> ir.Value | None:
        """What is added to the layer's output, if that is computed ahead of the layer."""
        value = layer.output
        add = sole_reader(value)
        while add is not None and is_op(add, "QuantizeLinear", "DequantizeLinear"):
            value = add.outputs[0]
            add = sole_reader(value)
        if add is None or not is_op(add, "Add"):
            return None
        skip = source = other_input(add, value)
        while (node := source.producer()) and fake_quant.is_simulated(node):
            source = required(node, 0)
        # A node that was added during calibration stands in for a layer that came earlier.
        ahead = node is None or self._places.get(node, -1) < self._places[layer.node]
        return skip if ahead and not skip.is_initializer() else None
