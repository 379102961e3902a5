"""What a pass may ask of the run that it is part of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import onnx_ir as ir

from onnxshrink.calibration.layerwise import LayerwiseCalibrator
from onnxshrink.calibration.sensitivity import MAX_PROBES, sensitivities
from onnxshrink.core.job import Job
from onnxshrink.data.samples import Samples
from onnxshrink.evaluation.bounds import risk_of_look
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.evaluation.gate import Gate
from onnxshrink.graph.edit import name_of
from onnxshrink.layers.layer import ORIGINAL_NAMES, Layer, find_layers
from onnxshrink.lowering.lower import lower
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Shapes
from onnxshrink.utils.progress import is_past

EXCLUDED, UNSEEN = "excluded", "the samples lack some classes"

_FIT_WORK, _FIT_LEAST, _FIT_MOST = 6e11, 64, 16384
_PROBE_WORK, _PROBE_LEAST, _PROBE_MOST = 2e12, 4, 256
#: What a pass may still spend, as a share of the limit, when earlier ones have used it all.
_ALLOWANCE = 0.1


def _names(layer: Layer) -> tuple[str, ...]:
    outputs = layer.node.outputs[0], layer.output
    return layer.name, name_of(layer.weight), *map(name_of, outputs)


def remember_names(model: ir.Model) -> None:
    """Keep the names that users see in their file, which folding and splitting replace."""
    for layer in find_layers(model):
        ORIGINAL_NAMES.set(layer.weight, (*ORIGINAL_NAMES.get(layer.weight), *_names(layer)))


def matches(pattern: str, layer: Layer) -> bool:
    """Whether an ``exclude`` pattern names the layer, its weight or its output."""
    names = *_names(layer), *ORIGINAL_NAMES.get(layer.weight)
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
    used_budget: bool = False
    #: The sensitivities that the pass has asked for, which go into the report.
    probed: dict[str, float] = field(default_factory=dict)
    #: What the pass has found out about its model, kept in case it is redone. See :meth:`once`.
    found: dict[str, Any] = field(default_factory=dict)
    _spent: float | None = None
    #: The scores of the models that have been measured. Several contexts may share them.
    scores: WeakKeyDictionary[ir.Model, Assessment] = field(default_factory=WeakKeyDictionary)

    def share(self, share: float) -> Context:
        """A context for a search of its own, that may use this share of the budget."""
        return replace(self, budget=self.budget and self.budget * share, found={}, _spent=None)

    def once[T](self, key: str, find: Callable[[], T]) -> T:
        """What ``find`` gives, without finding it again when the pass is redone on its model."""
        if key not in self.found:
            self.found[key] = find()
        found: T = self.found[key]
        return found

    def for_search(self) -> Context:
        """The context for a search that would remove what the samples do not use.

        Where they lack some classes, it is that of a run without data.
        """
        if self.job.calibration is None or not self.job.unseen():
            return self
        return replace(self, job=replace(self.job, calibration=None))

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

    def calibration_samples(self, effort: float = 1.0) -> Samples | None:
        """Real samples to fit on, as many as a usual pass's time times ``effort`` allows."""
        if self.job.calibration is None:
            return None
        return self.job.afford(self.job.calibration.head(_FIT_MOST), effort * _FIT_WORK, _FIT_LEAST)

    def calibrator(
        self, model: ir.Model, reference: ir.Model | None, effort: float = 1.0
    ) -> LayerwiseCalibrator | None:
        """A calibrator over :meth:`calibration_samples`, or None without data."""
        self.job.keep_time()
        samples = self.calibration_samples(effort)
        return (
            LayerwiseCalibrator(model, reference, samples, self.job.settings.seed)
            if samples
            else None
        )

    def probe_gate(
        self, model: ir.Model, probes: int, effort: float = 1.0, held_out: bool = False
    ) -> Gate:
        """Measures changed copies of ``model``, on as many samples as this many probes can afford.

        Probes that refit a layer need samples that are ``held_out`` from that fit.
        """
        job, samples = self.job, (self.job.calibration or self.job.validation.samples)
        if held_out:
            samples = replace(job.validation.samples, tokens=samples.tokens)
        samples = samples.head(2 * _PROBE_MOST if held_out else _PROBE_MOST)
        samples = job.afford(samples, effort * _PROBE_WORK / min(probes, MAX_PROBES), _PROBE_LEAST)
        gain = job.validation.state_gain() if job.task.links else 1.0
        return Gate(model, job.task.for_probes(gain), samples, job.track, shown=False)

    def sensitivities(self, model: ir.Model, layers: Sequence[Layer]) -> dict[str, float]:
        """The estimated error at the outputs per relative squared error at each layer's output."""
        if not layers:
            return {}
        found = sensitivities(self.probe_gate(model, len(layers)), layers, self.job.settings.seed)
        self.probed |= found
        return found

    def score(self, model: ir.Model) -> Assessment:
        """The scores of a working model on the validation split.

        Each model is measured once, so it must not be changed afterwards.
        """
        if (score := self.scores.get(model)) is None:
            self.job.keep_time()
            lowered = lower(model, self.job.backend, packed=False)
            score = self.job.validation.measure(lowered, "Checking quality", risk_of_look(0))
            self.scores[model] = score
        return score

    def spent(self, model: ir.Model) -> float:
        """The share of the run's budget that a working model uses, by the upper bounds."""
        return self.score(model).share()

    def used(self, start: ir.Model, result: ir.Model) -> float:
        """The share that ``result`` uses of what was left of this pass's budget at ``start``."""
        assert self.budget is not None
        self.used_budget = True
        total = self.spent(result)
        if self._spent is None and total > self.budget:
            self._spent = self.spent(start)
        before = self._spent or 0.0
        return max(total - before, 0.0) / max(self.budget - before, _ALLOWANCE * self.budget, 1e-30)

    def out_of_time(self) -> bool:
        return is_past(self.job.deadline)
