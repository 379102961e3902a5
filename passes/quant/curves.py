"""The trade-off curves of ``quant``: one over kernels, and one over bits."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxshrink.graph.edit import name_of
from onnxshrink.layers import cost
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.lowering.packing import coded_bits
from onnxshrink.search.tradeoff import Move, Plan, TradeoffCurve
from onnxshrink.solve.scales import Format, fit_int_grid

from .analysis import QuantAnalysis
from .modes import Candidate, LayerQuantConfig, Mode
from .noise import NoiseModel

_HALF_NOISE = 2.0**-21 / 12
#: What saving all bytes is worth against saving all time. Float storage is the last resort.
_SIZE_WEIGHT = {"speed": 4.0, "size": 40.0}
_CODED_BITS = [bits / 4 for bits in range(26, 5, -1)]
_GLANCE = 1 << 15  # The weights on which a width is tried.
_LEAST_PACKED = 4096  # Fewer weights do not pay for the operators that unpack them.


class Curves:
    def __init__(self, analysis: QuantAnalysis) -> None:
        self._analysis = analysis

    @cached_property
    def _sensitivity(self) -> dict[str, float]:
        analysis = self._analysis
        found = analysis.context.sensitivities(
            analysis.model, analysis.context.layers(analysis.model)[0]
        )
        return {c.lead.name: sum(found[x.name] for x in c.readers) for c in analysis.candidates}

    def kernels(self, integers: bool = False) -> TradeoffCurve[LayerQuantConfig]:
        """All plans from float to the boldest, by estimated error against time and bytes saved.

        With ``integers`` they start from integer storage, and only the kernels vary.
        """
        analysis, shapes = self._analysis, self._analysis.shapes
        job = analysis.context.job
        if not analysis.activation_stats:  # Without data, only to rank the layers.
            analysis.stats(job.validation.samples)
        layers, _ = analysis.context.layers(analysis.model)
        total_time = sum(cost.float_time(layer, shapes) for layer in layers)
        total_size = sum(candidate.lead.layout.size for candidate in analysis.candidates)

        def choice(candidate: Candidate, config: LayerQuantConfig) -> Move[LayerQuantConfig]:
            mode = config.mode
            gain = sum(
                max(cost.float_time(x, shapes) - cost.integer_time(x, shapes), cost.NODE)
                for x in (candidate.integer_readers if mode in candidate.modes else [])
            ) * (0.98 if mode is Mode.DYNAMIC else 1.0)
            saved = candidate.lead.layout.size * {Mode.FLOAT: 0.0, Mode.HALF: 0.5}.get(mode, 0.75)
            saved *= 0 if candidate.gridded else _SIZE_WEIGHT[job.settings.goal]
            error = self._noise(candidate.lead, mode) * self._sensitivity[candidate.lead.name]
            return Move(config, -gain / total_time - saved / total_size, error)

        choices, stored = {}, analysis.stored()
        for candidate in analysis.candidates:
            offered, name = analysis.offered(candidate)[::-1], candidate.lead.name
            offered = offered[offered.index(stored[name]) :] if integers else offered
            choices[name] = [choice(candidate, config) for config in offered]
        return TradeoffCurve(choices)

    def _noise(self, layer: Layer, mode: Mode) -> float:
        """The relative squared error that a mode adds to a layer's output, at 8 bits."""
        if mode in (Mode.FLOAT, Mode.HALF):
            return _HALF_NOISE * (mode is Mode.HALF)
        matrix, stats = layer.matrix(), self._analysis.activation_stats.get(name_of(layer.input))
        steps = np.abs(matrix).max(axis=1) / 127
        noise = float(np.square(steps).mean() / 12 / (np.square(matrix).mean() + 1e-30))
        if mode is Mode.WEIGHT_ONLY:
            return noise
        if stats is None or not stats.finite or layer.kind is Kind.OTHER:
            return 4 * noise
        rounding = self._analysis.input_noise(layer, mode)
        return noise + NoiseModel(layer, stats).from_activations(rounding)

    def widths(
        self, plan: Plan[LayerQuantConfig], passed_on: dict[str, float]
    ) -> TradeoffCurve[LayerQuantConfig]:
        """From this plan down to the fewest bits, on the same kernels. Its costs are bytes."""
        choices, unreached = {}, self._analysis.context.job.unreached(self._analysis.model)
        for candidate in self._analysis.candidates:
            lead = candidate.lead
            first, size = plan[lead.name], lead.layout.size
            choices[lead.name] = [Move(first, size, 0.0)]
            rounded = lead.name in passed_on and first.mode not in (Mode.HALF, Mode.FLOAT)
            judged = not any(layer.name in unreached for layer in candidate.readers)
            if rounded and judged and size >= _LEAST_PACKED:
                weight = self._sensitivity[lead.name] * passed_on[lead.name]
                choices[lead.name] += [
                    Move(config, size * bits / 8, weight * noise)
                    for config, bits, noise in self._tried(candidate, first)
                ]
        return TradeoffCurve(choices)

    def _tried(
        self, candidate: Candidate, first: LayerQuantConfig
    ) -> list[tuple[LayerQuantConfig, float, float]]:
        """Each config of fewer bits, with its bits per weight and the weight's relative error."""
        matrix, block = candidate.lead.matrix(), candidate.block
        some = np.ascontiguousarray(matrix[:, :, :: -(-matrix.size // _GLANCE)])
        found = []
        for bits in range(7, 1, -1) if block else _CODED_BITS:
            grid = fit_int_grid(some, Format(bits, coded=not block, block=block))
            codes = grid.encode(some)
            noise = np.square(grid.decode(codes) - some).mean() / (np.square(some).mean() + 1e-30)
            config = replace(first, bits=bits, coded=not block)
            found.append((config, bits if block else coded_bits(codes), float(noise)))
        return found
