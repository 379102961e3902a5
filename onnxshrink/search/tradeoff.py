"""Ordering the moves that a pass offers.

Each move has a cost, and an estimated error at the model's outputs. Taking the moves in order of
error per unit saved gives a curve of plans, from the gentlest to the boldest. A stated size picks
a point on it directly. A quality budget picks one by measuring a few.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

type Plan[T] = dict[str, T]
#: The only key of a curve whose moves each set the whole model.
ALL = "all"


@dataclass(frozen=True)
class Move[T]:
    """One setting that a layer could get, such as a rank. A layer's first leaves it as it is."""

    setting: T
    cost: float  #: In any unit that all moves share, such as seconds or bytes.
    error: float  #: The estimated squared relative error that it adds to the model's outputs.


def _steps[T](choices: Sequence[Move[T]]) -> Iterator[tuple[float, Move[T], Move[T]]]:
    """The steps along the lower convex hull of a layer's moves, with error per unit saved."""
    current = choices[0]
    while cheaper := [choice for choice in choices if choice.cost < current.cost]:
        prices = [max(c.error - current.error, 0) / (current.cost - c.cost) for c in cheaper]
        best = cheaper[prices.index(min(prices))]
        yield min(prices), current, best
        current = best


def _every_step[T](choices: Sequence[Move[T]]) -> Iterator[tuple[float, Move[T], Move[T]]]:
    """The steps through all moves that no other beats in both cost and error, by their error."""
    current = choices[0]
    for choice in sorted(choices[1:], key=lambda each: (each.error, each.cost)):
        if choice.cost < current.cost:
            yield choice.error, current, choice
            current = choice


class TradeoffCurve[T]:
    """Point 0 gives each layer its first move, and each further point is cheaper."""

    def __init__(self, choices: Mapping[str, Sequence[Move[T]]], convex: bool = True) -> None:
        self._start = {name: offered[0].setting for name, offered in choices.items()}
        # The hull weighs one layer against another. Moves of the whole model need none.
        through = _steps if convex else _every_step
        steps = sorted(
            ((*step, name) for name, offered in choices.items() for step in through(offered)),
            key=lambda step: step[0],
        )
        self._moves = [(name, new.setting) for _, _, new, name in steps]
        first = sum(offered[0].cost for offered in choices.values())
        savings = (new.cost - old.cost for _, old, new, _ in steps)
        self.costs = list(itertools.accumulate(savings, initial=first))
        harms = (max(new.error - old.error, 0) for _, old, new, _ in steps)
        self.errors = list(itertools.accumulate(harms, initial=0.0))
        self.top = len(steps)
        self._choices, self._convex = choices, convex

    def plan(self, point: int) -> Plan[T]:
        return self._start | dict(self._moves[:point])

    def error(self, plan: Plan[T]) -> float:
        """The estimated error of any plan. A setting that is not among the moves adds none."""
        return sum(
            next((c.error - offered[0].error for c in offered if c.setting == plan[name]), 0.0)
            for name, offered in self._choices.items()
        )

    def without(self, point: int) -> TradeoffCurve[T]:
        """The curve without the move that leads to this point, and its layer's bolder ones."""
        name = self._moves[point - 1][0]
        offered, setting = self._choices[name], self.plan(point - 1)[name]
        least = next(choice.cost for choice in offered if choice.setting == setting)
        left = [x for x in offered if x.cost >= least]
        return TradeoffCurve({**self._choices, name: left}, self._convex)

    def point_within_cost(self, cost: float) -> int | None:
        """The gentlest point that costs no more than this."""
        return next((point for point, found in enumerate(self.costs) if found <= cost), None)

    def point_within_error(self, error: float) -> int:
        """The boldest point whose estimated error is no more than this."""
        return bisect.bisect_right(self.errors, error) - 1
