"""Quantizing one weight: fitting its grid, rounding with GPTQ, and correcting the bias."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.layerwise import MAX_FAN_IN, LayerwiseCalibrator
from onnxshrink.graph.edit import Editor, assign, content, in_main_graph, name_of
from onnxshrink.io.models import tensor_bytes
from onnxshrink.layers import fake_quant, slices
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.solve.grids import QuantParams
from onnxshrink.solve.rounding import round_with_feedback
from onnxshrink.solve.scales import Format, fit_int_grid
from onnxshrink.utils.arrays import Array

from ..gridding import observe, set_weight
from .modes import Candidate, LayerQuantConfig
from .options import QuantOptions
from .prior import assumed_moment

_BIAS_LIMIT = 2**29  # An int32 bias stays under this, which leaves room to correct it.
_LOOKUP_SHARE = 0.3
_SAMPLED = 64  # Channels that show how much noise a layer passes on.
_REFIT_COPIES = 10  # A refit with its moments takes the memory of this many copies of a weight.


def store_as_half(editor: Editor, layer: Layer) -> None:
    """Store the layer's weight as float16, which onnxruntime casts back once, at load."""
    weight = layer.weight
    assert weight.graph is not None and weight.const_value is not None
    tensor = slices.map_channels(weight, layer.layout, lambda matrix, _: matrix, np.float16)
    half = editor.constant(weight.graph, tensor, name_of(weight))
    editor.replace(weight, editor.op(weight.graph[0], "Cast", half, to=weight.const_value.dtype))


def bias_floor(bias: Array, input_scale: Array | float) -> Array:
    """The least scale of each channel's weights at which int32 holds its bias."""
    floor: Array = np.abs(bias[:, None]) / (_BIAS_LIMIT * input_scale)
    return floor


def round_weight(
    editor: Editor,
    candidate: Candidate,
    config: LayerQuantConfig,
    calibrator: LayerwiseCalibrator | None,
    options: QuantOptions,
) -> float:
    """Round a weight. With data, refit it and correct the bias.

    Returns the relative squared error of the layer's output per that of the weight itself.
    """
    lead, model = candidate.lead, editor.model
    form = _format(candidate, config, options)
    sliced = slices.is_sliced(lead.weight, lead.layout) and form.per_channel and not form.one_zero
    outsized = sliced and 4 * _REFIT_COPIES * lead.layout.size > tensor_bytes(model)
    moments = None if outsized else observe(calibrator, lead, model)
    refitted = None if moments is None else moments.refit()
    floor: Array | float = 0.0
    for layer in candidate.readers:
        if (step := fake_quant.input_scale(layer)) is not None:
            bias = layer.bias() if moments is None or refitted is None else moments.bias(refitted)
            floor = np.maximum(floor, bias_floor(bias, step))
    measured = (
        moments.damped() if moments else _input_moment(calibrator, candidate, model, outsized)
    )
    importance = 1.0 if measured is None else np.einsum("gii->gi", measured)[..., None]
    assumed = measured is None and options.rounding == "feedback"
    covariance = assumed_moment(lead) if assumed else measured
    grids, passed_on = [], []

    def on_grid(matrix: Array, channels: slice) -> Array:
        least = floor[..., channels] if isinstance(floor, np.ndarray) else floor
        grids.append(grid := fit_int_grid(matrix, form, least, importance))
        if covariance is None:
            return grid.nearest(matrix)
        rounded = round_with_feedback(matrix, covariance, grid.snapper())
        passed_on.append(_passed_on(matrix, rounded, grid, covariance))
        return rounded

    if sliced and refitted is None:
        form = replace(form, signed=form.signed or bool(content(lead.weight).min() < 0))
        # Feedback factors the covariance for each slice, which must be wide to be worth that.
        width, dtype = 1 if covariance is None else lead.layout.fan_in, content(lead.weight).dtype
        assign(lead.weight, slices.map_channels(lead.weight, lead.layout, on_grid, dtype, width))
    else:
        matrix = lead.matrix() if refitted is None else refitted
        set_weight(editor, lead, on_grid(matrix, slice(None)), moments)
    fake_quant.attach_grid(lead, slices.joined(grids))
    return float(np.mean(passed_on or 1))


def _format(candidate: Candidate, config: LayerQuantConfig, options: QuantOptions) -> Format:
    lead = candidate.lead
    integer = fake_quant.is_integer(lead)
    return Format(
        bits=config.bits,
        coded=config.coded,
        symmetric=options.weights == "symmetric",
        per_channel=options.granularity != "tensor",
        block=0 if config.coded else candidate.block,
        paired=integer and not (lead.depthwise and lead.layout.channels == lead.layout.groups),
        one_zero=integer and lead.kind is not Kind.DENSE,  # All that those kernels take.
        signed=fake_quant.kernel_of(lead) is fake_quant.Kernel.LSTM,  # W and R need one type.
        pow2=options.scale == "pow2",
    )


def _input_moment(
    calibrator: LayerwiseCalibrator | None, candidate: Candidate, model: ir.Model, outsized: bool
) -> Array | None:
    """``XᵀX`` plus a ridge, for a product whose weight is too large to refit or also a table.

    The ridge also stands for the lookups.
    """
    lead, others = candidate.lead, [x for x in candidate.readers if x is not candidate.lead]
    tied = {layer.kind for layer in others} == {Kind.EMBEDDING}
    wanted = lead.kind is Kind.DENSE and (tied or (outsized and not others))
    seen = in_main_graph(lead.node, model) and lead.input.producer()
    if not (calibrator and wanted and seen) or lead.layout.fan_in > MAX_FAN_IN:
        return None
    if (moment := calibrator.second_moment(lead)) is not None:
        diagonal = np.einsum("gii->gi", moment)
        diagonal += _LOOKUP_SHARE * np.median(diagonal) + 1e-3 * diagonal.mean() + 1e-30
    return moment


def _passed_on(matrix: Array, rounded: Array, grid: QuantParams, covariance: Array) -> float:
    some = np.s_[:, :, :: -(-matrix.shape[2] // _SAMPLED)]
    weight, error = matrix[some].astype(float), (rounded - matrix)[some].astype(float)
    noise = np.square(grid.scale[some], dtype=float).mean() / 12
    sizes = [float(np.vdot(covariance @ a.astype(np.float32), a)) for a in (error, weight)]
    return float(sizes[0] * np.square(weight).mean() / (sizes[1] * noise + 1e-300))
