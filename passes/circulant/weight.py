"""One weight to be made circulant: whether it can be, its matrices, and the forms open to it."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.layerwise import MAX_FAN_IN, LayerwiseCalibrator, can_fit
from onnxshrink.graph.edit import Editor, content, is_constant
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, read_otherwise, sift
from onnxshrink.layers.recurrent import GATES, affine, is_recurrent
from onnxshrink.solve.circulant import BlockCirculant, find_exact, nearest, nearest_in_output
from onnxshrink.utils.arrays import Array

from ..gridding import ON_A_GRID

#: What rounding may have left of an exact structure, against the largest weight of a column.
_NOISE = {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 2e-2}
_FLOAT_NOISE = 1e-5


class Form(StrEnum):
    DENSE = "dense"
    MATMUL = "matmul"
    DFT = "dft"


#: The opset that each form needs.
OPSETS = {Form.DENSE: 11, Form.MATMUL: 14, Form.DFT: 17}


def find_targets(layers: list[Layer]) -> tuple[list[CirculantWeight], dict[str, str]]:
    """The weights that can be circulant, and for each other layer why not."""
    chosen, reasons = sift(layers, _refusal)
    return list(map(CirculantWeight, chosen)), reasons


def _refusal(readers: list[Layer]) -> str | None:
    first = readers[0]
    if fake_quant.grid_of(first.weight):
        return ON_A_GRID
    for layer in readers:
        if layer.kind is Kind.EMBEDDING:
            return "a table"
        if layer.kind is Kind.CONV and any(size > 1 for size in layer.layout.kernel):
            return "not pointwise"
        if layer.kind is Kind.OTHER and not is_recurrent(layer):
            return "of a kind that has no circulant form"
    if read_otherwise(readers):
        return "weight also read by something that is no layer"
    return None if np.isfinite(content(first.weight)).all() else "weight not finite"


@dataclass(frozen=True)
class CirculantWeight:
    """A weight and the layers that read it. They all get the same vectors."""

    readers: list[Layer]

    @property
    def layer(self) -> Layer:
        return self.readers[0]

    @property
    def axes(self) -> tuple[int, ...]:
        """The order of the stored axes in which the weight is ``(groups, outputs, inputs)``."""
        axes = self.layer.layout.axes
        return (axes[1], axes[0], axes[2]) if is_recurrent(self.layer) else axes

    @property
    def shape(self) -> tuple[int, int, int]:
        """Groups, inputs and outputs. Each gate of each direction is a group."""
        layout = self.layer.layout
        groups, inputs = layout.groups, layout.shape[self.axes[-1]]
        if is_recurrent(self.layer):
            groups = layout.shape[self.axes[0]] * GATES[self.layer.node.op_type]
        return groups, inputs, layout.size // (groups * inputs)

    def size(self, block: int) -> int:
        """The numbers in the vectors."""
        groups, inputs, outputs = self.shape
        return groups * -(-inputs // block) * -(-outputs // block) * block

    def matrix(self) -> Array:
        groups, inputs, _ = self.shape
        stacked = content(self.layer.weight).transpose(self.axes).reshape(groups, -1, inputs)
        return np.ascontiguousarray(stacked.swapaxes(1, 2), np.float32)

    def exact(self) -> BlockCirculant | None:
        """The structure that the weight already has."""
        stored = ir.DataType.from_numpy(content(self.layer.weight).dtype)
        return find_exact(self.matrix(), _NOISE.get(stored, _FLOAT_NOISE))

    def fit(
        self, editor: Editor, block: int, calibrator: LayerwiseCalibrator | None
    ) -> BlockCirculant:
        """The nearest circulant. With data it is nearest in output, and the bias is corrected."""
        layer = affine(self.layer)
        fits = can_fit(layer, editor.model) and block <= MAX_FAN_IN
        moments = calibrator.moments(layer) if calibrator is not None and fits else None
        if moments is None:
            return nearest(self.matrix(), block)
        # The gates of one direction stand side by side in its moments.
        (groups, inputs, outputs), sources = self.shape, len(moments.weight)
        wanted = moments.refit().reshape(sources, inputs, -1, outputs).swapaxes(1, 2)
        covariance = moments.damped().repeat(groups // sources, axis=0)
        found = nearest_in_output(wanted.reshape(self.shape), block, covariance)
        reached = found.matrix().reshape(wanted.shape).swapaxes(1, 2)
        layer.set_bias(editor, moments.bias(reached.reshape(moments.weight.shape)))
        return found

    def only_dense(self, layer: Layer) -> str | None:
        """Why a reader needs the whole matrix."""
        attributes = layer.node.attributes
        strided = max(attributes.get_ints("strides", [1])) > 1
        same = "SAME" in attributes.get_string("auto_pad", "")
        if is_recurrent(layer):
            return "recurrent"
        if layer.layout.groups > 1:
            return "grouped"
        if any(attributes.get_ints("pads", ())) or (strided and same):
            return "padded"
        if layer.layout != self.layer.layout or self.shape[0] > 1:
            return "its blocks suit another reader"
        return "its input is constant" if is_constant(layer.input) else None
