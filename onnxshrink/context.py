"""What a pass may ask of the run that it is part of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import onnx_ir as ir

from onnxshrink.allocator import CLOSE_ENOUGH, Ladder, Plan, climb
from onnxshrink.arrays import Shapes
from onnxshrink.calibration.sensitivity import MAX_PROBES, sensitivities
from onnxshrink.contract import Outcome
from onnxshrink.data.samples import Samples
from onnxshrink.evaluation.bounds import risk_of_look
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.graph.edit import name_of
from onnxshrink.graph.layers import Layer, find_layers
from onnxshrink.graph.lowering import lower
from onnxshrink.job import Job
from onnxshrink.progress import OutOfTime, is_past
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.walk import Walk

T = TypeVar("T")

EXCLUDED, UNSEEN = "excluded", "the samples lack some classes"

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
    #: The share of the run's budget that the model may have used after this pass. None if the pass
    #: should take its default amount: the gate is off, or a later pass wins quality back.
    budget: float | None
    #: Set after a result has measured slower than the original: only shrink what is stored.
    keep_kernels: bool = False
    #: Whether the pass has let the budget decide anything.
    steered: bool = False
    #: The sensitivities that the pass has asked for, which go into the report.
    probed: dict[str, float] = field(default_factory=dict)
    #: What the pass has found out about its model, kept in case it is redone. See :meth:`once`.
    found: dict[str, Any] = field(default_factory=dict)
    _spent: float | None = None
    #: Of the models that have been measured. Several contexts may share them.
    scores: WeakKeyDictionary[ir.Model, Assessment] = field(default_factory=WeakKeyDictionary)

    def share(self, share: float) -> Context:
        """A context for a search of its own, that may use this share of the budget."""
        return replace(self, budget=self.budget and self.budget * share, _spent=None)

    def once(self, key: str, find: Callable[[], T]) -> T:
        """What ``find`` gives, without finding it again when the pass is redone on its model."""
        if key not in self.found:
            self.found[key] = find()
        found: T = self.found[key]
        return found

    def for_search(self) -> Context:
        """The context for a search that would remove what the samples do not use.

        Where they lack some classes, it is that of a run without data.
        """
        if self.job.fit is None or not self.job.unseen():
            return self
        return replace(self, job=replace(self.job, fit=None))

    def layers(self, model: ir.Model) -> tuple[list[Layer], dict[str, str]]:
        """The layers that a pass may change, and for each other layer why not."""
        layers, patterns = find_layers(model), self.job.settings.exclude
        barred = {x.weight for x in layers if any(matches(pattern, x) for pattern in patterns)}
        reasons = {layer.name: EXCLUDED for layer in layers if layer.weight in barred}
        return [layer for layer in layers if layer.name not in reasons], reasons

    def shapes(self, model: ir.Model) -> Shapes:
        """The shape of each tensor for the sample at which latency is taken."""
        self.job.keep_time()
        return observe_shapes(model, self.job.feed)

    def fit_samples(self, effort: float = 1.0) -> Samples | None:
        """Real samples to fit on, as many as a usual pass's time times ``effort`` allows."""
        if self.job.fit is None:
            return None
        return self.job.afford(self.job.fit.head(_FIT_MOST), effort * _FIT_WORK, _FIT_LEAST)

    def walk(self, model: ir.Model, reference: ir.Model | None, effort: float = 1.0) -> Walk | None:
        """Over the samples of :meth:`fit_samples`, if there are any."""
        self.job.keep_time()
        samples = self.fit_samples(effort)
        return Walk(model, reference, samples, self.job.settings.seed) if samples else None

    def sensitivities(self, model: ir.Model, layers: Sequence[Layer]) -> dict[str, float]:
        """The damage at the outputs per unit of relative squared error at each layer's output."""
        if not layers:
            return {}
        job = self.job
        work = 2 * _PROBE_WORK / min(len(layers), MAX_PROBES)
        samples = job.afford((job.fit or job.tune.samples).head(_PROBE_MOST), work, _PROBE_LEAST)
        found = sensitivities(job.probe_gate(model, samples), layers, job.settings.seed)
        self.probed |= found
        return found

    def score(self, model: ir.Model) -> Assessment:
        """Of a working model, on the samples kept for steering.

        Each model is measured once, so it must not be changed afterwards.
        """
        if (score := self.scores.get(model)) is None:
            self.job.keep_time()
            lowered = lower(model, self.job.settings.portable, packed=False)
            score = self.job.tune.measure(lowered, "Checking quality", risk_of_look(0))
            self.scores[model] = score
        return score

    def spent(self, model: ir.Model) -> float:
        """The share of the run's budget that a working model uses, by the upper bounds."""
        return self.score(model).share()

    def used(self, start: ir.Model, result: ir.Model) -> float:
        """The share that ``result`` uses of what was left of this pass's budget at ``start``."""
        assert self.budget is not None
        self.steered = True
        total = self.spent(result)
        if self._spent is None and total > self.budget:
            self._spent = self.spent(start)
        before = self._spent or 0.0
        return max(total - before, 0.0) / max(self.budget - before, _ALLOWANCE * self.budget, 1e-30)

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

        best: list[Outcome] = []

        def attempt(plan: Plan[T]) -> tuple[Outcome, float]:
            outcome = build(plan)
            if (used := self.used(start, outcome.model)) <= 1:
                best[:] = [outcome]
            return outcome, used

        def close_enough(outcome: Outcome) -> float:
            if not (fine and self.budget):
                return CLOSE_ENOUGH
            worst = self.score(outcome.model).worst(bounded=True)
            noise = worst.scale.share(worst.drop + worst.uncertainty) - worst.share(bounded=False)
            return min(max(1 - noise / self.budget, CLOSE_ENOUGH), _CLOSEST)

        first = ladder.rung_damaging(damage)
        try:
            found = climb(ladder, attempt, first, close_enough=close_enough)
        except OutOfTime:
            if not best:
                raise
            best[0].notes.append("The time limit cut the search short. More time may gain more.")
            return best[0]
        return found or build(ladder.plan(0))

    def out_of_time(self) -> bool:
        return is_past(self.job.deadline)
