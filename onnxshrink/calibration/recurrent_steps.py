"""What the matrices of a recurrent layer multiply at each step."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.graph.edit import Editor, content, is_constant, name_of, operand
from onnxshrink.graph.segment import ancestors, reads, segment
from onnxshrink.layers.recurrent import CELL, HIDDEN, LENGTHS, Gates
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Array, Feed


def step_inputs(
    model: ir.Model, cache: ActivationCache, layer: Gates
) -> Iterator[tuple[Array, Array | None]]:
    """For each batch, ``(directions, samples, steps, inputs)`` and the mask of its real steps.

    The cache stops ahead of the node, which may therefore still be edited.
    """
    node = layer.node
    fed = {
        name_of(value): value
        for slot, value in enumerate(node.inputs)
        if value is not None and not is_constant(value)
        if slot in (0, LENGTHS, HIDDEN, CELL) or _varies(value)
    }
    session = None
    for mask, *arrays in zip(cache.masks, *cache.fetch(*fed.values()), strict=True):
        feed = dict(zip(fed, arrays, strict=True))
        x, lengths, initial = (_given(node, slot, feed) for slot in (0, LENGTHS, HIDDEN))
        assert x is not None
        if layer.on_state:
            session = session or _states_of(model, node, feed)
            (states,) = session.run(feed).values()
            inputs = _previous(node, states.transpose(1, 2, 0, 3), initial, lengths)
        else:
            inputs = np.stack([x.swapaxes(0, 1)] * layer.directions)
        yield inputs, mask if lengths is None else np.arange(len(x)) < lengths[:, None]


def _varies(value: ir.Value) -> bool:
    sources = (value, *(each for node in ancestors([value]) for each in reads(node)))
    return any(each.producer() is None and not is_constant(each) for each in sources)


def _given(node: ir.Node, slot: int, feed: Feed) -> Array | None:
    if (value := operand(node, slot)) is None:
        return None
    return content(value) if is_constant(value) else feed[name_of(value)]


def _states_of(model: ir.Model, node: ir.Node, feed: Feed) -> Session:
    """Runs the node alone for all of its states, which the model itself may not ask for."""
    part = segment(model, [*ancestors(reads(node), feed), node], node.outputs[:1], feed)
    part.graph.outputs[0].name = Editor(part).fresh("states")
    for value in part.graph.inputs:
        value.type = ir.TensorType(ir.DataType.from_numpy(feed[name_of(value)].dtype))
    return Session(part, simulate=True)


def _previous(node: ir.Node, states: Array, initial: Array | None, lengths: Array | None) -> Array:
    """The state that each step starts from."""
    directions, samples, steps, _ = states.shape
    last = np.full(samples, steps) if lengths is None else lengths
    reverse = node.attributes.get_string("direction") == "reverse"
    previous = np.empty_like(states)
    for direction in range(directions):
        backward = reverse or direction == 1
        previous[direction] = np.roll(states[direction], -1 if backward else 1, axis=1)
        start = (np.arange(samples), last - 1) if backward else np.s_[:, 0]
        previous[direction][start] = 0 if initial is None else initial[direction]
    return previous
