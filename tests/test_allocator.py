import itertools

import numpy as np
import pytest

from onnxshrink.allocator import Choice, Ladder, climb


def offers(seed, layers=4):
    rng = np.random.default_rng(seed)
    return {
        str(layer): [
            Choice(index, cost, damage)
            for index, (cost, damage) in enumerate(
                zip(-np.sort(-rng.random(4)), np.r_[0, np.sort(rng.random(3))], strict=True)
            )
        ]
        for layer in range(layers)
    }


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_beats_a_rung(seed):
    choices = offers(seed)
    ladder = Ladder(choices)
    every = [
        (sum(c.cost for c in plan), sum(c.damage for c in plan))
        for plan in itertools.product(*choices.values())
    ]
    for rung in range(ladder.top + 1):
        damage = sum(choices[name][index].damage for name, index in ladder.plan(rung).items())
        least = min(d for cost, d in every if cost <= ladder.costs[rung] + 1e-12)
        assert damage == pytest.approx(least) == pytest.approx(ladder.damages[rung])


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("start", [1, 60, 10_000])
def test_climb_ends_within_and_near_the_budget(power, start):
    choices = offers(0, 60)
    ladder = Ladder(choices)

    def attempt(plan):
        used = (sum(choices[name][index].damage for name, index in plan.items()) / 5) ** power
        return used, used

    assert 0.4 < climb(ladder, attempt, start, lambda: False) <= 1


def test_climb_gives_up_when_nothing_fits():
    assert climb(Ladder(offers(0)), lambda plan: (plan, np.inf), 3, lambda: False) is None


def test_a_setting_that_was_never_offered_counts_as_no_damage():
    ladder = Ladder({name: [Choice("whole", 2, 1), Choice("half", 1, 4)] for name in "ab"})
    assert ladder.damage({"a": "half", "b": "other"}) == 3


def test_a_climb_can_be_asked_to_end_nearer_to_the_budget():
    ladder = Ladder({"a": [Choice(n, -n, n**2) for n in range(200)]})

    def attempt(plan):
        return (used := plan["a"] ** 2 / 100**2), used

    assert climb(ladder, attempt, 88, lambda: False) == 0.88**2
    assert 0.9 <= climb(ladder, attempt, 88, lambda: False, lambda _: 0.9) <= 1
