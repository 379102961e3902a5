"""Applying a plan, one ``LayerQuantConfig`` per weight, to a copy of the analysed model."""

from collections import Counter
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.calibration.raw_features import UNKNOWN_SCALE
from onnxshrink.contract import Outcome
from onnxshrink.graph.edit import Editor, name_of
from onnxshrink.layers import fake_quant
from onnxshrink.layers.fake_quant import Kernel
from onnxshrink.layers.layer import Kind, Layer, layers_by_name, read_otherwise
from onnxshrink.lowering.block_kernels import can_emit
from onnxshrink.search.tradeoff import Plan

from ..gridding import ON_A_GRID, TOO_SMALL
from .analysis import QuantAnalysis
from .modes import Candidate, LayerQuantConfig, Mode
from .regions import Regions
from .stem import widen_stem
from .weights import round_weight, store_as_half

_BACKED_OFF = "backed off for quality"


@dataclass
class Builder:
    analysis: QuantAnalysis
    #: By layer, the relative squared error of its output per that of its weight, when last built.
    passed_on: dict[str, float] = field(default_factory=dict)

    def __call__(self, plan: Plan[LayerQuantConfig]) -> Outcome:
        analysis, job = self.analysis, self.analysis.context.job
        plan = self._whole_lstms(plan)
        outcome = Outcome(analysis.model.clone(), untouched=dict(analysis.untouched))
        outcome.plan = {name: str(config) for name, config in plan.items()}
        model, editor = outcome.model, Editor(outcome.model)
        layers = layers_by_name(model)
        measured = {}  # For each widened input, the original tensor whose range it has.
        for candidate in analysis.candidates:
            self._describe(outcome, candidate, plan[name := candidate.lead.name])
            if plan[name].mode is Mode.STATIC and not candidate.gridded:
                source = name_of(layers[name].input)
                layers[name] = widen_stem(editor, layers[name])
                measured[name_of(layers[name].input)] = source
        twins = {
            c.lead.name: replace(c, readers=[layers[layer.name] for layer in c.readers])
            for c in analysis.candidates
        }
        self._set_kernels(editor, layers, twins, plan, measured)
        todo = []
        for name, twin in twins.items():
            if plan[name].mode is Mode.HALF:
                store_as_half(editor, twin.lead)
            elif plan[name].mode is not Mode.FLOAT and not twin.gridded:
                todo.append(twin)
        feeds_back = analysis.options.rounding == "feedback"
        calibrator = analysis.context.calibrator(model, analysis.model) if feeds_back else None
        places = {node: place for place, node in enumerate(model.graph.all_nodes())}
        todo.sort(key=lambda twin: places[twin.lead.node])
        for twin in job.track(todo, "Rounding weights"):
            name = twin.lead.name
            self.passed_on[name] = round_weight(
                editor, twin, plan[name], calibrator, analysis.options
            )
        for layer in layers.values():
            fake_quant.round_bias(editor, layer)
        return outcome

    def _whole_lstms(self, plan: Plan[LayerQuantConfig]) -> Plan[LayerQuantConfig]:
        """The plan without half-integer LSTMs: their kernel takes both weights, or neither."""
        halves = [
            c
            for c in self.analysis.candidates
            if c.lead.kind is Kind.OTHER and plan[c.lead.name].mode is Mode.DYNAMIC
        ]
        counts, plan = Counter(c.lead.node for c in halves), dict(plan)
        for c in halves:
            if counts[c.lead.node] < 2:
                mode = Mode.FLOAT if c.gridded else Mode.WEIGHT_ONLY
                plan[c.lead.name] = replace(plan[c.lead.name], mode=mode)
        return plan

    def _set_kernels(
        self,
        editor: Editor,
        layers: dict[str, Layer],
        twins: dict[str, Candidate],
        plan: Plan[LayerQuantConfig],
        measured: dict[str, str],
    ) -> None:
        analysis = self.analysis
        options, keep_kernels = analysis.options, analysis.context.keep_kernels
        # The kernel for blocks finds its own scales in each run, so it suits no stated scheme.
        blocks = options.mode == "auto" and options.scale == "float" and not keep_kernels
        integer: dict[Mode, list[Layer]] = {Mode.STATIC: [], Mode.DYNAMIC: []}
        for name, twin in twins.items():
            config = plan[name]
            if config.mode is Mode.DYNAMIC and twin.lead.kind is Kind.OTHER:
                fake_quant.set_kernel(twin.lead, Kernel.LSTM)
            elif config.mode in integer:
                integer[config.mode] += twin.integer_readers
            elif config.mode is Mode.WEIGHT_ONLY and twin.block and blocks:
                fits = config.bits <= 8 and not config.coded and not read_otherwise(twin.readers)
                if fits and can_emit(twin.readers, twin.lead.layout, twin.block):
                    for layer in twin.readers:
                        fake_quant.set_kernel(layer, Kernel.BLOCKS)
        regions = Regions(editor.model, integer[Mode.STATIC], analysis.shapes, analysis.usable)
        regions.insert(editor, lambda name: analysis.grid(measured.get(name, name)))
        if analysis.options.scale == "pow2":
            fake_quant.pin_scales(editor.model)
        restored: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        dynamic = set(integer[Mode.DYNAMIC])
        for layer in filter(dynamic.__contains__, layers.values()):
            if (key := (layer.input, layer.node.graph)) not in restored:
                restored[key] = fake_quant.quantize_dynamic(editor, layer.node, layer.input)
            layer.node.replace_input_with(0, restored[key])
        for layer in (*integer[Mode.STATIC], *integer[Mode.DYNAMIC]):
            fake_quant.set_kernel(layer, Kernel.INTEGER)

    def _describe(self, outcome: Outcome, candidate: Candidate, config: LayerQuantConfig) -> None:
        mode = config.mode
        boldest = None if candidate.raw else self.analysis.offered(candidate)[0].mode
        why = "as planned" if self.analysis.options.plan is not None else _BACKED_OFF
        why = UNKNOWN_SCALE if candidate.raw else why
        if candidate.lead.kind is Kind.OTHER and candidate.modes and mode is not Mode.DYNAMIC:
            why = "the integer LSTM takes both weights, or neither"
        for layer in candidate.readers:
            if mode is Mode.FLOAT:
                small = TOO_SMALL if boldest is mode else why
                outcome.untouched[layer.name] = ON_A_GRID if candidate.gridded else small
            elif mode is Mode.HALF:
                outcome.changed[layer.name] = f"{mode}: {'as asked' if boldest is mode else why}"
            elif mode is Mode.WEIGHT_ONLY:
                outcome.changed[layer.name] = f"{config}: {candidate.why_not_integer or why}"
            elif layer in candidate.integer_readers:
                outcome.changed[layer.name] = str(mode if candidate.gridded else config)
            else:
                stored = replace(config, mode=Mode.WEIGHT_ONLY)
                outcome.changed[layer.name] = f"{stored}: its grid suits another reader"
