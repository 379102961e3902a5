"""Turning errors inside the model into damage at its outputs, by pruning one group at a time.

Noise would be a poor stand-in here. What pruning takes away is alike from token to token and from
pixel to pixel, so it does not average out as noise does, and some layers suffer ten times more.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.context import Context
from onnxshrink.gate import Gate
from onnxshrink.graph.channels.groups import Group, Tap
from onnxshrink.graph.edit import Editor, assign, content
from onnxshrink.graph.layers import Layer, find_layers
from onnxshrink.metrics.error import Error
from onnxshrink.progress import silent
from onnxshrink.runtime.sensitivity import MAX_PROBES

from .scores import Fit, Ranking, Rankings
from .site import Site

_KEEP = 0.4  # The share of a group that a probe leaves.
_WORK, _LEAST, _MOST = 2e12, 4, 512  # Multiplies for all probes, and samples for each.
_WORST = 1e4  # The damage of a probe that breaks the outputs altogether.


def calibrate(site: Site, ranked: Iterable[tuple[Group, Ranking]], context: Context) -> Rankings:
    """Scale each ranking's errors to the square of the ``error`` metric, as a fraction.

    Of very many groups only some are probed, and each other takes the last factor that was found.
    """
    job = context.job
    assert job.fit is not None
    steering = replace(job.tune.samples, tokens=job.fit.tokens).head(_MOST)
    samples = job.afford(steering, _WORK / min(len(site.groups), MAX_PROBES), _LEAST)
    gate = Gate(site.model, Error(), samples, silent)
    stride = -(-len(site.groups) // MAX_PROBES)
    factor, rankings = 1.0, {}
    for index, (group, ranking) in enumerate(ranked):
        kept = max(round(_KEEP * group.size), 1)
        if index % stride == 0 and (inside := ranking.damage(kept)) > 0:
            drop = gate.measure(_masked(site.model, group, ranking, kept), "").drop
            factor = min((drop / 100) ** 2, _WORST) / inside
        rankings[group.name] = replace(ranking, errors=factor * ranking.errors, fits={})
    return rankings


def _masked(model: ir.Model, group: Group, ranking: Ranking, count: int) -> ir.Model:
    """A copy in which the group's readers do without all but ``count`` units."""
    model = model.clone()
    editor, layers = Editor(model), {layer.name: layer for layer in find_layers(model)}
    dropped, kept = ranking.order[:-count], ranking.order[-count:]
    for tap in group.readers:
        layer = layers[tap.layer.name]
        if (fit := ranking.fits.get(tap)) is not None:
            _make_up(editor, layer, tap, fit, dropped, kept)
        else:
            weight = content(layer.weight).copy()
            np.moveaxis(weight, tap.axis, 0)[tap.places[dropped]] = 0
            assign(layer.weight, weight)
    return model


def _make_up(editor: Editor, layer: Layer, tap: Tap, fit: Fit, dropped: Array, kept: Array) -> None:
    matrix, inputs = layer.matrix().copy(), tap.inputs()
    matrix[:, inputs[dropped]] = 0
    for part, problem in zip(matrix, fit.problems, strict=True):
        part[inputs[kept].ravel()] = problem.without(dropped, kept).weight / fit.scale
    layer.set_matrix(matrix)
    layer.set_bias(editor, fit.mean_y - fit.mean_x @ matrix)
