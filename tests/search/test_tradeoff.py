import itertools

import numpy as np
import pytest

from onnxshrink.search.tradeoff import Move, TradeoffCurve


def offers(seed, layers=4):
    rng = np.random.default_rng(seed)
    return {
        str(layer): [
            Move(index, cost, error)
            for index, (cost, error) in enumerate(
                zip(-np.sort(-rng.random(4)), np.r_[0, np.sort(rng.random(3))], strict=True)
            )
        ]
        for layer in range(layers)
    }


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_beats_a_point(seed):
    choices = offers(seed)
    curve = TradeoffCurve(choices)
    every = [
        (sum(c.cost for c in plan), sum(c.error for c in plan))
        for plan in itertools.product(*choices.values())
    ]
    for point in range(curve.top + 1):
        error = sum(choices[name][index].error for name, index in curve.plan(point).items())
        least = min(d for cost, d in every if cost <= curve.costs[point] + 1e-12)
        assert error == pytest.approx(least) == pytest.approx(curve.errors[point])


def test_a_setting_that_was_never_offered_counts_as_no_error():
    curve = TradeoffCurve({name: [Move("whole", 2, 1), Move("half", 1, 4)] for name in "ab"})
    assert curve.error({"a": "half", "b": "other"}) == 3
