"""Putting one weight on its grid."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.graph import fake
from onnxshrink.graph.edit import Editor, content, name_of
from onnxshrink.graph.layers import Kind
from onnxshrink.runtime.walk import MAX_FAN_IN, Walk
from onnxshrink.solve.grids import IntGrid
from onnxshrink.solve.rounding import round_with_feedback
from onnxshrink.solve.scales import Format, fit_int_grid

from ..gridding import observe, set_weight
from .modes import Candidate, Treatment
from .prior import assumed_moment

if TYPE_CHECKING:
    from . import Quant

_BIAS_LIMIT = 2**29  # An int32 bias stays under this, which leaves room to correct it.
_LOOKUP_SHARE = 0.3
_GLANCE = 64  # Channels that show how much noise a layer passes on.


def store_as_half(editor: Editor, weight: ir.Value) -> None:
    """onnxruntime casts the weight back once, at load."""
    assert weight.graph is not None and weight.const_value is not None
    half = editor.constant(weight.graph, content(weight).astype(np.float16), name_of(weight))
    restored = editor.op(weight.graph[0], "Cast", half, to=weight.const_value.dtype)
    weight.graph.initializers.pop(name_of(weight))
    editor.replace(weight, restored)


def bias_floor(bias: Array, input_scale: Array | float) -> Array:
    """The least scale of each channel's weights at which int32 holds its bias."""
    floor: Array = np.abs(bias[:, None]) / (_BIAS_LIMIT * input_scale)
    return floor


def round_weight(
    editor: Editor,
    candidate: Candidate,
    treatment: Treatment,
    walk: Walk | None,
    options: Quant,
) -> float:
    """Round a weight. With data, refit it and correct the bias.

    Returns the relative squared error of the layer's output per that of the weight itself.
    """
    lead = candidate.lead
    moments = observe(walk, lead, editor.model)
    matrix = lead.matrix() if moments is None else moments.refit()
    floor: Array | float = 0.0
    for layer in candidate.readers:
        if (step := fake.input_scale(layer)) is not None:
            bias = layer.bias() if moments is None else moments.bias(matrix)
            floor = np.maximum(floor, bias_floor(bias, step))
    integer = fake.is_integer(lead)
    form = Format(
        bits=treatment.bits,
        coded=treatment.coded,
        symmetric=options.weights == "symmetric",
        per_channel=options.granularity != "tensor",
        block=0 if treatment.coded else candidate.block,
        paired=integer and not (lead.depthwise and lead.layout.channels == lead.layout.groups),
        one_zero=integer and lead.kind is not Kind.DENSE,  # All that those kernels take.
        signed=fake.kernel_of(lead) is fake.Kernel.LSTM,  # Both matrices must be of one type.
        pow2=options.scale == "pow2",
    )
    covariance = _tied(walk, candidate, editor.model) if moments is None else moments.damped()
    importance = 1.0 if covariance is None else np.einsum("gii->gi", covariance)[..., None]
    grid = fit_int_grid(matrix, form, floor, importance)
    if covariance is None and options.rounding == "feedback":
        covariance = assumed_moment(lead)
    if covariance is None:
        rounded = grid.nearest(matrix)
    else:
        rounded = round_with_feedback(matrix, covariance, grid.snapper())
    set_weight(editor, lead, rounded, moments)
    fake.attach_grid(lead, grid)
    return 1.0 if covariance is None else _passed_on(matrix, rounded, grid, covariance)


def _tied(walk: Walk | None, candidate: Candidate, model: ir.Model) -> Array | None:
    """For a table that a product reads too: that one's inputs, and the lookups as a ridge."""
    lead, others = candidate.lead, [x for x in candidate.readers if x is not candidate.lead]
    tied = {layer.kind for layer in others} == {Kind.EMBEDDING} and lead.kind is Kind.DENSE
    seen = (
        lead.node.graph is model.graph
        and lead.input.producer()
        and lead.layout.fan_in <= MAX_FAN_IN
    )
    moment = walk.second_moment(lead) if walk and tied and seen else None
    if moment is not None:
        diagonal = np.einsum("gii->gi", moment)
        diagonal += _LOOKUP_SHARE * np.median(diagonal) + 1e-3 * diagonal.mean() + 1e-30
    return moment


def _passed_on(matrix: Array, rounded: Array, grid: IntGrid, covariance: Array) -> float:
    some = np.s_[:, :, :: -(-matrix.shape[2] // _GLANCE)]
    weight, error = matrix[some].astype(float), (rounded - matrix)[some].astype(float)
    noise = np.square(grid.scale[some], dtype=float).mean() / 12
    sizes = [float(np.vdot(covariance @ a.astype(np.float32), a)) for a in (error, weight)]
    return float(sizes[0] * np.square(weight).mean() / (sizes[1] * noise + 1e-300))
