"""The select solver against least squares from scratch."""

import numpy as np
import pytest

from onnxshrink.solve.select import Reader, invert, select
from onnxshrink.utils.arrays import Array


def problem(seed: int, inputs: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, inputs)) @ rng.normal(size=(inputs, inputs))
    return x + rng.normal(size=x.shape), rng.normal(size=(inputs, 5))


def reader(x: Array, weight: Array, units: Array) -> Reader:
    return Reader(invert(x.T @ x), weight).over(units)


def error(x: Array, weight: Array, dropped: Array) -> float:
    rest, y = np.delete(x, dropped.ravel(), axis=1), x @ weight
    return float(np.square(y - rest @ np.linalg.lstsq(rest, y)[0]).sum())


@pytest.mark.parametrize("width", [1, 3])
def test_errors_are_those_of_a_refit_on_all_other_inputs(width: int) -> None:
    units = np.random.default_rng(0).permutation(100)[: 30 * width].reshape(30, width)
    problems = [problem(seed, 100) for seed in (1, 2)]
    order, errors = select([reader(*each, units) for each in problems], np.zeros(30))
    assert sorted(order) == list(range(30))
    for count in (1, 7, 30):
        expected = sum(error(*each, units[order[:count]]) for each in problems)
        assert errors[:count].sum() == pytest.approx(expected)


def test_each_turn_takes_the_cheapest_unit() -> None:
    (x, weight), units = problem(3, 16), np.arange(16).reshape(8, 2)
    order, _ = select([reader(x, weight, units)], np.zeros(8))
    for turn in range(8):
        errors = {unit: error(x, weight, units[[*order[:turn], unit]]) for unit in order[turn:]}
        assert order[turn] == min(errors, key=errors.__getitem__)


def test_only_one_of_two_twins_goes_early() -> None:
    rng = np.random.default_rng(4)
    x = np.tile(rng.normal(size=(600, 60)), 2) + 1e-3 * rng.normal(size=(600, 120))
    order, _ = select(
        [reader(x, rng.normal(size=(120, 9)), np.arange(120)[:, None])], np.zeros(120)
    )
    assert len(set(order[:60] % 60)) == 60


def test_own_costs_count() -> None:
    (x, weight), own = problem(5, 4), np.array([3e12, 1e12, 4e12, 2e12])
    for readers in ([], [reader(x, weight, np.arange(4)[:, None])]):
        assert select(readers, own)[0].tolist() == [1, 3, 0, 2]
