"""``cascade``: a cheap answer first, and the whole model only where that is unsure."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import Field

from onnxshrink.contract import Choices, Outcome, Stage
from onnxshrink.core.context import Context
from onnxshrink.evaluation.gate import BUDGET
from onnxshrink.evaluation.metrics.changes import Changes
from onnxshrink.evaluation.metrics.entities import Entities
from onnxshrink.evaluation.metrics.multilabel import MultiLabel
from onnxshrink.evaluation.metrics.top1 import Top1
from onnxshrink.evaluation.task import Task
from onnxshrink.graph.edit import required
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers import cost
from onnxshrink.layers.exits import CROSS_VALIDATED, CrossValidated, exits
from onnxshrink.layers.layer import find_layers
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import ALL, Move, Plan, TradeoffCurve
from onnxshrink.utils import numerals
from onnxshrink.utils.errors import UsageError

from . import thin_copy
from .graphs import Builder
from .stages import LEAST_SAMPLES, Stages, changes, fit_stages, node_times
from .thresholds import Aim, Candidate, Planner, Thresholds, candidate
from .trim import Trim
from .trunk import Trunk, find_trunk

__all__ = ["Cascade", "Trim", "decides"]

_DECIDING = Top1, Entities, MultiLabel
_FIRST_LOSS = 0.35  # The first plan to try is expected to lose this share of the budget.
_LEAST_SAVING = 0.08
#: A sample that passes all stages may take this share of the original's time, by the cost model;
#: or this factor on the time of the model without exits.
_SLOWEST, _HEADS = 0.75, 1.03
_THIN, _LARGE = (
    0.25,
    1e8,
)  # The share that a thin copy keeps, and the multiplies from which it pays.
_COPY_TIME = 1.5  # Making the copy takes about this many times as long as all that came before.
_CLOSE_ENOUGH = 0.94  # Any cascade uses half of the budget, so the last tenth of it gains much.
_NO_GAIN = "no early answer pays within the amount or the budget"


def decides(task: Task) -> bool:
    """Whether all outputs are class scores or decisions, whose lead tells how sure an answer is."""
    kinds = [x for x in task.metrics if not isinstance(x, Changes)]
    return bool(kinds) and not task.links and all(isinstance(x, _DECIDING) for x in kinds)


class Cascade(SearchedPass):
    """Answer easy inputs early, and run the whole model only on the others.

    For classifiers and token taggers. A cheap stage is the model at a lower resolution, its first
    blocks, or a thin copy, under a head that is fitted to its scores. It answers where it is sure
    and the input is like the samples. The file keeps its interface, and stores each weight once.
    With no amount it goes as far as the quality budget allows. It always runs last.
    """

    name = "cascade"
    stage = Stage.ADAPTIVE
    amounts = ("early",)

    early: float | None = Field(None, gt=0, lt=1, description="Answer this share of inputs early.")
    resize: bool = Field(True, description="Let stages see an image at a lower resolution.")
    thin: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Offer a copy with this share of the channels as a stage; 0 for none. By "
        "default 0.25, for a large model that has integer kernels and reads no image.",
    )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        trunk = find_trunk(model, context)
        takes = isinstance(trunk, Trunk) and decides(context.job.task)
        return dict.fromkeys(layer.name for layer in find_layers(model)) if takes else {}

    def moves(self, model: ir.Model, context: Context) -> Moves[Any]:
        found = self._fitted(model, context)
        return (
            Moves.none(Outcome.unchanged(model, found)) if isinstance(found, str) else found.moves()
        )

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.adapts():
            return super().run(model, context)
        if isinstance(found := self._fitted(model, context), str):
            self.check_plan(())
            return Outcome.unchanged(model, found)
        if self.plan is not None:
            self.check_plan(found.names)
            return found.build({found.names.index(x): _lead(x, y) for x, y in self.plan.items()})
        for _, plan in found.planner.plans():
            if (early := 1 - found.planner.forecast(plan).reached[-1]) >= (self.early or 0):
                return found.build(plan)
        outcome = found.build(plan)
        outcome.notes.append(
            f"cascade finds only {early:.0%} of the samples worth answering early."
        )
        return outcome

    def _fitted(self, model: ir.Model, context: Context) -> _Fitted | str:
        """The stages that the model offers, or why there are none."""
        if not decides(context.job.task):
            return "only class scores tell how sure an answer is"
        if self.adapts() and context.job.settings.goal == "size":
            return "a cascade saves no bytes: give early, or --goal speed"
        if isinstance(trunk := find_trunk(model, context), str):
            return trunk
        if not trunk.is_plain():
            return "the outputs are not the scores' own best class or signs"
        seeing = context.for_search() if self.adapts() else context
        slowest = _slowest(trunk, context)
        trunk, stages = context.once("stages", partial(self._stages, model, trunk, seeing, slowest))
        if stages is None:
            return "too few samples of some class to fit a head on"
        return _Fitted(model, trunk, stages, slowest, context)

    def _stages(
        self, model: ir.Model, trunk: Trunk, context: Context, slowest: float
    ) -> tuple[Trunk, Stages | None]:
        job, keep = context.job, self.thin
        if keep is None:
            large = cost.multiplies(trunk.model, trunk.shapes) > _LARGE
            keep = _THIN if large and not trunk.image and slowest > 1 + _THIN else 0
        enough = job.calibration is not None and len(job.calibration) >= 4 * LEAST_SAMPLES
        if keep and job.calibration and enough and trunk.by_rows and not job.settings.exclude:
            own, others = thin_copy.split(job.calibration)
            context = replace(context, job=replace(job, calibration=others))
            left = job.deadline - time.monotonic()
            in_time = left > _COPY_TIME * (job.settings.time_limit - left)
            if self.plan is not None:
                wanted = thin_copy.NAME in self.plan
            else:
                room = context.budget is None or context.spent(model) < context.budget / 2
                wanted = bool(self.thin) or (in_time and room)
            if wanted:
                trunk = thin_copy.with_thin_copy(trunk, replace(job, calibration=own), keep)
        return trunk, fit_stages(trunk, context, self.resize, self.plan)


def _slowest(trunk: Trunk, context: Context) -> float:
    """The most time that a sample may take, as a share of that of the model without exits."""
    nodes, shapes = list(trunk.model.graph), trunk.shapes
    own, floats = (sum(node_times(nodes, shapes, floats=x).values()) for x in (False, True))
    original = floats * max(context.job.multiplies / cost.multiplies(trunk.model, shapes), 1)
    return max(_SLOWEST * original / own, _HEADS)


def _lead(name: str, text: int | str) -> float:
    try:
        if math.isfinite(lead := numerals.decimal(str(text).removeprefix("lead over "))):
            return lead
    except ValueError:
        pass
    raise UsageError(f"The recipe gives the stage {name!r} {text!r}. Write it as 'lead over 1.5'.")


class _Fitted:
    def __init__(
        self, model: ir.Model, trunk: Trunk, stages: Stages, slowest: float, context: Context
    ) -> None:
        self._model, self._trunk, self._job = model, trunk, context.job
        lead = next(x for x in context.job.task.metrics if isinstance(x, _DECIDING))
        self._exclusive = lead.axis is not None and stages.scores.shape[1] > 1
        self._candidates = [candidate(each, stages, self._exclusive) for each in stages.found]
        self.names = [each.exit.name for each in stages.found]
        self.planner = Planner(self._candidates, stages, slowest)
        self._stages, self._context = stages, context

    def moves(self) -> Moves[Aim | None]:
        plans = {aim: plan for aim, plan in self.planner.plans() if plan}
        offered = [Move[Aim | None](None, 1.0, 0.0)]
        for each, plan in plans.items():
            mean, loss, _ = self.planner.forecast(plan)
            offered.append(Move(each, mean, BUDGET * (100 * loss + 1e-3)))

        def build(choice: Plan[Aim | None]) -> Outcome:
            outcome = self.build({} if (aim := choice[ALL]) is None else plans[aim])
            if aim is not None and self._context.budget is not None:
                CROSS_VALIDATED.set(outcome.model, self._cross_validated(aim))
            return outcome

        first = BUDGET * _FIRST_LOSS * self._job.task.leeway
        return Moves(
            TradeoffCurve({ALL: offered}, convex=False), build, first, _LEAST_SAVING, _CLOSE_ENOUGH
        )

    def _cross_validated(self, aim: Aim) -> CrossValidated | None:
        """None if the test samples come from elsewhere, so that these say nothing about them."""
        job, scores = self._job, self._stages.scores
        if job.calibration is None or job.calibration.records is not job.test.samples.records:
            return None
        samples = np.repeat(
            np.arange(len(starts := self._stages.starts)), np.diff(starts, append=len(scores))
        )
        answering, answers = self.planner.cross_validated(aim)[samples], scores.copy()
        for index in set(answering) - {-1}:
            answers[answering == index] = self._candidates[index].head.held_out[answering == index]
        spent = self._context.spent(self._model)
        return CrossValidated(
            scores, answers, samples, answering >= 0, self._stages.labels, self._exclusive, spent
        )

    def build(self, plan: Thresholds) -> Outcome:
        if not plan:
            return Outcome.unchanged(self._model, _NO_GAIN)
        builder, order = Builder(self._trunk, self._job.validation.samples.padding), sorted(plan)
        answers = [self._answer(builder, self._candidates[x], plan[x]) for x in order]
        scores = builder.scores
        for sure, early in reversed(answers):
            scores = builder.exit(sure, early, scores)
        model, changed = builder.finish(scores), dict[str, str]()
        reached = self.planner.forecast(plan).reached
        stages = [*(required(where, 0) for where in exits(model)), required(exits(model)[-1], 2)]
        for value, share in reversed(list(zip(stages, reached, strict=True))):
            for node in ancestors([value]):
                cost.REACHED.set(node, float(share))
        for index, share in zip(order, reached[1:], strict=True):
            stage = self._candidates[index].stage
            changed |= changes(self._trunk, stage, f"runs in full on {share:.0%} of the samples")
        names = (layer.name for layer in find_layers(self._model) if layer.name not in changed)
        leads: Choices = {self.names[x]: f"lead over {plan[x]:g}" for x in order}
        return Outcome(model, changed, dict.fromkeys(names, "ahead of the first exit"), plan=leads)

    def _answer(self, builder: Builder, each: Candidate, least: float) -> tuple[ir.Value, ir.Value]:
        """For each row, whether the stage is sure, and its scores."""
        at = each.stage.exit
        scores = builder.head(at, each.head.weight, each.head.bias)
        near = builder.is_near(at, each.stage.distance, each.farthest)
        if at.size:
            near = builder.op("And", near, builder.has_detail(*each.detail))
        return builder.op("And", builder.leads(at, scores, self._exclusive, least), near), scores
