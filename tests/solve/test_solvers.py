"""The solvers against closed forms."""

import numpy as np
import pytest

from onnxshrink.solve.factor import energies, factor
from onnxshrink.solve.moments import gather_moments
from onnxshrink.solve.ranges import ActivationStats, fit_range
from onnxshrink.solve.rounding import round_with_feedback
from onnxshrink.solve.scales import Format, fit_int_grid

seeds = pytest.mark.parametrize("seed", range(6))


def problem(seed, rows=4000):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.integers(20, 150, 2)
    mixing = rng.standard_normal((inputs, inputs)) * np.geomspace(1, 0.03, inputs)[:, None]
    x = (rng.standard_normal((rows, inputs)) @ mixing).astype(np.float32)
    return x, rng.standard_normal((inputs, outputs)).astype(np.float32)


def moments(weight, x, y, size=100):
    batches = ((x[None, i : i + size], y[None, i : i + size]) for i in range(0, len(x), size))
    return gather_moments(weight[None], batches)


@seeds
def test_factor_without_data_is_the_truncated_svd(seed):
    _, weight = problem(seed)
    u, s, vt = np.linalg.svd(weight, full_matrices=False)
    np.testing.assert_allclose(np.matmul(*factor(weight, 8)), u[:, :8] * s[:8] @ vt[:8], atol=1e-4)
    np.testing.assert_allclose(energies(weight), s**2, rtol=1e-3, atol=1e-3)


@seeds
def test_factor_with_data_reaches_the_least_output_error(seed):
    x, weight = problem(seed)
    first, second = factor(weight, 8, x.T @ x + 1e-3 * np.eye(len(weight), dtype=np.float32))
    least = np.sum(np.linalg.svd(x @ weight, compute_uv=False)[8:] ** 2)
    assert np.sum((x @ (weight - first @ second)) ** 2) == pytest.approx(least, rel=1e-2)


def test_hidden_channels_are_balanced():
    weight = np.diag(np.geomspace(1, 1e-3, 64)).astype(np.float32)
    norms = np.linalg.norm(factor(weight, 32)[0], axis=0)
    assert norms.max() < 2.5 * norms.min()


@seeds
def test_moments_lose_no_digits_to_large_means(seed):
    x, weight = problem(seed)
    found = moments(weight, x + 1000, (x + 1000) @ weight, size=len(x))
    np.testing.assert_allclose(found.covariance[0], np.cov(x.T, bias=True), atol=0.02)
    np.testing.assert_allclose(found.mean_x[0, 0], x.mean(axis=0) + 1000, rtol=1e-5)


@seeds
def test_refit_repairs_damage_upstream(seed):
    x, weight = problem(seed)
    y, damaged = x @ weight + 3, 0.7 * x + 1
    found = moments(weight, damaged, y)
    fitted = found.refit()
    assert np.std(damaged @ fitted[0] + found.bias(fitted) - y) < 0.03 * y.std()


def test_refit_does_not_learn_noise():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 200, 200), np.float32)
    fitted = moments(weight, x, x @ weight + rng.standard_normal(x.shape, np.float32), 5).refit()
    assert np.abs(fitted[0] - weight).mean() < 0.01  # Least squares would move each by about 0.3.


@seeds
@pytest.mark.parametrize("symmetric", [True, False])
def test_feedback_beats_nearest_and_stays_on_the_grid(seed, symmetric):
    x, weight = problem(seed)
    grid = fit_int_grid(weight[None], Format(symmetric=symmetric, paired=True))
    covariance = moments(weight, x, x @ weight).damped()
    rounded = round_with_feedback(weight[None], covariance, grid.snapper())
    np.testing.assert_array_equal(grid.nearest(rounded), rounded)
    fed, nearest = (np.std(x @ (w[0] - weight)) for w in (rounded, grid.nearest(weight[None])))
    assert fed < 0.8 * nearest


@seeds
def test_paired_codes_hold_the_rule_for_any_weights(seed):
    _, weight = problem(seed)
    grid = fit_int_grid(weight[None], Format(paired=True))
    codes = grid.encode(3 * weight[None])[0].astype(int)  # As if training had moved them.
    end = len(codes) // 2 * 2
    assert np.abs(codes[0:end:2] + codes[1:end:2]).max() == 128
    assert np.abs(codes).max() == 127


def test_grids_on_worked_examples():
    signed = fit_int_grid(np.array([[[-1.27], [0.5]]], np.float32), Format())
    assert signed.encode(np.array([[[-1.27], [0.5]]])).ravel().tolist() == [-127, 50]
    unsigned = fit_int_grid(np.array([[[2.55], [0.5]]], np.float32), Format())
    assert (unsigned.zero.dtype, unsigned.zero.item()) == (np.uint8, 0)
    assert unsigned.scale.item() == pytest.approx(0.01)
    shifted = fit_int_grid(np.array([[[-0.55], [2.0]]], np.float32), Format(symmetric=False))
    assert (shifted.zero.item(), shifted.scale.item()) == (55, pytest.approx(0.01))


def stats_of(values):
    rows = values.astype(np.float32).reshape(-1, 1)
    return ActivationStats(rows, rows.min(keepdims=True), rows.max(keepdims=True), len(rows))


def test_minmax_ranges_on_worked_examples():
    values = stats_of(np.linspace(-0.55, 2, 1000))
    grid = fit_range(values, "minmax", symmetric=False)
    assert (grid.scale, grid.zero) == (pytest.approx(0.01), 55)
    assert grid.noise == pytest.approx(0.01**2 / 12, rel=0.01)
    grid = fit_range(values, "minmax", symmetric=True)
    assert (grid.scale, grid.zero) == (pytest.approx(2 / 127), 128)
    grid = fit_range(stats_of(np.linspace(1, 2.55, 1000)), "minmax", symmetric=True)
    assert (grid.scale, grid.zero) == (pytest.approx(0.01), 0)


def test_the_default_range_counts_clipping_sixteenfold():
    values = np.random.default_rng(0).exponential(size=1_000_000)

    def harm(top):
        return 16 * np.square((values - top).clip(0)).mean() + (top / 255) ** 2 / 12

    best = min(np.linspace(6, values.max(), 60), key=harm)
    assert 255 * fit_range(stats_of(values), "mse", False).scale == pytest.approx(best, rel=0.04)


@pytest.mark.parametrize("method", ["mse", "percentile", "entropy"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_other_ranges_cut_a_long_tail_but_keep_the_bulk(method, symmetric):
    values = np.random.default_rng(0).laplace(size=2_000_000)
    grid = fit_range(stats_of(values), method, symmetric)
    assert 6 < grid.scale * (255 - grid.zero) < 0.95 * values.max()
