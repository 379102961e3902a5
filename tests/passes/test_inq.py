import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.passes.inq.steps import Progress
from onnxshrink.solve.levels import exponent_range, power_grid
from onnxshrink.solve.rounding import refit_free
from tests.cases import CASES
from tests.helpers import error, integer_kernels, interface, kernels, shrink
from tests.kinds import KINDS
from tests.levels import bell, correlated, decoded, product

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


def test_the_largest_are_frozen_first_and_never_move():
    matrix, x = bell(64, 32)[None], correlated(64)["x"]
    progress, fit = Progress.start(matrix, 4, "layer"), (matrix, (x.T @ x / len(x))[None])
    first = progress.advance(matrix, 0.5, None, fit)
    frozen, size = progress.frozen, np.abs(matrix) * np.sqrt(np.square(x).mean(axis=0))[:, None]
    assert frozen.mean() == 0.5 and size[frozen].min() >= 0.9999 * size[~frozen].max()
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
