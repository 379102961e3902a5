"""Widths and ranks on one trade-off curve.

One calibration run gives both the order in which channels go and each layer's spectrum. What a move
saves depends on the others, since a layer's cost is the product of its inputs and outputs. So the
curve is built a small step at a time, and the moves' costs are worked out again after each.
"""

from collections import defaultdict

import numpy as np

from onnxshrink.channels.groups import Group
from onnxshrink.contract import Outcome
from onnxshrink.core.context import Context
from onnxshrink.layers import cost
from onnxshrink.layers.layer import Kind
from onnxshrink.search.cost_table import CostTable
from onnxshrink.search.driver import Moves
from onnxshrink.search.tradeoff import ALL, Move, Plan, TradeoffCurve

from ..prune import EFFORT, Prune, PruningAnalysis, options
from ..svd import FactorizableWeight, RankProbes, Svd, cheaper, find_targets

#: Units kept by each group, and the rank of each layer, 0 if it is whole. Keys tell them apart.
type Shape = Plan[int]

_WIDTH, _RANK = "width ", "rank "
_STEP, _MOST_STEPS = 0.03, 150  # A step saves this share of the cost.
_MOST_OPTIONS = 32
_RUIN = 1.0  # The curve ends where the estimated error is as large as the outputs.
_LEAST_SHARE = 0.003  # A layer with a smaller share of the cost is not worth a split.


class SearchSpace:
    """Every way to thin a float model, from the gentlest to the boldest."""

    def __init__(self, draft: Outcome, costs: CostTable, context: Context) -> None:
        self._draft, self._costs, self._context = draft, costs, context
        unreached = context.job.unreached(draft.model)
        self._targets = {
            name: target
            for name, target in find_targets(draft.model, context)[0].items()
            if self._worth_splitting(name, target)
            and not any(layer.name in unreached for layer in target.readers)
        }
        calibrator = RankProbes(draft.model, self._targets, context, EFFORT)
        self._analysis = analysis = PruningAnalysis.of(draft.model, context)
        rankings, self._prune = Prune().ranked(analysis, context.share(1), True, calibrator)
        calibrator.catch_up()
        self._groups = {_WIDTH + group.name: group for group in analysis.groups}
        self._errors = {
            _WIDTH + name: {count: rankings[name].error(count) for count in _few(counts)}
            for name, counts in options(analysis, cost.ALIGNMENT, branches=True).items()
        }
        for name, target in self._targets.items():
            lost = calibrator.errors[name]
            ranks = _few([0, *cheaper(target)[::-1]])
            self._errors[_RANK + name] = {r: float(lost[r]) if r else 0.0 for r in ranks}
        self._layers = {layer.name: layer for layer in context.layers(draft.model)[0]}
        self._taps: defaultdict[str, list[tuple[str, bool, float]]] = defaultdict(list)
        self._touched = {_RANK + name: {name} for name in self._targets}
        for key, group in self._groups.items():
            self._touched[key] = {tap.layer.name for tap in (*group.writers, *group.readers)}
            for writes, taps in ((True, group.writers), (False, group.readers)):
                for tap in taps:
                    self._taps[tap.layer.name].append((key, writes, tap.share))

    def moves(self) -> Moves[Shape]:
        return Moves(TradeoffCurve({ALL: self._points()}), self._build)

    def _worth_splitting(self, name: str, target: FactorizableWeight) -> bool:
        slower = target.stored_only or target.layer.kind is Kind.EMBEDDING
        if slower and self._context.job.settings.goal == "speed":
            return False
        price = self._costs.products.get(name, 0.0)
        return bool(cheaper(target)) and price > _LEAST_SHARE * self._costs.total

    def _layer_price(self, name: str, shape: Shape) -> float:
        sides = [1.0, 1.0]  # The shares that are left of its inputs and outputs.
        for key, writes, share in self._taps[name]:
            sides[writes] -= share * (1 - shape[key] / self._groups[key].size)
        costs, layer = self._costs, self._layers[name]
        work, extra = min(sides) if layer.depthwise else sides[0] * sides[1], 0.0
        if (width := shape.get(_RANK + name)) and work:
            inputs, outputs = self._targets[name].sides
            work = width * (inputs * sides[0] + outputs * sides[1]) / (inputs * outputs)
            extra = costs.node + costs.outputs.get(name, 0.0) * width / outputs
            extra += 2 * costs.element * width * cost.positions(layer, self._analysis.shapes)
        return (
            costs.products.get(name, 0.0) * work + costs.outputs.get(name, 0.0) * sides[1] + extra
        )

    def _between(self, key: str, shape: Shape) -> float:
        group: Group | None = self._groups.get(key)
        return self._costs.element * group.elements * shape[key] / group.size if group else 0.0

    def _price(self, shape: Shape) -> float:
        layers = sum(self._layer_price(name, shape) for name in self._layers)
        return layers + sum(self._between(key, shape) for key in self._groups)

    def _choices(self, key: str, shape: Shape) -> list[Move[int]]:
        """The present setting and the bolder ones, priced with all others as they are."""
        present, options, found = shape[key], list(self._errors[key]), []
        for shape[key] in options[options.index(present) :]:
            price = sum(self._layer_price(name, shape) for name in self._touched[key])
            price += self._between(key, shape)
            found.append(Move(shape[key], price, self._errors[key][shape[key]]))
        shape[key] = present
        return found

    def _points(self) -> list[Move[Shape]]:
        shape = {key: next(iter(options)) for key, options in self._errors.items()}
        fixed = max(self._costs.total - self._price(shape), 0.0)
        points = [Move(shape, fixed + self._price(shape), 0.0)]
        while points[-1].error < _RUIN and len(points) < _MOST_STEPS:
            curve = TradeoffCurve({key: self._choices(key, shape) for key in shape})
            if not curve.top:
                break
            shape = curve.plan(
                curve.point_within_cost(curve.costs[0] - _STEP * points[-1].cost) or curve.top
            )
            error = sum(self._errors[key][setting] for key, setting in shape.items())
            points.append(Move(shape, fixed + self._price(shape), error))
        return points

    def _build(self, plan: Plan[Shape]) -> Outcome:
        """The draft, pruned and then split."""
        shape, draft, context = plan[ALL], self._draft, self._context
        widths = {group.name: shape[key] for key, group in self._groups.items()}
        if any(shape[key] < group.size for key, group in self._groups.items()):
            draft = draft.then(Prune(), self._prune(widths))
        left = find_targets(draft.model, context)[0]
        splits: dict[str, int | str] = {
            name: width
            for name in self._targets
            if (width := shape[_RANK + name]) and name in left and width in cheaper(left[name])
        }
        if splits:
            step = Svd().following(splits)
            draft = draft.then(step, step.run(draft.model, context))
        return draft


def _few(options: list[int]) -> list[int]:
    """Thin out a long list in geometric steps. The first option and the last two stay."""
    if len(options) <= _MOST_OPTIONS:
        return options
    places = len(options) - np.geomspace(len(options), 1, _MOST_OPTIONS).round().astype(int)
    return [options[place] for place in sorted({*places.tolist(), len(options) - 2})]
