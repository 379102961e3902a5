"""``prune``: remove hidden nodes, channels, heads and residual branches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import onnx_ir as ir
from pydantic import Field

from onnxshrink.allocator import Plan
from onnxshrink.context import UNSEEN, Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.graph import cost
from onnxshrink.graph.io import tensor_bytes

from . import amounts
from .probe import calibrate
from .rebuild import rebuild
from .scores import Rankings, Score, rank
from .site import Site

#: The share of the channels that is kept when no budget can decide.
DEFAULT_KEEP = 0.6
_FIRST_GUESS = 0.06**2  # Damage: the squared relative error at the outputs.
_WORTH = 0.98  # A search must leave less than this share of the multiplies or of the bytes.
_NO_GAIN = "the budget allows no cut that saves 2%"
_NO_DATA = "no data to judge by: give --data, or an amount such as keep=0.6"

_Build: TypeAlias = Callable[[Plan[int]], Outcome]


class Prune(Pass):
    """Remove hidden nodes, channels, attention heads and whole residual branches.

    Tensors really shrink; nothing is masked. With data it removes what adds least error at the
    outputs for the time saved, and refits the remaining weights by least squares. Without, it
    ranks by the size of the weights. With no amount it goes as far as the quality budget allows.
    """

    name = "prune"
    stage = Stage.STRUCTURE
    plans = True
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
        "model", description="Share the amount out by damage per time saved, or evenly."
    )
    refit: bool | None = Field(
        None, description="Refit the remaining weights on data. By default only for score=error."
    )
    branches: bool = Field(True, description="Let whole residual branches go.")
    align: int = Field(cost.ALIGNMENT, gt=0, description="Make widths multiples of this.")

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """A layer can shrink if any group of channels that it writes or reads can."""
        site = Site.survey(model, context)
        free = (tap.layer.name for group in site.groups for tap in (*group.writers, *group.readers))
        return {**site.reasons(""), **dict.fromkeys(free)}

    def run(self, model: ir.Model, context: Context) -> Outcome:
        site = context.once("site", lambda: Site.survey(model, context))
        blind = context.job.fit is None
        self.check_plan({group.name for group in site.groups})
        searching = self.keep is None and self.plan is None and context.budget is not None
        if not site.groups or (searching and context.for_search().job.fit is None):
            return Outcome(model, untouched=site.reasons(_NO_DATA if blind else UNSEEN), plan={})
        score = self.score
        if score in ("auto", "error"):
            score = "l1" if blind else "error"
        even = blind or self.scope == "layer" or self.plan is not None
        planned = amounts.planned(site, self.plan or {})
        ranked = rank(site, score, context)
        if searching or not even:
            rankings = context.once("rankings", lambda: calibrate(site, ranked, context))
        else:
            rankings = {group.name: replace(ranking, fits={}) for group, ranking in ranked}
        refit = score == "error" if self.refit is None else self.refit
        build = partial(rebuild, site, rankings, context, refit)
        if self.plan is not None:
            return build(planned)
        keep = None if searching else self.keep or DEFAULT_KEEP
        outcome = (self._evenly if even else self._by_damage)(site, rankings, context, build, keep)
        if searching and outcome.changed and not _worth_it(site, outcome.model, context):
            return Outcome(model, untouched=site.reasons(_NO_GAIN), plan={})
        if blind and (self.score == "error" or self.refit):
            outcome.notes.append(f"Without data, prune ranked by {score} and refitted nothing.")
        return outcome

    def _evenly(
        self, site: Site, rankings: Rankings, context: Context, build: _Build, keep: float | None
    ) -> Outcome:
        if keep is not None:
            return _stated(site, build, amounts.even(site, keep, self.align), keep)

        def build_share(plan: Plan[float]) -> Outcome:
            return build(amounts.even(site, plan[amounts.ALL], self.align))

        ladder = amounts.even_ladder(site, rankings, self.align)
        return context.search(site.model, ladder, build_share, _FIRST_GUESS)

    def _by_damage(
        self, site: Site, rankings: Rankings, context: Context, build: _Build, keep: float | None
    ) -> Outcome:
        ladder = amounts.ladder(site, rankings, context, self.align, self.branches)
        if keep is not None:
            return _stated(site, build, amounts.keeping(site, ladder, keep), keep)
        return context.search(site.model, ladder, build, _FIRST_GUESS)


def _worth_it(site: Site, pruned: ir.Model, context: Context) -> bool:
    """A cut that nobody would notice is not worth any of the budget."""
    before = cost.multiplies(site.model, site.shapes)
    after = cost.multiplies(pruned, context.shapes(pruned))
    return after < _WORTH * before or tensor_bytes(pruned) < _WORTH * tensor_bytes(site.model)


def _stated(site: Site, build: _Build, plan: Plan[int], keep: float) -> Outcome:
    outcome = build(plan)
    outcome.notes += amounts.remarks(site, plan, keep)
    return outcome
