"""What a pass may ask of the run that it is part of."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TypeVar
from weakref import WeakKeyDictionary

import onnx_ir as ir

from onnxshrink.allocator import CLOSE_ENOUGH, Ladder, Plan, climb
from onnxshrink.arrays import Shapes
from onnxshrink.contract import Outcome
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import name_of
from onnxshrink.graph.layers import Layer, find_layers
from onnxshrink.graph.lowering import lower
from onnxshrink.job import Job
from onnxshrink.metrics.base import Score
from onnxshrink.runtime.sensitivity import MAX_PROBES, sensitivities
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.walk import Walk

T = TypeVar("T")

EXCLUDED = "excluded"

_FIT_WORK, _FIT_LEAST, _FIT_MOST = 6e11, 64, 16384
_PROBE_WORK, _PROBE_LEAST, _PROBE_MOST = 1e12, 4, 256
#: What a pass may still spend, as a share of the limit, when earlier ones have used it all.
_ALLOWANCE = 0.1
_CLOSEST = 0.9


def _names(layer: Layer) -> tuple[str, ...]:
    outputs = layer.node.outputs[0], layer.output
    return layer.name, name_of(layer.weight), *map(name_of, outputs)


def remember_names(model: ir.Model) -> None:
    """Keep the names that users see in their file, which folding and splitting replace."""
    for layer in find_layers(model):
        layer.weight.meta["names"] = (*layer.weight.meta.get("names", ()), *_names(layer))


def matches(pattern: str, layer: Layer) -> bool:
    """Whether an ``exclude`` pattern names the layer, its weight or its output."""
    names = *_names(layer), *layer.weight.meta.get("names", ())
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


@dataclass
class Context:
    job: Job
    #: The drop, against the original, that the model may show after this pass. None if the pass
    #: should take its default amount: the gate is off, or a later pass wins quality back.
    budget: float | None
    #: Set after a result has measured slower than the original: only shrink what is stored.
    keep_kernels: bool = False
    #: Whether the pass has let the budget decide anything.
    steered: bool = False
    #: Whether to allow for the errors of an estimate, where a search will use all of the budget.
    wary: bool = False
    #: The sensitivities that the pass has asked for, which go into the report.
    probed: dict[str, float] = field(default_factory=dict)
    _spent: float | None = None
    _scores: WeakKeyDictionary[ir.Model, Score] = field(default_factory=WeakKeyDictionary)

    def share(self, share: float) -> Context:
        """A context for a search of its own, that may do this share of the damage."""
        budget = self.budget and self.budget * share ** (1 / self.job.metric.power)
        return replace(self, budget=budget, _spent=None)

    def layers(self, model: ir.Model) -> tuple[list[Layer], dict[str, str]]:
        """The layers that a pass may change, and for each other layer why not."""
        layers, patterns = find_layers(model), self.job.settings.exclude
        barred = {x.weight for x in layers if any(matches(pattern, x) for pattern in patterns)}
        reasons = {layer.name: EXCLUDED for layer in layers if layer.weight in barred}
        return [layer for layer in layers if layer.name not in reasons], reasons

    def shapes(self, model: ir.Model) -> Shapes:
        """The shape of each tensor for the sample at which latency is taken."""
        return observe_shapes(model, self.job.feed)

    def fit_samples(self, effort: float = 1.0) -> Samples | None:
        """Real samples to fit on, as many as a usual pass's time times ``effort`` allows."""
        if self.job.fit is None:
            return None
        return self.job.afford(self.job.fit.head(_FIT_MOST), effort * _FIT_WORK, _FIT_LEAST)

    def walk(self, model: ir.Model, reference: ir.Model | None, effort: float = 1.0) -> Walk | None:
        """Over the samples of :meth:`fit_samples`, if there are any."""
        samples = self.fit_samples(effort)
        return Walk(model, reference, samples, self.job.settings.seed) if samples else None

    def sensitivities(self, model: ir.Model, layers: Sequence[Layer]) -> dict[str, float]:
        """The damage at the outputs per unit of relative squared error at each layer's output."""
        if not layers:
            return {}
        job = self.job
        work = 2 * _PROBE_WORK / min(len(layers), MAX_PROBES)
        samples = job.afford((job.fit or job.tune.samples).head(_PROBE_MOST), work, _PROBE_LEAST)
        found = sensitivities(model, layers, samples, job.settings.seed, job.track)
        self.probed |= found
        return found

    def score(self, model: ir.Model) -> Score:
        """Of a working model, on the samples kept for steering.

        Each model is measured once, so it must not be changed afterwards.
        """
        if (score := self._scores.get(model)) is None:
            lowered = lower(model, self.job.settings.portable, packed=False)
            score = self._scores[model] = self.job.tune.measure(lowered, "Checking quality")
        return score

    def drop(self, model: ir.Model) -> float:
        """A cautious figure for the drop of a working model."""
        score = self.score(model)
        return max(score.cautious + self.wary * score.doubt, 0.0)

    def used(self, start: ir.Model, result: ir.Model) -> float:
        """The share of the budget that ``result`` uses, of what was left for it at ``start``."""
        assert self.budget is not None
        self.steered = True
        power, drop = self.job.metric.power, self.drop(result)
        if self._spent is None and drop > self.budget:
            self._spent = self.drop(start)
        spent = (self._spent or 0.0) ** power
        left = max(self.budget**power - spent, _ALLOWANCE * self.budget**power, 1e-30)
        return float(max(drop**power - spent, 0.0) / left)

    def search(
        self,
        start: ir.Model,
        ladder: Ladder[T],
        build: Callable[[Plan[T]], Outcome],
        damage: float,
        fine: bool = False,
    ) -> Outcome:
        """Build about the boldest plan within budget. ``damage`` is the first guess at it.

        A ``fine`` search goes as near to the budget as the noise of its measurements warrants.
        """

        def attempt(plan: Plan[T]) -> tuple[Outcome, float]:
            outcome = build(plan)
            return outcome, self.used(start, outcome.model)

        def close_enough(outcome: Outcome) -> float:
            if not (fine and self.budget):
                return CLOSE_ENOUGH
            noise = self.job.metric.power * self.score(outcome.model).uncertainty / self.budget
            return min(max(1 - noise, CLOSE_ENOUGH), _CLOSEST)

        first = ladder.rung_damaging(damage)
        found = climb(ladder, attempt, first, self.out_of_time, close_enough)
        outcome = found or build(ladder.plan(0))
        if self.out_of_time():
            outcome.notes.append("The time limit cut the search short.")
        return outcome

    def out_of_time(self) -> bool:
        return time.monotonic() > self.job.deadline
