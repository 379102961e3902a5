"""Dropping channels that are provably constant or unread, as masking pruners leave them.

A channel is unread if every weight that reads it is zero. It is constant if every weight that
computes it is zero and nothing on its way varies; its readers then take it into their biases.
A Conv that pads sees no constant at its borders, so it only gives up channels that are zero.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.channels.groups import Channels, Group, Tap
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, content
from onnxshrink.layers import cost
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.utils.arrays import Array


def drop_dead_channels(model: ir.Model, context: Context) -> dict[str, str]:
    """Drop dead channels until none is left. Returns a line for each layer that got narrower."""
    changed: dict[str, str] = {}
    while any(map(_has_zero_slice, context.layers(model)[0])):
        channels = _channels(model, context)
        dead = _absorb_dead_units(model, channels, context)
        if not dead:
            break
        # New biases must be sliced too, so the graph is traced again.
        narrowed = _channels(model, context).remove(dead)
        changed |= dict.fromkeys(narrowed, "constant or unread channels dropped")
    return changed


def _channels(model: ir.Model, context: Context) -> Channels:
    return Channels(model, context.shapes(model), context.layers(model)[0])


def _has_zero_slice(layer: Layer) -> bool:
    """Whether a weight has a slice of zeros. Only slices that start with a zero are read."""
    if layer.kind is Kind.EMBEDDING:
        return False
    weight = content(layer.weight)
    for axis in range(weight.ndim):
        slices = np.moveaxis(weight, axis, 0)
        suspects = slices[slices[np.s_[:,] + (0,) * (weight.ndim - 1)] == 0]
        if not suspects.any(axis=tuple(range(1, weight.ndim))).all():
            return True
    return False


def _all_zero(taps: list[Tap]) -> Array:
    zero: Array = ~np.any([tap.weights().any(axis=1) for tap in taps], axis=0)
    return zero


def _absorb_dead_units(model: ir.Model, channels: Channels, context: Context) -> dict[str, Array]:
    """The units to remove from each group. What they gave their readers moves into biases."""
    groups = [group for group in channels.groups if not (group.blocked or group.normalised)]
    constant = {group: _all_zero(group.writers) & group.steady for group in groups}
    taps = [tap for group in groups if constant[group].any() for tap in group.readers]
    cache = ActivationCache(model, context.job.validation.samples.head(1))
    inputs = dict(zip(taps, cache.fetch(*(tap.layer.input for tap in taps)), strict=True))
    editor, dead = Editor(model), {}
    for group in groups:
        levels = {tap: _levels(tap, inputs[tap][0]) for tap in group.readers if tap in inputs}
        for level in levels.values():
            constant[group] &= np.isfinite(level).all(axis=(0, 2))
        if len(units := _aligned(group, constant[group] | _all_zero(group.readers))):
            dead[group.name] = units
            for tap, level in levels.items():
                _absorb(editor, tap, level, units[constant[group][units]])
    return dead


def _aligned(group: Group, dead: Array) -> Array:
    """The dead units to remove. An aligned width stays aligned, or its kernels would slow down."""
    step = group.step(cost.ALIGNMENT)
    step = 1 if group.size % step else step
    count = min(int(dead.sum()), group.size - 1)
    return np.flatnonzero(dead)[: count - count % step]


def _levels(tap: Tap, x: Array) -> Array:
    """A reader's constant inputs as ``(groups, units, places)``; NaN if no bias can take it."""
    layer = tap.layer
    rows = np.moveaxis(x, layer.channel_axis, -1).reshape(-1, x.shape[layer.channel_axis])
    level = np.where((rows == rows[0]).all(axis=0), rows[0], np.nan)
    attributes = layer.node.attributes
    padded = any(attributes.get_ints("pads", ())) or "SAME" in attributes.get_string("auto_pad", "")
    if padded or layer.kind is Kind.OTHER:
        level = np.where(level == 0, 0, np.nan)
    return level.reshape(layer.layout.groups, -1)[:, tap.places]


def _absorb(editor: Editor, tap: Tap, levels: Array, units: Array) -> None:
    if (level := levels[:, units]).any():
        rows = tap.layer.matrix()[:, tap.inputs()[units]]
        summed = rows.reshape(*level.shape, -1, rows.shape[-1]).sum(axis=3)
        tap.layer.set_bias(editor, tap.layer.bias() + np.einsum("gup,gupo->go", level, summed))
