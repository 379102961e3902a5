"""Putting one weight on its grid."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.graph import fake
from onnxshrink.graph.edit import Editor, content, name_of
from onnxshrink.graph.layers import Kind, Layer
from onnxshrink.solve.grids import fit_int_grid
from onnxshrink.solve.moments import Moments
from onnxshrink.solve.rounding import round_with_feedback

from .prior import assumed_moment

if TYPE_CHECKING:
    from . import Quant

_BIAS_LIMIT = 2**29  # An int32 bias stays under this, which leaves room to correct it.


def store_as_half(editor: Editor, weight: ir.Value) -> None:
    """onnxruntime casts the weight back once, at load."""
    assert weight.graph is not None and weight.const_value is not None
    half = editor.constant(weight.graph, content(weight).astype(np.float16), name_of(weight))
    restored = editor.op(weight.graph[0], "Cast", half, to=weight.const_value.dtype)
    weight.graph.initializers.pop(name_of(weight))
    editor.replace(weight, restored)


def round_weight(
    editor: Editor, lead: Layer, readers: list[Layer], moments: Moments | None, options: Quant
) -> None:
    """Round the weight that ``readers`` share. With moments, refit it and correct the bias."""
    # A MatMul without a bias would need another node for one.
    has_bias = lead.has_bias or lead.node.op_type != "MatMul"
    if moments is not None and not has_bias:
        moments = moments.through_origin()
    matrix = lead.matrix() if moments is None else moments.refit()
    floor: Array | float = 0.0
    for layer in readers:
        if (step := fake.input_scale(layer)) is not None:
            bias = layer.bias() if moments is None else moments.bias(matrix)
            floor = np.maximum(floor, np.abs(bias[:, None]) / (_BIAS_LIMIT * step))
    integer = fake.is_integer(lead)
    grid = fit_int_grid(
        matrix,
        symmetric=options.weights == "symmetric",
        per_channel=options.granularity == "channel",
        paired=integer and not (lead.depthwise and lead.layout.channels == lead.layout.groups),
        one_zero=integer and lead.kind is Kind.CONV,  # All that QLinearConv takes.
        floor=floor,
    )
    if moments is not None:
        rounded = round_with_feedback(matrix, moments.damped(), grid.snapper())
        if has_bias:
            lead.set_bias(editor, moments.bias(rounded))
    elif options.rounding == "feedback" and (assumed := assumed_moment(lead)) is not None:
        rounded = round_with_feedback(matrix, assumed, grid.snapper())
    else:
        rounded = grid.nearest(matrix)
    lead.set_matrix(rounded)
    fake.attach_grid(lead, grid)
