import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.passes.inq.steps import Progress
from onnxshrink.solve.levels import exponent_range, power_grid
from onnxshrink.solve.moments import gather_moments
from onnxshrink.solve.rounding import covariance_with_prior, refit_free, round_with_feedback
from tests.cases import CASES
from tests.helpers import error, integer_kernels, interface, kernels, run, shrink
from tests.kinds import KINDS
from tests.levels import bell, correlated, decoded, product
from tests.stacks import parsed

GRAPHS = CASES | KINDS


@pytest.mark.parametrize(
    ("largest", "bits", "top", "bottom"),
    [(0.6, 3, -1, -2), (0.74, 3, -1, -2), (0.75, 3, 0, -1), (1.0, 5, 0, -7), (0.1, 2, -3, -3)],
)
def test_the_range_of_exponents(largest, bits, top, bottom):
    assert exponent_range(np.array(largest), bits) == (top, bottom)


def test_a_weight_goes_to_the_nearest_level_and_ties_go_up():
    weights = np.array([0.7, 0.375, 0.374, 0.125, 0.124, -0.375, -0.2, 0], "f4").reshape(1, -1, 1)
    found = power_grid(weights, 3, per_channel=False).nearest(weights)
    assert found.ravel().tolist() == [0.5, 0.5, 0.25, 0.25, 0, -0.5, -0.25, 0]


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
@pytest.mark.parametrize("with_data", [False, True])
def test_the_file_holds_only_legal_levels_in_b_bits(bits, with_data):
    weight = bell()
    weight[0, :2] = 0.5, -0.5  # Both ends: at 5 bits these are the codes 128 and -128.
    data = correlated(256) if with_data else None
    result = shrink(product(weight), f"inq:bits={bits}:range=layer:train=false", data).model
    found = decoded(result, 256)
    powers = 2.0 ** np.arange(-(2 ** (bits - 2)), 0)
    assert set(np.unique(found)) <= {0, *powers, *-powers}
    assert with_data or found[0, :2].tolist() == [0.5, -0.5]
    assert 0 < result.ByteSize() - weight.size * bits / 8 < 1500
    assert set(kernels(result)) == {"MatMul"}


def test_channels_of_different_sizes_get_ranges_of_their_own():
    weight = bell() * np.geomspace(1, 1e-4, 192, dtype=np.float32)
    found = decoded(shrink(product(weight), "inq:bits=4").model, 256)
    assert ((found - weight).std(axis=0) < 0.3 * weight.std(axis=0)).all()
    assert set(np.abs(np.frexp(found)[0]).ravel()) == {0, 0.5}


def test_large_weights_are_frozen_first_and_never_move():
    matrix, x = bell(64, 32)[None], correlated(64)["x"]
    progress, fit = Progress.start(matrix, 4, "layer"), (matrix, (x.T @ x / len(x))[None])
    first = progress.advance(matrix, 0.5, None, fit)
    frozen, size = progress.frozen, np.abs(matrix) * np.sqrt(np.square(x).mean(axis=0))[:, None]
    assert (frozen.mean(axis=1) == 0.5).all() and size[frozen].mean() > 2 * size[~frozen].mean()
    last = progress.advance(progress.advance(first, 0.75, None, fit), 1, None, fit)
    np.testing.assert_array_equal(last[frozen], first[frozen])
    np.testing.assert_array_equal(progress.grid.nearest(last), last)


def test_free_weights_reach_the_least_squares_solution():
    rng = np.random.default_rng(0)
    x, (start, target) = rng.standard_normal((200, 12)), rng.standard_normal((2, 1, 12, 5))
    free = rng.random(start.shape) < 0.5
    found = refit_free(start, target, (x.T @ x)[None], free)[0]
    for column, own in enumerate(free[0].T):
        wanted = x @ (target[0, :, column] - start[0, :, column] * ~own)
        np.testing.assert_allclose(found[own, column], np.linalg.lstsq(x[:, own], wanted)[0], 1e-3)


def test_data_beats_snapping_at_once():
    model, new = product(bell()), correlated(256, seed=2)
    blind, fitted = (shrink(model, "inq:train=false", d).model for d in (None, correlated(256)))
    assert error(model, fitted, new) < 0.5 * error(model, blind, new)


