"""Carrying out a plan on a copy of the surveyed model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.allocator import Plan
from onnxshrink.calibration.raw_features import UNKNOWN_SCALE
from onnxshrink.contract import Outcome
from onnxshrink.graph import fake
from onnxshrink.graph.block_kernels import can_serve
from onnxshrink.graph.edit import Editor, name_of
from onnxshrink.graph.fake import Kernel
from onnxshrink.graph.layers import Kind, Layer, layers_by_name, read_otherwise

from ..biases import round_bias
from ..gridding import ON_A_GRID, TOO_SMALL
from .modes import Candidate, Mode, Treatment
from .regions import Regions
from .stem import widen_stem
from .survey import Survey
from .weights import round_weight, store_as_half

_BACKED_OFF = "backed off for quality"


@dataclass
class Builder:
    survey: Survey
    #: By layer, the relative squared error of its output per that of its weight, when last built.
    passed_on: dict[str, float] = field(default_factory=dict)

    def __call__(self, plan: Plan[Treatment]) -> Outcome:
        survey, job = self.survey, self.survey.context.job
        plan = self._whole_lstms(plan)
        outcome = Outcome(survey.model.clone(), untouched=dict(survey.untouched))
        outcome.plan = {name: str(treatment) for name, treatment in plan.items()}
        model, editor = outcome.model, Editor(outcome.model)
        layers = layers_by_name(model)
        measured = {}  # For a tensor that is new here, the one whose range it has.
        for candidate in survey.candidates:
            self._describe(outcome, candidate, plan[name := candidate.lead.name])
            if plan[name].mode is Mode.STATIC and not candidate.gridded:
                source = name_of(layers[name].input)
                layers[name] = widen_stem(editor, layers[name])
                measured[name_of(layers[name].input)] = source
        twins = {
            c.lead.name: replace(c, readers=[layers[layer.name] for layer in c.readers])
            for c in survey.candidates
        }
        self._set_kernels(editor, layers, twins, plan, measured)
        todo = []
        for name, twin in twins.items():
            if plan[name].mode is Mode.HALF:
                store_as_half(editor, twin.lead)
            elif plan[name].mode is not Mode.FLOAT and not twin.gridded:
                todo.append(twin)
        feeds_back = survey.options.rounding == "feedback"
        walk = survey.context.walk(model, survey.model) if feeds_back else None
        places = {node: place for place, node in enumerate(model.graph.all_nodes())}
        todo.sort(key=lambda twin: places[twin.lead.node])
        for twin in job.track(todo, "Rounding weights"):
            name = twin.lead.name
            self.passed_on[name] = round_weight(editor, twin, plan[name], walk, survey.options)
        for layer in layers.values():
            round_bias(editor, layer)
        return outcome

    def _whole_lstms(self, plan: Plan[Treatment]) -> Plan[Treatment]:
        """The integer LSTM takes both weights of a node, or neither."""
        halves = [
            c
            for c in self.survey.candidates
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
        plan: Plan[Treatment],
        measured: dict[str, str],
    ) -> None:
        survey = self.survey
        options = survey.options  # The kernel for blocks finds its own scales in each run.
        blocks = (options.mode, options.scale, survey.context.keep_kernels) == (
            "auto",
            "float",
            False,
        )
        integer: dict[Mode, list[Layer]] = {Mode.STATIC: [], Mode.DYNAMIC: []}
        for name, twin in twins.items():
            treatment = plan[name]
            if treatment.mode is Mode.DYNAMIC and twin.lead.kind is Kind.OTHER:
                fake.set_kernel(twin.lead, Kernel.LSTM)
            elif treatment.mode in integer:
                integer[treatment.mode] += twin.integer_readers
            elif treatment.mode is Mode.WEIGHT_ONLY and twin.block and blocks:
                fits = treatment.bits <= 8 and not treatment.coded
                fits = (
                    fits
                    and not read_otherwise(twin.readers)
                    and can_serve(twin.readers, twin.lead.layout, twin.block)
                )
                for layer in twin.readers * fits:
                    fake.set_kernel(layer, Kernel.BLOCKS)
        regions = Regions(editor.model, integer[Mode.STATIC], survey.shapes, survey.usable)
        regions.insert(editor, lambda name: survey.grid(measured.get(name, name)))
        if survey.options.scale == "pow2":
            fake.pin_scales(editor.model)
        restored: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        dynamic = set(integer[Mode.DYNAMIC])
        for layer in filter(dynamic.__contains__, layers.values()):
            key = layer.input, layer.node.graph
            restored[key] = restored.get(key) or fake.quantize_dynamic(editor, layer.node, key[0])
            layer.node.replace_input_with(0, restored[key])
        for layer in (*integer[Mode.STATIC], *integer[Mode.DYNAMIC]):
            fake.set_kernel(layer, Kernel.INTEGER)

    def _describe(self, outcome: Outcome, candidate: Candidate, treatment: Treatment) -> None:
        mode = treatment.mode
        boldest = None if candidate.raw else self.survey.offered(candidate)[0].mode
        why = "as planned" if self.survey.options.plan is not None else _BACKED_OFF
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
                outcome.changed[layer.name] = f"{treatment}: {candidate.why_not_integer or why}"
            elif layer in candidate.integer_readers:
                outcome.changed[layer.name] = str(mode if candidate.gridded else treatment)
            else:
                stored = replace(treatment, mode=Mode.WEIGHT_ONLY)
                outcome.changed[layer.name] = f"{stored}: its grid suits another reader"
