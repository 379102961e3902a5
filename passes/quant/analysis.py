"""What each weight may get, found once for all plans: candidates, calibration, equalization."""

from dataclasses import replace
from functools import cache

import onnx_ir as ir

from onnxshrink.calibration import raw_features
from onnxshrink.calibration.activation_stats import collect_stats
from onnxshrink.core.context import Context
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import in_main_graph, name_of
from onnxshrink.graph.widen import widen
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, sift
from onnxshrink.lowering import packing
from onnxshrink.search.tradeoff import Plan
from onnxshrink.solve.ranges import ActivationGrid, ActivationStats, fit_range
from onnxshrink.utils.errors import UsageError

from ..gridding import require_opset
from . import modes
from .equalize import Equalizer
from .modes import Candidate, LayerQuantConfig, Mode
from .options import QuantOptions
from .regions import Regions
from .weights import bias_floor

_STATIC_OPSET, _DYNAMIC_OPSET = 13, 11
#: A fixed range is hardly faster than a dynamic one, so it may add only this much more noise.
_STATIC_TOLERANCE = 2.0
_STATIC_ROWS = 512  # Fewer rows than this do not show the range that later ones will need.
_FEEDBACK_SHARE = 0.4  # Of the noise of plain rounding, what error feedback leaves.
_CALIBRATION_EFFORT = 0.5
_USUAL_BLOCK = 32


def is_decoder(model: ir.Model, context: Context) -> bool:
    cached = any("past" in name_of(value) for value in model.graph.inputs)
    return cached or context.job.task.predicts_tokens


