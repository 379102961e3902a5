"""Turning errors inside the model into estimated errors at its outputs, one group at a time.

Noise would be a poor stand-in here. What pruning takes away is alike from token to token and from
pixel to pixel, so it does not average out as noise does.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.sensitivity import MAX_PROBES, UNTOUCHABLE
from onnxshrink.channels.groups import Group, Tap
from onnxshrink.core.context import Context
from onnxshrink.evaluation.gate import WORST, Gate
from onnxshrink.graph.edit import Editor, assign, content
from onnxshrink.graph.lengths import deciding_lengths
from onnxshrink.layers.layer import Layer, layers_by_name
from onnxshrink.layers.recurrent import affine
from onnxshrink.utils.arrays import Array

from .analysis import PruningAnalysis
from .scores import Fit, Ranking, Rankings

_KEEPS = (0.4, 0.1, 0.0)  # The shares of a group that its probes leave.
_TELLING = 0.01**2  # A probe that causes this estimated error has cut deep enough.


def calibrate(
    analysis: PruningAnalysis, ranked: Iterable[tuple[Group, Ranking]], context: Context
) -> Rankings:
    """Scale each ranking's errors to the estimated error at the model's outputs.

    Of very many groups only some are probed, and each other takes the last factor that was found.
    """
    if not analysis.groups:
        return {}
    gate = context.probe_gate(analysis.model, len(analysis.groups), held_out=True)
    stride = -(-len(analysis.groups) // MAX_PROBES)
    factor, rankings = 1.0, {}
    deciding, risky, broke = deciding_lengths(analysis.model), [], False
    for index, (group, ranking) in enumerate(ranked):
        factors = np.full(group.size, factor)
        decides = any(tap.layer.node in deciding for tap in group.readers)
        if decides:
            risky.append(group.name)
        if index % stride == 0 and not (decides and broke):
            factors, error = _factors(analysis.model, gate, group, ranking)
            broke |= decides and error == WORST
        factor = factor if decides and broke else factors[-1]
        rankings[group.name] = replace(ranking, errors=factors * ranking.errors, fits={})
    # If one probe changed an output's length, those that left it alone have only been lucky.
    for name in risky if broke else ():
        errors = np.full(len(rankings[name].errors), UNTOUCHABLE)
        rankings[name] = replace(rankings[name], errors=errors)
    return rankings


def _factors(model: ir.Model, gate: Gate, group: Group, ranking: Ranking) -> tuple[Array, float]:
    """For each unit in the ranking, output error per inner error; and the last probe's error.

    A cut that takes only dead or repeated units says nothing of the others, so it goes deeper.
    """
    factors, gone, error = np.zeros(group.size), 0, 0.0
    for share in _KEEPS:
        kept = max(round(share * group.size), 1)
        if (inner := ranking.errors[gone:-kept].sum()) > 0:
            before, error = error, gate.estimated_error(_masked(model, group, ranking, kept))
            factors[gone:] = max((error - before) / inner, factors[-1])
            gone = group.size - kept
        if error > _TELLING:
            break
    return factors, error


def _masked(model: ir.Model, group: Group, ranking: Ranking, count: int) -> ir.Model:
    """A copy in which the group's readers do without all but ``count`` units."""
    model = model.clone()
    editor, layers = Editor(model), layers_by_name(model)
    dropped, kept = ranking.order[:-count], ranking.order[-count:]
    for tap in group.readers:
        layer = layers[tap.layer.name]
        if (fit := ranking.fits.get(tap)) is not None:
            _make_up(editor, affine(layer), tap, fit, dropped, kept)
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
