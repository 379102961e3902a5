"""A calibrator that also estimates the error of each rank of the layers that it passes.

A spectrum tells the error inside a layer. What that does to the outputs is found by really
splitting the layer once. Noise would be a poor stand-in: a few outlying tokens may hold most of a
layer's variance, and yet matter no more than any other.
"""

import math

import onnx_ir as ir

from onnxshrink.calibration.layerwise import LayerwiseCalibrator
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, remove_unused
from onnxshrink.layers.layer import Layer, layers_by_name
from onnxshrink.solve.moments import Moments
from onnxshrink.utils.arrays import Array

from . import ranks
from .weight import Evidence, FactorizableWeight

_PROBED_RANK = 0.5  # A probe keeps this share of the largest rank that saves weights.
_PROBE_EFFORT = 0.25  # These probes come on top of those for pruning, and rank less that matters.
_TELLING = 1e-4  # The share of a layer's variance that a probe should lose at least.


class RankProbes(LayerwiseCalibrator):
    """Probes all of ``targets``, also those whose moments its other user never asks for."""

    def __init__(
        self,
        model: ir.Model,
        targets: dict[str, FactorizableWeight],
        context: Context,
        effort: float,
    ) -> None:
        samples = context.calibration_samples(effort)
        assert samples is not None
        super().__init__(model, None, samples, context.job.settings.seed)
        self._order = {node: place for place, node in enumerate(model.graph.all_nodes())}
        self._waiting, self._whole, self._context = dict(targets), model, context
        self._gate = context.probe_gate(model, max(len(targets), 1), _PROBE_EFFORT, held_out=True)
        #: By target, the estimated error at the outputs for each rank.
        self.errors: dict[str, Array] = {}

    def moments(self, layer: Layer, kept: Array | None = None) -> Moments | None:
        target = self._waiting.pop(layer.name, None)
        self.catch_up(self._order[layer.node])
        moments = super().moments(layer, kept)
        if target is not None:
            self._weigh(layer.name, target, moments)
        return moments

    def catch_up(self, place: float = math.inf) -> None:
        """Probe the targets that come before this place in the graph."""
        due = [name for name, t in self._waiting.items() if self._order[t.layer.node] < place]
        for name in self._context.job.track(due, "Measuring spectra") if due else ():
            if (target := self._waiting.pop(name, None)) is not None:
                self._weigh(name, target, target.observe(self._whole, self))

    def _weigh(self, name: str, target: FactorizableWeight, evidence: Evidence) -> None:
        lost, cheaper = target.spectrum(evidence)[::-1].cumsum()[::-1], ranks.cheaper(target)
        deep = (r for r in cheaper if r <= _PROBED_RANK * cheaper[-1] and lost[r] >= _TELLING)
        rank, model = max(deep, default=cheaper[0]), self._whole.clone()
        twins = layers_by_name(model)
        twin = FactorizableWeight([twins[layer.name] for layer in target.readers], target.spatial)
        twin.split(Editor(model), rank, evidence)
        remove_unused(model)
        sensitivity = self._gate.estimated_error(model) / max(float(lost[rank]), 1e-12)
        self._context.probed[name] = sensitivity
        self.errors[name] = sensitivity * lost
