"""Widths and ranks on one ladder.

One walk gives both the order in which channels go and each layer's spectrum. What one choice saves
depends on the others, since a layer's cost is a product of its sides. So the allocator is asked
for a small step at a time, and the choices are priced again after each.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

import numpy as np

from onnxshrink.allocator import Choice, Ladder, Plan
from onnxshrink.context import Context
from onnxshrink.contract import Outcome
from onnxshrink.graph import cost
from onnxshrink.graph.channels.groups import Group
from onnxshrink.graph.layers import Kind

from ..prune import Prune, amounts
from ..prune.probe import calibrate
from ..prune.rebuild import rebuild
from ..prune.scores import rank
from ..prune.site import Site
from ..svd import Svd, ranks
from ..svd.target import Target, find_targets
from .prices import Prices
from .shared_walk import SharedWalk

#: Units kept by each group, and the rank of each layer, 0 if it is whole. Keys tell them apart.
Shape: TypeAlias = Plan[int]

ALL = "all"
_WIDTH, _RANK = "width ", "rank "
_STEP, _MOST_STEPS = 0.03, 150  # A step saves this share of the cost.
_MOST_OPTIONS = 32
_RUIN = 1.0  # Damage: errors as large as the outputs.
_LEAST_SHARE = 0.003  # Of the cost. A cheaper layer is not worth a split.


class Offers:
    """Every way to thin a float model, from the gentlest to the boldest."""

    def __init__(self, draft: Outcome, prices: Prices, context: Context) -> None:
        self._draft, self._prices, self._context = draft, prices, context
        self._site = site = Site.survey(draft.model, context)
        unreached = context.job.unreached(draft.model)
        self._targets = {
            name: target
            for name, target in find_targets(draft.model, context)[0].items()
            if self._worth_splitting(name, target)
            and not any(layer.name in unreached for layer in target.readers)
        }
        walk = SharedWalk(site, self._targets, context)
        self._rankings = calibrate(site, rank(site, "error", context, walk), context)
        walk.catch_up()
        self._groups = {_WIDTH + group.name: group for group in site.groups}
        self._damage: dict[str, dict[int, float]] = {}
        for name, counts in amounts.options(site, cost.ALIGNMENT, branches=True).items():
            self._damage[_WIDTH + name] = {n: self._rankings[name].damage(n) for n in _few(counts)}
        for name, target in self._targets.items():
            lost = walk.damages[name]
            options = _few([0, *ranks.cheaper(target)[::-1]])
            self._damage[_RANK + name] = {r: float(lost[r]) if r else 0.0 for r in options}
        self._layers = {layer.name: layer for layer in context.layers(draft.model)[0]}
        self._taps: defaultdict[str, list[tuple[str, bool, float]]] = defaultdict(list)
        self._touched = {_RANK + name: {name} for name in self._targets}
        for key, group in self._groups.items():
            self._touched[key] = {tap.layer.name for tap in (*group.writers, *group.readers)}
            for writes, taps in ((True, group.writers), (False, group.readers)):
                for tap in taps:
                    self._taps[tap.layer.name].append((key, writes, tap.share))
        self.ladder: Ladder[Shape] = Ladder({ALL: self._rungs()})

    def _worth_splitting(self, name: str, target: Target) -> bool:
        slower = target.stored_only or target.layer.kind is Kind.EMBEDDING
        if slower and self._context.job.settings.goal == "speed":
            return False
        price = self._prices.products.get(name, 0.0)
        return bool(ranks.cheaper(target)) and price > _LEAST_SHARE * self._prices.total

    def _layer_price(self, name: str, shape: Shape) -> float:
        sides = [1.0, 1.0]  # The shares that are left of its inputs and outputs.
        for key, writes, share in self._taps[name]:
            sides[writes] -= share * (1 - shape[key] / self._groups[key].size)
        prices, layer = self._prices, self._layers[name]
        work, extra = min(sides) if layer.depthwise else sides[0] * sides[1], 0.0
        if (width := shape.get(_RANK + name)) and work:
            inputs, outputs = self._targets[name].sides
            work = width * (inputs * sides[0] + outputs * sides[1]) / (inputs * outputs)
            extra = prices.node + prices.outputs.get(name, 0.0) * width / outputs
            extra += 2 * prices.element * width * cost.positions(layer, self._site.shapes)
        return (
            prices.products.get(name, 0.0) * work + prices.outputs.get(name, 0.0) * sides[1] + extra
        )

    def _between(self, key: str, shape: Shape) -> float:
        group: Group | None = self._groups.get(key)
        return self._prices.element * group.elements * shape[key] / group.size if group else 0.0

    def _price(self, shape: Shape) -> float:
        layers = sum(self._layer_price(name, shape) for name in self._layers)
        return layers + sum(self._between(key, shape) for key in self._groups)

    def _choices(self, key: str, shape: Shape) -> list[Choice[int]]:
        """The present setting and the bolder ones, priced with all others as they are."""
        present, options, found = shape[key], list(self._damage[key]), []
        for shape[key] in options[options.index(present) :]:
            price = sum(self._layer_price(name, shape) for name in self._touched[key])
            price += self._between(key, shape)
            found.append(Choice(shape[key], price, self._damage[key][shape[key]]))
        shape[key] = present
        return found

    def _rungs(self) -> list[Choice[Shape]]:
        shape = {key: next(iter(options)) for key, options in self._damage.items()}
        fixed = max(self._prices.total - self._price(shape), 0.0)
        rungs = [Choice(shape, fixed + self._price(shape), 0.0)]
        while rungs[-1].damage < _RUIN and len(rungs) < _MOST_STEPS:
            ladder = Ladder({key: self._choices(key, shape) for key in shape})
            if not ladder.top:
                break
            shape = ladder.plan(
                ladder.rung_costing(ladder.costs[0] - _STEP * rungs[-1].cost) or ladder.top
            )
            damage = sum(self._damage[key][setting] for key, setting in shape.items())
            rungs.append(Choice(shape, fixed + self._price(shape), damage))
        return rungs

    def build(self, plan: Plan[Shape]) -> Outcome:
        """The draft, pruned and then split."""
        shape, draft, context = plan[ALL], self._draft, self._context
        widths = {group.name: shape[key] for key, group in self._groups.items()}
        if any(shape[key] < group.size for key, group in self._groups.items()):
            draft = draft.then(Prune(), rebuild(self._site, self._rankings, context, True, widths))
        left = find_targets(draft.model, context)[0]
        splits: dict[str, int | str] = {
            name: width
            for name in self._targets
            if (width := shape[_RANK + name])
            and name in left
            and width in ranks.cheaper(left[name])
        }
        if splits:
            step = Svd().following(splits)
            draft = draft.then(step, step.run(draft.model, context))
        return draft


def _few(options: list[int]) -> list[int]:
    """Evenly in proportion, where there are many. The first and the last two stay."""
    if len(options) <= _MOST_OPTIONS:
        return options
    places = len(options) - np.geomspace(len(options), 1, _MOST_OPTIONS).round().astype(int)
    return [options[place] for place in sorted({*places.tolist(), len(options) - 2})]
