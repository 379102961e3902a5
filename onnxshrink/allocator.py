"""Choosing, for each layer, among the treatments that a pass offers.

Each choice has a cost and an estimated damage at the model's outputs. Taking the steps in order
of damage per unit saved gives a *ladder* of plans from the gentlest to the boldest. A stated
size picks a rung directly; a quality budget picks one by measuring a few.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Plan: TypeAlias = dict[str, T]

_ATTEMPTS, _ATTEMPTS_ONCE_FOUND = 9, 5
CLOSE_ENOUGH, _LITTLE = 0.75, 0.25  # Shares of the budget.


@dataclass(frozen=True)
class Choice(Generic[T]):
    setting: T
    cost: float
    damage: float


def _steps(choices: Sequence[Choice[T]]) -> Iterator[tuple[float, Choice[T], Choice[T]]]:
    """Walk a layer's choices, starting with the first, along their lower convex hull."""
    current = choices[0]
    while cheaper := [choice for choice in choices if choice.cost < current.cost]:
        prices = [max(c.damage - current.damage, 0) / (current.cost - c.cost) for c in cheaper]
        best = cheaper[prices.index(min(prices))]
        yield min(prices), current, best
        current = best


class Ladder(Generic[T]):
    """Rung 0 gives each layer its first choice, and each further rung is cheaper."""

    def __init__(self, choices: Mapping[str, Sequence[Choice[T]]]) -> None:
        self._start = {name: offered[0].setting for name, offered in choices.items()}
        steps = sorted(
            ((*step, name) for name, offered in choices.items() for step in _steps(offered)),
            key=lambda step: step[0],
        )
        self._moves = [(name, new.setting) for _, _, new, name in steps]
        first = sum(offered[0].cost for offered in choices.values())
        savings = (new.cost - old.cost for _, old, new, _ in steps)
        self.costs = list(itertools.accumulate(savings, initial=first))
        harms = (max(new.damage - old.damage, 0) for _, old, new, _ in steps)
        self.damages = list(itertools.accumulate(harms, initial=0.0))
        self.top = len(steps)
        self._choices = choices

    def plan(self, rung: int) -> Plan[T]:
        return self._start | dict(self._moves[:rung])

    def damage(self, plan: Plan[T]) -> float:
        """Of any plan for the ladder's layers. A setting that it does not offer counts as none."""
        return sum(
            next((c.damage - offered[0].damage for c in offered if c.setting == plan[name]), 0.0)
            for name, offered in self._choices.items()
        )

    def without(self, rung: int) -> Ladder[T]:
        """The ladder on which the layer that moves at this rung stays as it was before."""
        name = self._moves[rung - 1][0]
        offered, setting = self._choices[name], self.plan(rung - 1)[name]
        least = next(choice.cost for choice in offered if choice.setting == setting)
        return Ladder({**self._choices, name: [x for x in offered if x.cost >= least]})

    def rung_costing(self, cost: float) -> int | None:
        """The gentlest rung that costs no more than this."""
        return next((rung for rung, found in enumerate(self.costs) if found <= cost), None)

    def rung_damaging(self, damage: float) -> int:
        """The boldest rung that does no more damage than this."""
        return bisect.bisect_right(self.damages, damage) - 1


def climb(
    ladder: Ladder[T],
    attempt: Callable[[Plan[T]], tuple[R, float]],
    start: int,
    out_of_time: Callable[[], bool] = lambda: False,
    close_enough: Callable[[R], float] = lambda result: CLOSE_ENOUGH,
) -> R | None:
    """The result of about the boldest rung within budget, or None if only rung 0 is.

    ``attempt`` builds a plan, and returns the result and the share of the budget that it used.
    That share is taken to grow in step with damage, which corrects each next guess.
    ``close_enough`` gives the share at which a result ends the search.
    """
    best: R | None = None
    good, bad, rung, spent, allowed = 0, ladder.top + 1, start, 0.0, _ATTEMPTS_ONCE_FOUND
    for count in range(1, _ATTEMPTS + 1):
        # One step whose estimate was far too low must not bar all that come after it.
        if good + 1 == bad < ladder.top and spent < _LITTLE:
            ladder, allowed = ladder.without(bad), count + 2
            bad, rung = ladder.top + 1, (good + ladder.top + 1) // 2
        if bad - good <= 1:
            break
        rung = min(max(rung, good + 1), bad - 1)
        result, used = attempt(ladder.plan(rung))
        if used <= 1:
            best, good, spent = result, rung, used
        else:
            bad = rung
        enough = best is not None and count >= allowed
        if enough or (close := close_enough(result)) <= used <= 1 or out_of_time():
            break
        # After repeated misses, aim lower each time, so that some rung is found.
        aim = round((1 + close) / 2, 2) ** (count if best is None else 1)
        wanted = ladder.damages[rung] * min(max(aim / max(used, 1e-9), 1 / 16), 64)
        if good and bad <= ladder.top and not ladder.damages[good] < wanted < ladder.damages[bad]:
            wanted = math.sqrt(ladder.damages[good] * ladder.damages[bad])
        rung = ladder.rung_damaging(wanted)
    return best