class QuantAnalysis:
    """Changes ``model`` in place only in ways that keep its results.

    ``narrow`` says that plans may go below 8 bits.
    """

    def __init__(
        self, options: QuantOptions, model: ir.Model, context: Context, narrow: bool
    ) -> None:
        self.options, self.model, self.context = options, model, context
        self._job = context.job
        self.activation_stats: dict[str, ActivationStats] = {}
        chosen = options.mode == "auto" and (context.budget is not None or options.plan is not None)
        #: Whether the samples lack some classes, whose activations may have other ranges.
        self.partial = chosen and context.job.calibration is not None and bool(context.job.unseen())
        self.grid = cache(self._fit_grid)
        kernels = options.mode in ("auto", "static", "dynamic") and not context.keep_kernels
        if kernels and any(x.dtype == ir.DataType.FLOAT16 for x in context.layers(model)[0]):
            widen(model)
        #: Whether codes can be stored in less than a byte.
        self.packs = narrow and require_opset(model, context, packing.OPSET)
        self.shapes = context.shapes(model)
        self._analysis()
        needed = {mode for candidate in self.candidates for mode in candidate.modes}
        if needed:
            graph = model.graph
            version = _STATIC_OPSET if Mode.STATIC in needed else _DYNAMIC_OPSET
            raised = require_opset(model, context, version)
            if model.graph is not graph:
                self.shapes = context.shapes(model)
                self._analysis()
            if not raised and options.mode != "auto":
                raise UsageError(
                    f"quant:mode={options.mode} needs opset {version}, to which this model cannot "
                    "be converted. Export it at that opset or later, or use mode=weight-only."
                )
            for candidate in self.candidates if not raised else ():
                candidate.bar("the model's opset cannot be raised")
        if samples := context.calibration_samples(_CALIBRATION_EFFORT):
            self._calibrate(samples)

    def _analysis(self) -> None:
        layers, self.untouched = self.context.layers(self.model)
        self.candidates: list[Candidate] = []
        options, job = self.options, self._job
        stated = {"auto": None, "float16": Mode.WEIGHT_ONLY}.get(options.mode, options.mode)
        weights, refused = sift(layers, modes.refusal)
        self.untouched |= refused
        for readers in weights:
            candidate = modes.open_modes(
                readers, self.model, job.calibration is not None, job.backend
            )
            if block := self._block(candidate):
                candidate.block = block
                candidate.bar(f"in blocks of {block}")
            if stated == Mode.WEIGHT_ONLY:
                candidate.bar("as asked")
            elif self._stated_bits(candidate) == 16:
                candidate.bar("no integer kernel takes 16 bits")
            elif stated == Mode.DYNAMIC:
                candidate.bar("dynamic convolutions are slow", Mode.STATIC)
            elif stated is None and self.context.keep_kernels:
                candidate.bar("integer kernels measured slower")
            fixed = options.activations == "symmetric" or options.scale == "pow2"
            if stated == Mode.STATIC or fixed:
                candidate.bar("it has no fixed range", Mode.DYNAMIC)
            self.candidates.append(candidate)
        if self.partial:
            self.bar_static_products()
        if options.adapts():
            self._spare_raw_features()
        if stated is None:
            modes.bar_slow_modes(self.candidates, self.model, self.shapes)

    def bar_static_products(self) -> bool:
        """Let each product find its ranges as it runs. Returns whether any had fixed ones."""
        both = [c for c in self.candidates if c.modes == [Mode.STATIC, Mode.DYNAMIC]]
        for candidate in both:
            candidate.bar("", Mode.STATIC)
        return bool(both)

    def _spare_raw_features(self) -> None:
        """No sample vouches for these layers, and made-up inputs resemble no real features."""
        job, raw = self._job, raw_features.raw_readers(self.model)
        unreached = set() if job.validation.samples.synthetic else job.unreached(self.model)
        for candidate in self.candidates:
            readers = (x for x in candidate.readers if x.node in raw)
            if any(job.validation.samples.synthetic or x.name in unreached for x in readers):
                candidate.bar(raw_features.UNKNOWN_SCALE)
                candidate.raw = True
                candidate.projects = any(raw.get(x.node) for x in candidate.readers)

    def _stated_bits(self, candidate: Candidate) -> float:
        """The fixed width that an option or a plan gives the weight, or else 8."""
        planned = LayerQuantConfig.parse(
            (self.options.plan or {}).get(candidate.lead.name, Mode.FLOAT)
        )
        return self.options.bits or (8 if planned.coded else planned.bits)

    def _block(self, candidate: Candidate) -> int:
        """A decoder has outliers in its activations, and multiplies one row at a time."""
        options, layer = self.options, candidate.lead
        wanted = options.granularity == "block" or options.block is not None
        if options.granularity == "auto" and options.mode in ("auto", "weight-only"):
            narrow = self._stated_bits(candidate) < 8
            wanted |= (
                is_decoder(self.model, self.context) and narrow and layer.kind is not Kind.CONV
            )
        block = options.block or _USUAL_BLOCK
        return block if wanted and layer.layout.fan_in >= block and not candidate.gridded else 0

    def _integer_layers(self) -> list[Layer]:
        """The layers of the main graph whose inputs may be quantized."""
        layers = (layer for c in self.candidates if c.modes for layer in c.integer_readers)
        return [x for x in layers if in_main_graph(x.node, self.model) and x.kind is not Kind.OTHER]

    def stats(self, samples: Samples) -> None:
        regions = Regions(self.model, modes.static_layers(self.candidates), self.shapes)
        axes = {v: int(len(self.shapes[name_of(v)]) > 1) for v in regions.roots}
        axes |= {layer.input: layer.channel_axis for layer in self._integer_layers()}
        seed, track = self._job.settings.seed, self._job.track
        self.activation_stats = (
            collect_stats(self.model, axes, samples, seed, track) if axes else {}
        )
        for name, other in regions.rectified_sums():
            if self.shapes[name] == self.shapes[other] and len(self.shapes[name]) > 2:
                floor = -self.activation_stats[other].highs.max(axis=0).clip(0)
                self.activation_stats[name] = self.activation_stats[name].floored(floor)

    def _calibrate(self, samples: Samples) -> None:
        self.stats(samples)
        for candidate in self.candidates:
            for layer in candidate.integer_readers if candidate.modes else ():
                ends = [layer.input]
                if layer.kind is Kind.CONV:
                    ends.append(fake_quant.clamped(layer.output))
                if not all(self.usable(value) for value in ends):
                    candidate.bar("it sees masks or values that are not finite")
        if self.options.equalize and not self.partial:
            free = [layer for c in self.candidates if not c.gridded for layer in c.readers]
            share = _FEEDBACK_SHARE if self.options.rounding == "feedback" else 1.0
            per_channel = self.options.granularity != "tensor"
            equalizer = Equalizer(
                self.model, free, self.activation_stats, self.shapes, share, per_channel
            )
            equalizer.run(self._integer_layers(), self._job.track)
        for candidate in self.candidates:
            if candidate.gridded and Mode.STATIC in candidate.modes and self._overflows(candidate):
                candidate.bar("its bias would not fit int32 on its grid", Mode.STATIC)
        outputs = modes.integer_outputs(modes.static_layers(self.candidates))
        for candidate in self.candidates:
            if len(candidate.modes) > 1 and not modes.chained(candidate.lead, outputs):
                static, dynamic = (self.input_noise(candidate.lead, m) for m in candidate.modes)
                seen = self.activation_stats[name_of(candidate.lead.input)].seen
                if static > _STATIC_TOLERANCE * dynamic or seen < _STATIC_ROWS:
                    candidate.bar("", Mode.STATIC)

    def _overflows(self, candidate: Candidate) -> bool:
        """A grid from an earlier pass cannot be widened to hold the bias, as a new one is."""
        gridded = fake_quant.grid_of(candidate.lead.weight)
        assert gridded is not None
        return any(
            (bias_floor(x.bias(), self.grid(name_of(x.input)).scale) > gridded.grid.scale).any()
            for x in candidate.integer_readers
        )

    def usable(self, value: ir.Value) -> bool:
        stats = self.activation_stats.get(name_of(value))
        return stats is None or stats.finite

    def _fit_grid(self, name: str) -> ActivationGrid:
        symmetric = self.options.activations == "symmetric"
        return fit_range(
            self.activation_stats[name], self.options.range, symmetric, self.options.scale == "pow2"
        )

    def input_noise(self, layer: Layer, mode: Mode) -> float:
        name = name_of(layer.input)
        return (
            self.grid(name).noise
            if mode is Mode.STATIC
            else self.activation_stats[name].dynamic_noise()
        )

    def offered(self, candidate: Candidate) -> list[LayerQuantConfig]:
        """The configs that are open to a weight, from the boldest."""
        options, bits = self.options, self.options.bits or 8
        half = [Mode.HALF] if candidate.fits_half and candidate.worth_storing(8) else []
        stored = [Mode.WEIGHT_ONLY] if candidate.worth_storing(bits) else []
        if candidate.raw:
            tried = half if candidate.projects else [*stored, *half]
            safe = [x for x in tried if raw_features.keeps_columns(candidate.lead, x is Mode.HALF)]
            found = [*safe, Mode.FLOAT]
        elif options.mode == "float16":
            found = [*half, Mode.FLOAT]
        elif options.bits:  # A stated width is obeyed, so only the kernel is left to choose.
            found = [*candidate.modes, *(stored or [Mode.FLOAT])]
        else:
            found = [*candidate.modes, *stored, *half, Mode.FLOAT]
        return [LayerQuantConfig(mode, bits) for mode in found]

    def boldest(self) -> Plan[LayerQuantConfig]:
        return {c.lead.name: self.offered(c)[0] for c in self.candidates}

    def without_integers(self) -> Plan[LayerQuantConfig]:
        """Float16 storage wherever that is open. It fits nothing, so it is quick to build."""
        return {
            c.lead.name: next(x for x in self.offered(c) if x.mode in (Mode.HALF, Mode.FLOAT))
            for c in self.candidates
        }

    def stored(self) -> Plan[LayerQuantConfig]:
        """The boldest plan without integer kernels."""
        return {
            c.lead.name: next(x for x in self.offered(c) if x.mode not in c.modes)
            for c in self.candidates
        }

    def following(self, wanted: Plan[LayerQuantConfig]) -> Plan[LayerQuantConfig]:
        """A plan from elsewhere. A kernel that is not open here gives way to the next."""
        plan, order = {}, list(Mode)
        for candidate in self.candidates:
            config = wanted.get(candidate.lead.name, LayerQuantConfig(Mode.FLOAT))
            open_ = list(candidate.modes) if config.bits <= 8 else []
            if not candidate.gridded:
                open_ += (
                    [Mode.WEIGHT_ONLY, Mode.HALF] if candidate.fits_half else [Mode.WEIGHT_ONLY]
                )
            later = (mode for mode in open_ if order.index(mode) >= order.index(config.mode))
            plan[candidate.lead.name] = replace(config, mode=next(later, Mode.FLOAT))
        return plan
