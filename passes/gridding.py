"""What the passes that put weights on grids have in common."""

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.layerwise import LayerwiseCalibrator, can_fit
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, content
from onnxshrink.io.opset import has_opset, raise_opset
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, sift
from onnxshrink.runtime.equivalence import Reference
from onnxshrink.solve.moments import Moments
from onnxshrink.utils.arrays import Array

ON_A_GRID, TOO_SMALL = "already on a grid", "too small to gain"
NOT_PACKED = "The model's opset cannot be raised far enough, so each code takes a whole byte."
_OVERHEAD_BYTES = 400  # The nodes that decode a weight add about this much to the file.
_MASK = 1e8


def lead_of(readers: list[Layer]) -> Layer:
    """The reader for which a weight's grid is made: a product or a Conv, if there is one."""
    return next((x for x in readers if x.kind in (Kind.DENSE, Kind.CONV)), readers[0])


def unusable(layer: Layer) -> str | None:
    """Why no grid can hold the layer's weight."""
    weight = content(layer.weight)
    mask = np.finfo(np.float16).max if weight.dtype == np.float16 else _MASK
    usable = max(float(weight.max()), -float(weight.min())) < mask
    return None if usable else "a mask, or not finite"


def worth_storing(layer: Layer, bits: float) -> bool:
    """Whether codes and scales take less than the weight, even if the codes are not packed."""
    saved = (content(layer.weight).itemsize - max(bits / 8, 1)) * layer.layout.size
    return bool(saved > 4 * layer.layout.channels + _OVERHEAD_BYTES)


def float_weights(model: ir.Model, context: Context) -> tuple[list[list[Layer]], dict[str, str]]:
    """The readers of each weight that may go on a coarse grid, and for each other layer why not."""
    layers, untouched = context.layers(model)
    chosen, refused = sift(layers, _refusal)
    return chosen, untouched | refused


def _refusal(readers: list[Layer]) -> str | None:
    lead = lead_of(readers)
    if fake_quant.grid_of(lead.weight):
        return ON_A_GRID
    return unusable(lead) or (None if worth_storing(lead, 8) else TOO_SMALL)


def require_opset(model: ir.Model, context: Context, version: int) -> bool:
    """Raise the model's opset, if that keeps its results.

    This replaces its graph, so find layers afterwards.
    """
    if has_opset(model, version):
        return True
    raised = model.clone()
    if not raise_opset(raised, version, context.shapes(model)):
        return False
    if not Reference(model, context.job.validation.samples).matches(raised):
        return False
    model.graph, model.ir_version = raised.graph, raised.ir_version
    return True


def _takes_bias(layer: Layer) -> bool:
    """Whether a bias can be set for free. A MatMul without one would need another node."""
    return layer.has_bias or layer.node.op_type != "MatMul"


def observe(
    calibrator: LayerwiseCalibrator | None, layer: Layer, model: ir.Model
) -> Moments | None:
    """The layer's moments, if there is data and they can be gathered."""
    fits = calibrator is not None and layer.kind is not Kind.OTHER and can_fit(layer, model)
    moments = calibrator.moments(layer) if calibrator and fits else None
    return moments if moments is None or _takes_bias(layer) else moments.through_origin()


def set_weight(editor: Editor, layer: Layer, matrix: Array, moments: Moments | None) -> None:
    """Change a layer's weight and, with moments, the bias that keeps its mean."""
    if moments is not None and _takes_bias(layer):
        layer.set_bias(editor, moments.bias(matrix))
    layer.set_matrix(matrix)
