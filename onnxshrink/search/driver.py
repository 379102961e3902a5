"""The search driver: it builds and measures a few plans along a pass's trade-off curve."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from onnxshrink.contract import Fallback, Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.search.tradeoff import Plan, TradeoffCurve
from onnxshrink.utils.progress import OutOfTime

CUT_SHORT = "The time limit cut the search short. More time may gain more."
_ATTEMPTS, _ATTEMPTS_ONCE_FOUND = 9, 5
#: A search ends at a plan that uses the first share of the budget; a fine one, up to the second.
_CLOSE_ENOUGH, _CLOSEST = 0.75, 0.9
_LITTLE = 0.25  # A plan that uses less of the budget than this is no place to stop.
_HOPELESS = 3.0  # A plan that is predicted to use this many budgets is not built.
_FALLBACK_SHARES = (0.5, 0.15)  # Fallbacks have these shares of a refused plan's estimated error.
_TARGET_AIM = 0.985  # Each correction goes a little past a target, so that it is not missed again.
_TARGET_NEAR = 0.1  # A plan may be this share under its target.


@dataclass(frozen=True)
class Moves[T]:
    """What a pass offers to a search."""

    curve: TradeoffCurve[T]
    build: Callable[[Plan[T]], Outcome]  #: Carries out a plan, on a copy of the model.
    first_guess: float = 0.06**2  #: The estimated error of the first plan to try.
    least_saving: float = 0.0  #: A plan that saves a smaller share of the cost is not worth trying.
    close_enough: float = _CLOSE_ENOUGH  #: A plan that uses this share of the budget ends a search.

    @staticmethod
    def none(unchanged: Outcome) -> Moves[Any]:
        return Moves(TradeoffCurve({}), lambda _: unchanged)

    def following(self, plan: Plan[Any]) -> Outcome:
        """The result of a plan, which a recipe records unless ``build`` has given it another."""
        outcome = self.build(plan)
        outcome.plan = plan if outcome.plan is None and outcome.steps is None else outcome.plan
        return outcome

    def at(self, point: int) -> Outcome:
        return self.following(self.curve.plan(point))


@dataclass
class Found:
    """The result of a search."""

    outcome: Outcome | None = None  #: None if no move is within the budget.
    error: float = 0.0  #: The estimated error of its plan.
    error_in_budget: float = 0.0  #: The estimated error that would use the whole budget.

    def fallbacks(self, moves: Moves[Any]) -> list[Fallback]:
        return gentler(lambda: moves, lambda: self.error)


class SearchedPass(Pass):
    """Base of the passes that offer moves. ``auto`` tries each installed one."""

    stage = Stage.STRUCTURE
    plans = True

    @abstractmethod
    def moves(self, model: ir.Model, context: Context) -> Moves[Any]:
        """What the pass could do to each layer of ``model``, which it must leave as it is."""

    def adapts(self) -> bool:
        return super().adapts() if self.amounts else self.plan is None

    def run(self, model: ir.Model, context: Context) -> Outcome:
        moves = self.moves(model, context)
        if self.plan is not None:
            self.check_plan(whole := moves.curve.plan(0))
            return moves.following(whole | self.plan)
        if context.budget is None:
            return moves.at(moves.curve.point_within_error(moves.first_guess))
        found = search(model, moves, context)
        if found.outcome is not None and self.stage is Stage.ADAPTIVE:
            # Gentler plans spare the earlier passes from being redone.
            found.outcome.fallbacks = [*found.fallbacks(moves), partial(moves.at, 0)]
        return found.outcome or moves.at(0)


def search[T](start: ir.Model, moves: Moves[T], context: Context, fine: bool = False) -> Found:
    """About the boldest plan within the context's budget, or the best so far at the time limit.

    The share of the budget that a plan uses is taken to grow in step with its estimated error,
    which corrects each next guess. A ``fine`` search goes as near to the budget as the noise of
    its measurements warrants.
    """
    curve, found = moves.curve, Found(error_in_budget=moves.first_guess)
    likely = moves.first_guess * max(context.job.task.leeway, 1) ** 2
    worthwhile = (1 - moves.least_saving) * curve.costs[0]
    least = curve.point_within_cost(worthwhile) if moves.least_saving else 1
    if least is None or (moves.least_saving and curve.errors[least] > _HOPELESS * likely):
        return found
    good, bad, point = least - 1, curve.top + 1, curve.point_within_error(moves.first_guess)
    spent, allowed = 0.0, _ATTEMPTS_ONCE_FOUND
    for count in range(1, _ATTEMPTS + 1):
        # One move whose estimate was far too low must not bar all that come after it.
        if good + 1 == bad < curve.top and spent < _LITTLE:
            curve, allowed = curve.without(bad), count + 2
            bad, point = curve.top + 1, (good + curve.top + 1) // 2
        if bad - good <= 1:
            break
        point = min(max(point, good + 1), bad - 1)
        try:
            outcome = moves.following(curve.plan(point))
            used = context.used(start, outcome.model)
        except OutOfTime:
            if found.outcome is None:
                raise
            found.outcome.notes.append(CUT_SHORT)
            break
        found.error_in_budget = curve.errors[point] / min(max(used, 0.1), 1e3)
        if used <= 1:
            found.outcome, found.error, good, spent = outcome, curve.errors[point], point, used
        else:
            bad = point
        close = _close_enough(outcome, context) if fine else moves.close_enough
        if close <= used <= 1 or (found.outcome and count >= allowed):
            break
        if moves.least_saving and curve.errors[least] > _HOPELESS * found.error_in_budget:
            break
        # After repeated misses, aim lower each time, so that some plan is found.
        aim = round((1 + close) / 2, 2) ** (1 if found.outcome else count)
        wanted = curve.errors[point] * min(max(aim / max(used, 1e-9), 1 / 16), 64)
        bracketed = found.outcome and bad <= curve.top
        if bracketed and not curve.errors[good] < wanted < curve.errors[bad]:
            wanted = math.sqrt(curve.errors[good] * curve.errors[bad])
        point = curve.point_within_error(wanted)
    return found


def _close_enough(outcome: Outcome, context: Context) -> float:
    """The share of the budget that lies within one standard error of all of it."""
    worst = context.score(outcome.model).worst(bounded=True)
    noise = worst.scale.share(worst.drop + worst.uncertainty) - worst.share(bounded=False)
    return min(max(1 - noise / (context.budget or 1), _CLOSE_ENOUGH), _CLOSEST)


def gentler[T](moves: Callable[[], Moves[T]], error: Callable[[], float]) -> list[Fallback]:
    """Fallbacks for a plan of this estimated error. Nothing is computed until one is needed."""

    def fallback(share: float) -> Outcome | None:
        offered = moves()
        point = offered.curve.point_within_error(share * error())
        return offered.at(point) if point and offered.curve.errors[point] < error() else None

    return [partial(fallback, share) for share in _FALLBACK_SHARES]


def reach[T](
    curve: TradeoffCurve[T], cost: float, target: float, attempt: Callable[[int], float]
) -> int:
    """Look for the gentlest point whose measured cost is within a target. Returns the last tried.

    Point 0 has been measured at ``cost``, and ``attempt`` builds and measures another.
    """
    point, tried = 0, {0}
    while len(tried) <= _ATTEMPTS_ONCE_FOUND and not (1 - _TARGET_NEAR) * target <= cost <= target:
        within = curve.point_within_cost(curve.costs[point] + _TARGET_AIM * target - cost)
        if (following := curve.top if within is None else within) in tried:
            break
        tried.add(point := following)
        cost = attempt(point)
    return point
