"""One run of ``quant``: survey and calibrate once, then build any plan of modes."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxshrink.allocator import Choice, Ladder, Plan
from onnxshrink.context import Context
from onnxshrink.contract import Outcome
from onnxshrink.data.samples import Samples
from onnxshrink.errors import UsageError
from onnxshrink.graph import cost, fake
from onnxshrink.graph.edit import Editor, name_of
from onnxshrink.graph.layers import Kind, Layer, by_weight, find_layers
from onnxshrink.graph.opset import raise_opset
from onnxshrink.runtime.calibrate import sketch_activations
from onnxshrink.runtime.walk import Walk, can_fit
from onnxshrink.solve.ranges import ActivationGrid, Sketch, fit_range

from . import modes
from .equalize import Equalizer
from .modes import Candidate, Mode
from .noise import NoiseModel
from .regions import Regions
from .stem import widen_stem
from .weights import round_weight, store_as_half

if TYPE_CHECKING:
    from . import Quant

_STATIC_OPSET, _DYNAMIC_OPSET = 13, 11
#: A fixed range is hardly faster than a dynamic one, so it may add only this much more noise.
_STATIC_TOLERANCE = 2.0
_STATIC_ROWS = 512  # Fewer rows than this do not show the range that later ones will need.
_FEEDBACK_SHARE = 0.4  # Of the noise of plain rounding, what error feedback leaves.
_HALF_NOISE = 2.0**-21 / 12
_CALIBRATION_EFFORT = 0.5
#: What saving all bytes is worth against saving all time. Float storage is the last resort.
_SIZE_WEIGHT = {"speed": 4.0, "size": 40.0}
_BACKED_OFF = "backed off for quality"


class Quantizer:
    """Changes ``model`` in place only in ways that keep its results. Plans are built on copies."""

    def __init__(self, options: Quant, model: ir.Model, context: Context) -> None:
        self._options, self._model, self._context = options, model, context
        self._job = context.job
        self._sketches: dict[str, Sketch] = {}
        self._grid = cache(self._fit_grid)
        self._shapes = context.shapes(model)
        self._survey()
        needed = {mode for candidate in self._candidates for mode in candidate.modes}
        if needed:
            graph = model.graph
            version = _STATIC_OPSET if Mode.STATIC in needed else _DYNAMIC_OPSET
            raised = raise_opset(model, version, self._shapes)
            if model.graph is not graph:
                self._shapes = context.shapes(model)
                self._survey()
            if not raised and options.mode != "auto":
                raise UsageError(
                    f"quant:mode={options.mode} needs opset {version}, to which this model cannot "
                    "be converted. Export it at that opset or later, or use mode=weight-only."
                )
            for candidate in self._candidates if not raised else ():
                candidate.bar("the model's opset cannot be raised")
        if samples := context.fit_samples(_CALIBRATION_EFFORT):
            self._calibrate(samples)

    def _survey(self) -> None:
        layers, self._untouched = self._context.layers(self._model)
        self._candidates: list[Candidate] = []
        stated = None if self._options.mode == "auto" else Mode(self._options.mode)
        for readers in by_weight(layers):
            if reason := modes.refusal(readers):
                self._untouched |= dict.fromkeys((layer.name for layer in readers), reason)
                continue
            candidate = modes.open_modes(readers, self._model, self._job.fit is not None)
            if stated is Mode.WEIGHT_ONLY:
                candidate.bar("as asked")
            elif stated is Mode.DYNAMIC:
                candidate.bar("dynamic convolutions are slow", Mode.STATIC)
            elif stated is None and self._context.keep_kernels:
                candidate.bar("integer kernels measured slower")
            if stated is Mode.STATIC or self._options.activations == "symmetric":
                candidate.bar("it has no fixed range", Mode.DYNAMIC)
            self._candidates.append(candidate)
        if stated is None:
            modes.bar_slow_modes(self._candidates, self._model, self._shapes)

    def _integer_layers(self) -> list[Layer]:
        """The layers of the main graph that may run on integers."""
        layers = (layer for c in self._candidates if c.modes for layer in c.integer_readers)
        return [layer for layer in layers if layer.node.graph is self._model.graph]

    def _sketch(self, samples: Samples) -> None:
        regions = Regions(self._model, modes.static_layers(self._candidates), self._shapes)
        axes = {v: int(len(self._shapes[name_of(v)]) > 1) for v in regions.roots}
        axes |= {layer.input: layer.channel_axis for layer in self._integer_layers()}
        seed, track = self._job.settings.seed, self._job.track
        self._sketches = sketch_activations(self._model, axes, samples, seed, track) if axes else {}
        for name, other in regions.rectified_sums():
            if self._shapes[name] == self._shapes[other] and len(self._shapes[name]) > 2:
                floor = -self._sketches[other].highs.max(axis=0).clip(0)
                self._sketches[name] = self._sketches[name].floored(floor)

    def _calibrate(self, samples: Samples) -> None:
        self._sketch(samples)
        for candidate in self._candidates:
            for layer in candidate.integer_readers if candidate.modes else ():
                ends = [layer.input, *[fake.clamped(layer.output)] * (layer.kind is Kind.CONV)]
                if not all(self._usable(value) for value in ends):
                    candidate.bar("it sees masks or values that are not finite")
        if self._options.equalize:
            free = [layer for candidate in self._candidates for layer in candidate.readers]
            share = _FEEDBACK_SHARE if self._options.rounding == "feedback" else 1.0
            per_channel = self._options.granularity == "channel"
            equalizer = Equalizer(
                self._model, free, self._sketches, self._shapes, share, per_channel
            )
            equalizer.run(self._integer_layers())
        outputs = modes.integer_outputs(modes.static_layers(self._candidates))
        for candidate in self._candidates:
            if len(candidate.modes) > 1 and not modes.chained(candidate.lead, outputs):
                static, dynamic = (self._input_noise(candidate.lead, m) for m in candidate.modes)
                seen = self._sketches[name_of(candidate.lead.input)].seen
                if static > _STATIC_TOLERANCE * dynamic or seen < _STATIC_ROWS:
                    candidate.bar("", Mode.STATIC)

    def _usable(self, value: ir.Value) -> bool:
        sketch = self._sketches.get(name_of(value))
        return sketch is None or sketch.finite

    def _fit_grid(self, name: str) -> ActivationGrid:
        symmetric = self._options.activations == "symmetric"
        return fit_range(self._sketches[name], self._options.range, symmetric)

    def _input_noise(self, layer: Layer, mode: Mode) -> float:
        name = name_of(layer.input)
        return (
            self._grid(name).noise if mode is Mode.STATIC else self._sketches[name].dynamic_noise()
        )

    def _offered(self, candidate: Candidate) -> list[Mode]:
        """Boldest first."""
        stored = [Mode.WEIGHT_ONLY, *[Mode.HALF] * candidate.fits_half]
        return [*candidate.modes, *stored * candidate.worth_storing, Mode.FLOAT]

    def boldest(self) -> Plan[Mode]:
        return {c.lead.name: self._offered(c)[0] for c in self._candidates}

    def ladder(self) -> Ladder[Mode]:
        """All plans from float to the boldest, by damage against time and bytes saved."""
        if not self._sketches:  # Without data, only to rank the layers.
            self._sketch(self._job.tune.samples)
        layers, _ = self._context.layers(self._model)
        sensitivity = self._context.sensitivities(self._model, layers)
        total_time = sum(cost.float_time(layer, self._shapes) for layer in layers)
        total_size = sum(candidate.lead.layout.size for candidate in self._candidates)
        size_weight = _SIZE_WEIGHT[self._job.settings.goal]

        def choice(candidate: Candidate, mode: Mode) -> Choice[Mode]:
            integer = candidate.integer_readers if mode in candidate.modes else []
            gain = sum(
                max(
                    cost.float_time(x, self._shapes) - cost.integer_time(x, self._shapes), cost.NODE
                )
                for x in integer
            ) * (0.98 if mode is Mode.DYNAMIC else 1.0)
            saved = candidate.lead.layout.size * {Mode.FLOAT: 0.0, Mode.HALF: 0.5}.get(mode, 0.75)
            damage = self._noise(candidate.lead, mode)
            damage *= sum(sensitivity[layer.name] for layer in candidate.readers)
            return Choice(mode, -gain / total_time - size_weight * saved / total_size, damage)

        return Ladder(
            {c.lead.name: [choice(c, m) for m in self._offered(c)[::-1]] for c in self._candidates}
        )

    def _noise(self, layer: Layer, mode: Mode) -> float:
        """The relative squared error that a mode adds to a layer's output."""
        if mode in (Mode.FLOAT, Mode.HALF):
            return _HALF_NOISE * (mode is Mode.HALF)
        matrix, sketch = layer.matrix(), self._sketches.get(name_of(layer.input))
        steps = np.abs(matrix).max(axis=1) / 127
        noise = float(np.square(steps).mean() / 12 / (np.square(matrix).mean() + 1e-30))
        if mode is Mode.WEIGHT_ONLY:
            return noise
        if sketch is None or not sketch.finite:
            return 4 * noise
        return noise + NoiseModel(layer, sketch).from_activations(self._input_noise(layer, mode))

    def build(self, plan: Plan[Mode]) -> Outcome:
        outcome = Outcome(self._model.clone(), untouched=dict(self._untouched))
        model, editor = outcome.model, Editor(outcome.model)
        layers = {layer.name: layer for layer in find_layers(model)}
        measured = {}  # For a tensor that is new here, the one whose range it has.
        for name in (name for name, mode in plan.items() if mode is Mode.STATIC):
            source = name_of(layers[name].input)
            layers[name] = widen_stem(editor, layers[name])
            measured[name_of(layers[name].input)] = source
        todo = []
        integer: dict[Mode, list[Layer]] = {Mode.STATIC: [], Mode.DYNAMIC: []}
        for candidate in self._candidates:
            mode = plan[candidate.lead.name]
            self._describe(outcome, candidate, mode)
            if mode in integer:
                integer[mode] += [layers[layer.name] for layer in candidate.integer_readers]
            if mode is Mode.HALF:
                store_as_half(editor, layers[candidate.lead.name].weight)
            elif mode is not Mode.FLOAT:
                todo.append(Candidate([layers[layer.name] for layer in candidate.readers]))
        regions = Regions(model, integer[Mode.STATIC], self._shapes, self._usable)
        regions.insert(editor, lambda name: self._grid(measured.get(name, name)))
        restored: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        dynamic = set(integer[Mode.DYNAMIC])
        for layer in filter(dynamic.__contains__, layers.values()):
            key = layer.input, layer.node.graph
            restored[key] = restored.get(key) or fake.quantize_dynamic(editor, layer.node, key[0])
            layer.node.replace_input_with(0, restored[key])
        for layer in (*integer[Mode.STATIC], *integer[Mode.DYNAMIC]):
            fake.mark_integer(layer)
        samples = self._context.fit_samples() if self._options.rounding == "feedback" else None
        walk = Walk(model, self._model, samples, self._job.settings.seed) if samples else None
        for each in self._job.track(todo, "Rounding weights"):
            moments = walk.moments(each.lead) if walk and can_fit(each.lead, model) else None
            round_weight(editor, each.lead, each.readers, moments, self._options)
        return outcome

    def _describe(self, outcome: Outcome, candidate: Candidate, mode: Mode) -> None:
        for layer in candidate.readers:
            if mode is Mode.FLOAT:
                small = self._offered(candidate)[0] is Mode.FLOAT
                outcome.untouched[layer.name] = "too small to gain" if small else _BACKED_OFF
            elif mode is Mode.HALF:
                outcome.changed[layer.name] = f"{mode}: {_BACKED_OFF}"
            elif mode is Mode.WEIGHT_ONLY:
                outcome.changed[layer.name] = f"{mode}: {candidate.why_not_integer or _BACKED_OFF}"
            elif layer in candidate.integer_readers:
                outcome.changed[layer.name] = str(mode)
            else:
                outcome.changed[layer.name] = f"{Mode.WEIGHT_ONLY}: its grid suits another reader"
