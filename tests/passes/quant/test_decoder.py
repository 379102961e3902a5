import numpy as np
import pytest

import onnxshrink
from tests.cases import Builder
from tests.helpers import error, op_types


def with_outliers(name):
    """Each row has one huge input, in a block of its own that the weights ignore."""
    b = Builder(0)
    rows = b.noise(400, 256, scale=1)
    rows[np.arange(400), b.rng.integers(32, size=400)] = 300
    weight = b.noise(256, 512)
    weight[:32] = 0
    weight[:32, 0] = 1e-3
    b.op("MatMul", b.feed(name, rows), b.const(weight), out="y")
    return b.finish(y=("N", 512))


@pytest.mark.parametrize("passes", ["quant:equalize=false", "auto:train=false"])
def test_a_decoder_with_outliers_gets_blocks_and_its_recipe_says_so(passes, tmp_path):
    model, feeds = with_outliers("past")
    data = feeds if passes.startswith("quant") else None
    result = onnxshrink.optimize(model, passes, data=data, eval_data=feeds, max_drop=1.1)
    assert op_types(result.model)["MatMulNBits"] and error(model, result.model, feeds) < 0.02
    result.save_recipe(recipe := tmp_path / "plan.toml")
    again = onnxshrink.optimize(model, recipe=recipe, data=data, eval_data=feeds)
    assert again.model == result.model


def test_blocks_start_from_the_model_that_their_recipe_does(tmp_path):
    """The first try has equalized the channels behind the layer norm."""
    b = Builder(0)
    rows = b.noise(400, 256, scale=1)
    rows[np.arange(400), b.rng.integers(32, size=400)] = 20
    x = b.op("LayerNormalization", b.feed("past", rows), b.const(np.geomspace(0.5, 2, 256)))
    b.op("MatMul", x, b.const(b.noise(256, 512)), out="y")
    model, feeds = b.finish(y=("N", 512))
    result = onnxshrink.optimize(model, "quant", data=feeds, max_drop=1.5)
    result.save_recipe(recipe := tmp_path / "plan.toml")
    assert op_types(result.model)["MatMulNBits"]
    assert onnxshrink.optimize(model, recipe=recipe, data=feeds, max_drop=1.5).model == result.model


@pytest.mark.parametrize(("name", "portable"), [("x", False), ("past", True)])
def test_other_models_step_back_instead(name, portable):
    model, feeds = with_outliers(name)
    result = onnxshrink.optimize(model, "quant", eval_data=feeds, portable=portable).model
    assert not op_types(result)["MatMulNBits"] and error(model, result, feeds) < 0.02
