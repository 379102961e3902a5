import numpy as np
import pytest

import onnxshrink
from tests.cases import CASES, SAMPLES, Builder
from tests.helpers import error, matrices, op_types, run, shrink
from tests.stacks import parsed


def dense(weight, x=None):
    b = Builder(0)
    source = b.input(len(weight)) if x is None else b.feed("x", x.astype(np.float32))
    b.op("MatMul", source, b.const(weight), out="y")
    return b.finish(y=("N", weight.shape[1]))


def test_stated_rank_gives_the_truncated_svd():
    weight = np.random.default_rng(0).standard_normal((1000, 1000))
    first, second = matrices(shrink(dense(weight)[0], "svd:rank=256").model)
    assert (first.shape, second.shape) == ((1000, 256), (256, 1000))
    u, s, vt = np.linalg.svd(weight)
    np.testing.assert_allclose(first @ second, u[:, :256] * s[:256] @ vt[:256], atol=2e-3)


def test_a_split_that_is_not_cheaper_is_not_made():
    result = shrink(dense(np.eye(100))[0], "svd:rank=50")
    assert [m.shape for m in matrices(result.model)] == [(100, 100)]
    assert list(result.report.passes[1].untouched.values()) == ["no cheaper when split"]


def test_data_finds_the_directions_that_matter():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1000, 8)) @ rng.standard_normal((8, 128)) + 5
    model, feeds = dense(rng.standard_normal((128, 128)), x)
    assert error(model, shrink(model, "svd:rank=8", feeds).model, feeds) < 0.01
    assert error(model, shrink(model, "svd:rank=8").model, feeds) > 0.5


def test_energy_keeps_that_share_at_an_aligned_rank():
    values = np.r_[np.ones(40), np.zeros(216)]
    first, _ = matrices(shrink(dense(np.diag(values))[0], "svd:energy=0.5").model)
    assert first.shape == (256, 32)  # 20 directions hold half.


@pytest.mark.parametrize("ratio", [0.6, 0.3, 0.05])
def test_ratio_is_obeyed(ratio):
    model, feeds = CASES["odd_sizes"]()
    kept = sum(m.size for m in matrices(shrink(model, f"svd:ratio={ratio}", feeds).model))
    assert 0.5 * ratio < kept / sum(m.size for m in matrices(model)) <= ratio


def test_the_sensitive_layer_gets_the_higher_rank():
    b = Builder(0)
    x = b.feed("x", b.noise(1000, 256, scale=1.0))
    loud, quiet = (b.op("MatMul", x, b.const(b.noise(256, 256))) for _ in range(2))
    b.op("Add", loud, b.op("Mul", b.op("Tanh", quiet), b.const(0.01)), out="y")
    model, feeds = b.finish(y=("N", 256))
    result = onnxshrink.optimize(model, "svd", data=feeds)
    record = result.report.passes[1]
    assert record.untouched == {"MatMul_0": "too sensitive to split"}
    assert record.changed == {"MatMul_1": "rank 16 of 256"}


def test_without_data_only_weights_of_low_rank_are_split():
    model, _ = dense(np.random.default_rng(0).standard_normal((256, 256)))
    assert not onnxshrink.optimize(model, "svd").report.passes[1].changed


@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [0, 1, 2, 3], "dilations": [2, 1], "strides": [1, 2]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
    ],
)
@pytest.mark.parametrize("conv", ["channel", "spatial"])
def test_a_kernel_of_that_rank_is_split_exactly(conv, attributes, with_data):
    b = Builder(0)
    second = b.noise(24, 4, 1, 4 if conv == "spatial" else 1)
    first = b.noise(4, 16, 3, 1 if conv == "spatial" else 4)
    weight = (second[:, :, None] * first[None]).sum(axis=1)
    b.op("Conv", b.input(16, 9, 10), b.const(weight), b.const(b.noise(24)), out="y", **attributes)
    model, feeds = b.finish(y=None)
    result = shrink(model, f"svd:rank=4:conv={conv}", feeds if with_data else None).model
    assert [m.shape for m in matrices(result)] == [first.shape, second.shape]
    assert error(model, result, feeds) < 1e-3


def test_a_table_keeps_the_rows_that_are_read():
    b = Builder(0)
    rows = b.feed("rows", b.rng.integers(0, 8, (SAMPLES, 16)))
    b.op("Gather", b.const(b.noise(2000, 64)), rows, out="y")
    model, feeds = b.finish(y=("N", 16, 64))
    fitted, blind = (shrink(model, "svd:rank=16", data).model for data in (feeds, None))
    assert op_types(fitted) == {"Gather": 1, "MatMul": 1}
    assert error(model, fitted, feeds) < 0.2 < 0.7 < error(model, blind, feeds)


@pytest.mark.parametrize("name", ["shared_weight", "tied_embedding"])
def test_readers_of_one_weight_share_its_factors(name):
    model, feeds = CASES[name]()
    result = shrink(model, "svd:rank=32", feeds).model
    assert len(matrices(result)) == 2 * len(matrices(model))
    np.testing.assert_allclose(*(run(m, feeds)[0] for m in (model, result)), atol=0.3)


@pytest.mark.parametrize("passes", ["svd:rank=8", "circulant:form=dense"])
@pytest.mark.parametrize("layers", ["y = MatMul(x, w)", "h = MatMul(x, w)  y = MatMul(h, w)"])
def test_a_weight_that_is_also_needed_whole_stays(layers, passes):
    body = f"{layers}  mean = ReduceMean<keepdims=0>(x)  z = Mul(w, mean)"
    weights = {"w": np.random.default_rng(0).standard_normal((64, 64), np.float32)}
    model = parsed("(float[n,64] x) => (float[n,64] y, float[64,64] z)", body, weights)
    result = shrink(model, passes)
    np.testing.assert_array_equal(matrices(result.model), [weights["w"]])
    assert all("no layer" in why for why in result.report.passes[1].untouched.values())