def test_rounds_beat_one_pass_of_error_feedback():
    matrix, x = bell(64, 96)[None], correlated(64)["x"]
    covariance, progress = (x.T @ x / len(x))[None], Progress.start(matrix, 5, "channel")
    once = round_with_feedback(matrix, covariance, progress.grid.snapper())
    rounds = progress.advance(matrix, 1, None, (matrix, covariance))
    assert np.square(x @ (rounds - matrix)).sum() < 0.8 * np.square(x @ (once - matrix)).sum()


def test_trained_weights_stand_in_for_samples_that_are_missing():
    """Gradient descent from zero leaves weights that are sums of training inputs."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.standard_normal((96, 96)))[0] / np.arange(1, 97)[:, None] ** 0.7
    trained, few, new = (
        (rng.standard_normal((n, 96)) @ mixing).astype("f4") for n in (192, 24, 999)
    )
    weight = trained.T[None]
    moments = gather_moments(weight, [(few[None], few @ weight)])

    def lost(covariance):
        snap = power_grid(weight, 5, per_channel=True).snapper()
        return np.square(new @ (round_with_feedback(weight, covariance, snap) - weight)).sum()

    assert lost(covariance_with_prior(moments)) < 0.8 * lost(moments.damped())


@pytest.mark.parametrize("body", ["a = Gemm(x, w) b = Gemm(z, v)", "b = Gemm(z, v) a = Gemm(x, w)"])
def test_a_wide_branch_makes_up_for_a_narrow_shortcut(body):
    weights, data = {"w": bell(128, 96), "v": 8 * bell(8, 96, seed=1)}, correlated(128)
    signature = "(float[n,128] x, float[n,8] z) => (float[n,96] y)"
    model = parsed(signature, f"{body} y = Add(a, b)", weights)
    data["z"] = data["x"][:, :8].copy()
    result = shrink(model, "inq:train=false", data).model
    alone = shrink(product(weights["v"]), "inq:train=false", {"x": data["z"]}).model
    lost = np.square(run(result, data)[0] - run(model, data)[0]).sum()
    assert lost < 0.3 * np.square(data["z"] @ (decoded(alone, 8) - weights["v"])).sum()


def test_quant_moves_it_to_integer_kernels_unless_a_level_is_128():
    model, feeds = KINDS["residual_net"]()
    for bits, expected in ((4, True), (5, False)):
        alone, both = (
            shrink(model, f"inq:bits={bits}:train=false{more}", feeds).model
            for more in ("", ",quant:mode=static")
        )
        assert ("QLinearConv" in kernels(both)) == expected and not integer_kernels(alone)
        assert error(alone, both, feeds) < 0.05


def test_a_bias_that_its_grid_cannot_hold_keeps_a_float_kernel():
    model, feeds = CASES["dead_channels"]()
    alone, both = (
        shrink(model, f"inq:bits=4:train=false{more}", feeds).model
        for more in ("", ",quant:mode=static")
    )
    assert error(alone, both, feeds) < 0.05


@pytest.mark.parametrize("name", ["if_subgraph", "residual_net"])
def test_raising_the_opset_keeps_earlier_grids_and_kernels(name):
    model, feeds = GRAPHS[name]()
    model.opset_import[0].version = 13
    alone, both = (
        shrink(model, f"quant:mode=dynamic{more}", feeds).model for more in ("", ",inq:train=false")
    )
    assert kernels(both) == kernels(alone) and error(alone, both, feeds) < 1e-6


def test_export(tmp_path):
    path = tmp_path / "shifts.npz"
    for _ in range(2):
        result = shrink(product(bell()), onnxshrink.Inq(export=path)).model
    with np.load(path) as arrays:
        np.testing.assert_array_equal(
            arrays["w.sign"] * 2.0 ** arrays["w.exponent"], decoded(result, 256)
        )
    np.savez(path, x=np.zeros(3))
    with pytest.raises(onnxshrink.UsageError, match="overwrite"):
        shrink(product(bell()), onnxshrink.Inq(export=path))


@pytest.mark.parametrize("schedule", ["0.5/0.75", "0.8/0.5/1", "0/1", "lenet", "", "nan/1"])
def test_bad_schedules(schedule):
    with pytest.raises(onnxshrink.UsageError, match="rising shares"):
        onnxshrink.Inq(schedule=schedule)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_graph(name):
    model, feeds = GRAPHS[name]()
    result = shrink(model, onnxshrink.Inq(train=False, schedule=[0.5, 1]), feeds).model
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    assert error(model, result, feeds) < 0.35
