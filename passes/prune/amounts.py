"""Choosing widths. A plan gives each group the number of units that it keeps."""

import bisect

from onnxshrink.channels.groups import Group
from onnxshrink.contract import Choices
from onnxshrink.core.context import Context
from onnxshrink.layers import cost
from onnxshrink.search.tradeoff import ALL, Move, Plan, TradeoffCurve
from onnxshrink.utils.errors import UsageError

from .analysis import PruningAnalysis
from .scores import Rankings

_EVEN_STEPS = 50
_ELEMENT = 8  # Writing and reading an element of an activation, in multiplies.
_NEAR = 0.05  # How far the share that is kept may be from the one asked for without a note.


def _counts(group: Group, align: int) -> list[int]:
    """The numbers of units that a group may keep, from all to the fewest."""
    step = group.step(align) if group.size * group.unit_width >= 2 * align else 1
    return [group.size, *reversed(range(step, group.size, step))]


def _kept_share(analysis: PruningAnalysis, plan: Plan[int]) -> float:
    kept = sum(plan[group.name] * group.unit_width for group in analysis.groups)
    return kept / sum(group.size * group.unit_width for group in analysis.groups)


def even(analysis: PruningAnalysis, keep: float, align: int) -> Plan[int]:
    """The same share of each group, as nearly as its steps allow."""

    def nearest(group: Group) -> int:
        return min(_counts(group, align), key=lambda count: abs(count - keep * group.size))

    return {group.name: nearest(group) for group in analysis.groups}


def even_curve(analysis: PruningAnalysis, rankings: Rankings, align: int) -> TradeoffCurve[float]:
    """The curve on which all groups keep the same share of their units."""
    choices = []
    for step in range(_EVEN_STEPS, 0, -1):
        plan = even(analysis, keep := step / _EVEN_STEPS, align)
        error = sum(rankings[name].error(count) for name, count in plan.items())
        choices.append(Move(keep, _kept_share(analysis, plan), error))
    return TradeoffCurve({ALL: choices})


def _price(group: Group, analysis: PruningAnalysis, context: Context) -> float:
    """What the whole group costs, in the terms of the run's goal."""
    taps = group.writers + group.readers
    if context.job.settings.goal == "size":
        return sum(tap.share * tap.layer.layout.size for tap in taps)
    products = sum(t.share * (cost.float_time(t.layer, analysis.shapes) - cost.NODE) for t in taps)
    return products + _ELEMENT * group.elements


def options(analysis: PruningAnalysis, align: int, branches: bool) -> dict[str, list[int]]:
    """For each group, the numbers of units that it may keep. 0 takes its branch away."""
    ends = analysis.branch_ends() if branches else {}
    return {
        group.name: _counts(group, align) + ([0] if group.name in ends else [])
        for group in analysis.groups
    }


def planned(analysis: PruningAnalysis, plan: Choices) -> Plan[int]:
    """A recipe's counts, checked, for all groups."""
    counts, ends = {}, analysis.branch_ends()
    for group in analysis.groups:
        count, step = plan.get(group.name, group.size), group.step(1)
        least = 0 if group.name in ends else step
        if count != group.size and count not in range(least, group.size, step):
            raise UsageError(
                f"prune cannot keep {count!r} units of {group.name!r}, as the recipe says. Give a "
                f"number from {least} to {group.size}, in steps of {step}."
            )
        counts[group.name] = int(count)
    return counts


def curve(
    analysis: PruningAnalysis, rankings: Rankings, context: Context, align: int, branches: bool
) -> TradeoffCurve[int]:
    counts, choices = options(analysis, align, branches), {}
    for group in analysis.groups:
        each, ranking = _price(group, analysis, context) / group.size, rankings[group.name]
        choices[group.name] = [Move(n, n * each, ranking.error(n)) for n in counts[group.name]]
    return TradeoffCurve(choices)


def keeping(analysis: PruningAnalysis, curve: TradeoffCurve[int], keep: float) -> Plan[int]:
    """The gentlest plan that keeps no more than this share of the channels, or the boldest."""

    def enough(point: int) -> bool:
        return _kept_share(analysis, curve.plan(point)) <= keep

    return curve.plan(bisect.bisect_left(range(curve.top), True, key=enough))


def remarks(analysis: PruningAnalysis, plan: Plan[int], keep: float) -> list[str]:
    if abs((kept := _kept_share(analysis, plan)) - keep) <= _NEAR:
        return []
    return [f"prune kept {kept:.2f} of the channels: widths move in steps, too coarse for {keep}."]
