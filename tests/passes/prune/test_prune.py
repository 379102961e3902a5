"""The prune pass, through the public interface."""

from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnxshrink
from onnxshrink.utils.arrays import Array
from tests.graph.channels import nets
from tests.graph.channels.nets import Net, feed_for

INPUTS, HIDDEN, OUTPUTS = 24, 64, 8


def mlp(*weights: Array) -> ir.Model:
    net = Net(("batch", INPUTS))
    y = net.x
    for index, weight in enumerate(weights):
        y = net.op("MatMul", net.op("Relu", y) if index else y, weight, name=f"fc{index}")
    return net.finish(y)


def random_weights(*widths: int) -> list[Array]:
    rng, sizes = np.random.default_rng(0), (INPUTS, *widths, OUTPUTS)
    return [rng.normal(0, a**-0.5, (a, b)) for a, b in pairwise(sizes)]


def repeating(weights: list[Array], layer: int, distinct: int) -> list[Array]:
    """The hidden nodes behind ``layer`` become multiples of only so many."""
    width = weights[layer].shape[1]
    factors = np.random.default_rng(1).uniform(0.5, 2, width)
    weights[layer] = weights[layer][:, np.arange(width) % distinct] * factors
    return weights


def prune(model: ir.Model, options: str, samples: int = 0, **settings: Any) -> onnxshrink.Result:
    data = feed_for(model, samples, seed=2) if samples else None
    settings = {"max_drop": "off"} | settings
    return onnxshrink.optimize(ir.to_proto(model), f"prune{options}", data=data, **settings)


def matrices(result: onnxshrink.Result) -> list[Array]:
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in result.model.graph.initializer}
    products = (node for node in result.model.graph.node if node.op_type in ("MatMul", "Conv"))
    return [arrays[node.input[1]] for node in products if node.input[1] in arrays]


def widths(result: onnxshrink.Result) -> list[int]:
    return [matrix.shape[1] for matrix in matrices(result)[:-1]]


def error(model: ir.Model, result: onnxshrink.Result) -> float:
    feed = feed_for(model, 200, seed=3)
    old, new = (
        ort.InferenceSession(proto.SerializeToString()).run(None, feed)[0]
        for proto in (ir.to_proto(model), result.model)
    )
    return float(np.sqrt(np.mean((new - old) ** 2)) / old.std())


@pytest.mark.parametrize(
    ("score", "ins", "outs"), [("l1-in", 1, 0), ("l1-out", 0, 1), ("l1", 1, 1)]
)
@pytest.mark.parametrize("samples", [0, 100])
def test_l1_keeps_the_largest_nodes_as_they_are(
    score: str, ins: int, outs: int, samples: int
) -> None:
    first, second = random_weights(HIDDEN)
    sums = ins * np.abs(first).sum(axis=0) + outs * np.abs(second).sum(axis=1)
    kept = np.sort(np.argsort(sums)[-32:])
    found = matrices(prune(mlp(first, second), f":keep=0.5:score={score}:scope=layer", samples))
    np.testing.assert_allclose(found[0], first[:, kept], rtol=1e-6)
    np.testing.assert_allclose(found[1], second[kept], rtol=1e-6)


def test_widths_are_aligned_unless_narrow() -> None:
    model = mlp(*random_weights(100, 10))
    assert widths(prune(model, "")) == [64, 6]
    assert widths(prune(model, ":align=1")) == [60, 6]
    assert "too coarse" in prune(model, ":keep=0.01").report.passes[1].notes[0]


def test_refit_makes_up_for_repeated_nodes() -> None:
    model = mlp(*repeating(random_weights(HIDDEN), 0, 16))
    fitted = prune(model, ":keep=0.25", 2000)
    assert widths(fitted) == [16]
    assert error(model, fitted) < 0.03
    assert error(model, prune(model, ":keep=0.25:refit=false", 2000)) > 0.3
    assert error(model, prune(model, ":keep=0.25:score=l1", 2000)) > 0.3


def test_the_amount_goes_where_it_hurts_least() -> None:
    model = mlp(*repeating(random_weights(HIDDEN, HIDDEN), 1, 16))
    assert widths(prune(model, ":keep=0.625", 2000)) == [64, 16]
    assert widths(prune(model, ":keep=0.75:scope=layer", 2000)) == [48, 48]


def test_many_dead_nodes_do_not_make_the_living_look_cheap() -> None:
    weights = random_weights(256, 128)
    weights[0][:, 48:] *= 1e-7
    model = mlp(*repeating(weights, 1, 16))
    assert widths(prune(model, ":keep=0.17", 2000)) == [48, 16]


@pytest.mark.parametrize("scope", ["model", "layer"])
def test_without_an_amount_the_budget_decides(scope: str) -> None:
    model = mlp(*repeating(random_weights(HIDDEN), 0, 32))
    result = prune(model, f":scope={scope}", 2000, max_drop=None)
    assert widths(result) == [32]
    assert error(model, result) < 0.05


def test_without_data_or_amount_nothing_goes() -> None:
    result = prune(mlp(*random_weights(HIDDEN)), "", max_drop=None)
    assert widths(result) == [HIDDEN]
    assert "no data" in result.report.passes[1].untouched["fc0"]


def test_an_excluded_layer_keeps_both_sides() -> None:
    weights = random_weights(HIDDEN, HIDDEN, HIDDEN)
    result = prune(mlp(*weights), ":keep=0.5", 500, exclude="fc2")
    assert widths(result) == [32, HIDDEN, HIDDEN]
    np.testing.assert_array_equal(matrices(result)[2], weights[2].astype(np.float32))
    assert result.report.passes[1].untouched["fc2"] == "excluded"


@pytest.mark.parametrize("image", [False, True])
def test_a_branch_that_adds_a_constant_goes_whole(image: bool) -> None:
    net = Net(nets.IMAGE if image else nets.SEQUENCE)
    layer, y = net.conv if image else net.dense, net.x
    for size in (1.0, 1e-4):
        hidden = net.op("Relu", layer(y, nets.WIDTH, 32))
        y = net.op("Add", y, layer(net.op("Mul", hidden, size), 32, nets.WIDTH))
    model = net.finish(y)
    result = prune(model, "", 300, max_drop=1)
    assert len(matrices(result)) == 2
    assert error(model, result) < 0.01
    assert "removed with its residual branch" in result.report.passes[1].changed.values()
    assert len(matrices(prune(model, ":branches=false", 300, max_drop=1))) == 4


@pytest.mark.parametrize(
    "blocks",
    [
        ["concat", "residual", "squeeze-excite"],
        ["few groups", "depthwise", "flatten"],
        ["attention", "gated", "one query"],
        ["GroupQueryAttention", "folded heads", "LSTM"],
    ],
    ids=str,
)
def test_data_beats_plain_l1(blocks: list[str]) -> None:
    model = nets.chain(blocks)
    fitted, plain = (prune(model, f":keep=0.6:scope=layer:score={s}", 400) for s in ("error", "l1"))
    assert error(model, fitted) < 0.8 * error(model, plain)
    record = fitted.report.passes[1]
    weighted = {n.name for n in model.graph if n.op_type in ("Conv", "Gemm", "LSTM")}
    assert weighted <= record.changed.keys() | record.untouched.keys()


def test_the_same_seed_gives_the_same_file() -> None:
    model = nets.chain(["attention", "gated"])
    first, second = (prune(model, ":keep=0.5", 100).model.SerializeToString() for _ in "12")
    assert first == second
