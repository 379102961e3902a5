"""The matrix view of a Conv against onnxruntime's own result."""

import numpy as np
import pytest

from onnxshrink.io.models import load_model
from onnxshrink.layers.layer import find_layers
from onnxshrink.layers.rows import layer_rows
from tests.cases import Builder
from tests.helpers import run


@pytest.mark.parametrize("seed", range(40))
def test_rows_times_matrix_is_the_convolution(seed):
    b = Builder(seed)
    rank, groups = b.rng.integers(1, 4, 2).tolist()
    attributes = {"group": groups, "strides": b.rng.integers(1, 3, rank).tolist()}
    if seed % 2:
        attributes["auto_pad"] = str(b.rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes["pads"] = b.rng.integers(0, 3, 2 * rank).tolist()
        attributes["dilations"] = b.rng.integers(1, 3, rank).tolist()
    weight = b.noise(2 * groups, 3, *b.rng.integers(1, 4, rank))
    x = b.input(3 * groups, *b.rng.integers(5, 8, rank).tolist())
    b.op("Conv", x, b.const(weight), b.const(b.noise(2 * groups)), out="y", **attributes)
    model, feeds = b.finish(y=None)
    (y,), (layer,) = run(model, feeds), find_layers(load_model(model))
    positions = b.rng.integers(y.size // y.shape[1], size=50)
    inputs, outputs = layer_rows(layer, feeds["x"], y, positions)
    np.testing.assert_allclose(inputs @ layer.matrix() + layer.bias()[:, None], outputs, atol=1e-5)
    np.testing.assert_array_equal(layer.layout.to_tensor(layer.matrix()), weight)
