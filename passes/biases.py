"""The biases that integer kernels add as whole numbers."""

from __future__ import annotations

import numpy as np

from onnxshrink.graph.edit import Editor
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Layer


def round_bias(editor: Editor, layer: Layer) -> None:
    """Give the working model the bias that the file will have.

    The change is tiny, but a binary input further on turns it into flipped bits.
    """
    if fake_quant.has_integer_bias(layer) and (gridded := fake_quant.grid_of(layer.weight)):
        step = fake_quant.input_scale(layer)
        assert step is not None
        scale = (step * gridded.grid.scale[:, 0]).astype(np.float64)
        layer.set_bias(editor, np.rint(layer.bias() / scale) * scale)
