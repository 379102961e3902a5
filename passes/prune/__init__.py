"""``prune``: remove hidden nodes, channels, heads and residual branches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import onnx_ir as ir
from pydantic import Field

from onnxshrink.calibration.layerwise import LayerwiseCalibrator
from onnxshrink.contract import Outcome
from onnxshrink.core.context import UNSEEN, Context
from onnxshrink.io.models import tensor_bytes
from onnxshrink.layers import cost
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import ALL, Plan

from . import amounts
from .amounts import options
from .analysis import PruningAnalysis
from .probe import calibrate
from .rebuild import rebuild
from .scores import EFFORT, Rankings, Score, rank

__all__ = ["EFFORT", "Prune", "PruningAnalysis", "options"]

#: The share of the channels that is kept when no budget can decide.
DEFAULT_KEEP = 0.6
_WORTH = 0.98  # A search must leave less than this share of the multiplies or of the bytes.
_NO_GAIN = "the budget allows no cut that saves 2%"
_NO_DATA = "no data to judge by: give --data, or an amount such as keep=0.6"


class Prune(SearchedPass):
    """Remove hidden nodes, channels, attention heads and whole residual branches.

    Tensors really shrink; nothing is masked. With data it removes what adds least error at the
    outputs for the time saved, and refits the remaining weights by least squares. Without, it
    ranks by the size of the weights. With no amount it goes as far as the quality budget allows.
    """

    name = "prune"
    amounts = ("keep",)

    keep: float | None = Field(
        None, gt=0, le=1, description="Keep this share of the channels that can be removed."
    )
    score: Score = Field(
        "auto",
        description="Rank by output error (the default with data), or by the sum of absolute "
        "incoming weights, outgoing weights or both (the default without).",
    )
    scope: Literal["model", "layer"] = Field(
        "model", description="Share the amount out by error per time saved, or evenly."
    )
    refit: bool | None = Field(
        None, description="Refit the remaining weights on data. By default only for score=error."
    )
    branches: bool = Field(True, description="Let whole residual branches go.")
    align: int = Field(cost.ALIGNMENT, gt=0, description="Make widths multiples of this.")

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """A layer can shrink if any group of channels that it writes or reads can."""
        analysis = PruningAnalysis.of(model, context)
        free = (
            tap.layer.name for group in analysis.groups for tap in (*group.writers, *group.readers)
        )
        return {**analysis.reasons(""), **dict.fromkeys(free)}

    def moves(self, model: ir.Model, context: Context) -> Moves[Any]:
        analysis = _analysis(model, context)
        if not analysis.groups or context.for_search().job.calibration is None:
            return Moves.none(_unchanged(model, analysis, context))
        rankings, build = self.ranked(analysis, context, probed=True)
        if self.scope == "model":
            return Moves(
                amounts.curve(analysis, rankings, context, self.align, self.branches), build
            )
        curve = amounts.even_curve(analysis, rankings, self.align)
        return Moves(curve, lambda plan: build(amounts.even(analysis, plan[ALL], self.align)))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        analysis, blind = _analysis(model, context), context.job.calibration is None
        self.check_plan({group.name for group in analysis.groups})
        if self.adapts() and context.budget is not None:
            outcome = super().run(model, context)
            if outcome.changed and not _worth_it(analysis, outcome.model, context):
                return Outcome(model, untouched=analysis.reasons(_NO_GAIN), plan={})
            return outcome
        if not analysis.groups:
            return _unchanged(model, analysis, context)
        if self.plan is not None:
            plan = amounts.planned(analysis, self.plan)
            return self.ranked(analysis, context, probed=False)[1](plan)
        keep, even = self.keep or DEFAULT_KEEP, blind or self.scope == "layer"
        rankings, build = self.ranked(analysis, context, probed=not even)
        if even:
            plan = amounts.even(analysis, keep, self.align)
        else:
            curve = amounts.curve(analysis, rankings, context, self.align, self.branches)
            plan = amounts.keeping(analysis, curve, keep)
        outcome = build(plan)
        outcome.notes += amounts.remarks(analysis, plan, keep)
        if blind and (self.score == "error" or self.refit):
            outcome.notes.append(
                f"Without data, prune ranked by {self._score(context)} and refitted nothing."
            )
        return outcome

    def _score(self, context: Context) -> Score:
        by_default: Score = "l1" if context.job.calibration is None else "error"
        return by_default if self.score in ("auto", "error") else self.score

    def ranked(
        self,
        analysis: PruningAnalysis,
        context: Context,
        probed: bool,
        calibrator: LayerwiseCalibrator | None = None,
    ) -> tuple[Rankings, Callable[[Plan[int]], Outcome]]:
        """The order of each group's units, and what carries out a plan in that order.

        Only ``probed`` rankings have errors that compare from group to group.
        """
        ranked = rank(analysis, score := self._score(context), context, calibrator)
        if probed:
            rankings = context.once("rankings", lambda: calibrate(analysis, ranked, context))
        else:
            rankings = {group.name: replace(ranking, fits={}) for group, ranking in ranked}
        refit = score == "error" if self.refit is None else self.refit
        return rankings, partial(rebuild, analysis, rankings, context, refit)


def _analysis(model: ir.Model, context: Context) -> PruningAnalysis:
    return context.once("analysis", lambda: PruningAnalysis.of(model, context))


def _unchanged(model: ir.Model, analysis: PruningAnalysis, context: Context) -> Outcome:
    why = _NO_DATA if context.job.calibration is None else UNSEEN
    return Outcome(model, untouched=analysis.reasons(why), plan={})


def _worth_it(analysis: PruningAnalysis, pruned: ir.Model, context: Context) -> bool:
    """A cut that nobody would notice is not worth any of the budget."""
    before = cost.multiplies(analysis.model, analysis.shapes)
    after = cost.multiplies(pruned, context.shapes(pruned))
    return after < _WORTH * before or tensor_bytes(pruned) < _WORTH * tensor_bytes(analysis.model)
