"""``prune``: remove hidden nodes, channels, heads and residual branches."""

from __future__ import annotations

from functools import partial
from typing import Literal

import onnx_ir as ir
from pydantic import Field

from onnxshrink.context import Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.graph import cost

from . import amounts
from .rebuild import rebuild
from .scores import Score, rank
from .site import Site

#: The share of the channels that is kept when no budget can decide.
DEFAULT_KEEP = 0.6
_FIRST_GUESS = 0.1**2  # Damage: the squared relative error at the outputs.
_NO_DATA = "no data to judge by: give --data, or an amount such as keep=0.6"


class Prune(Pass):
    """Remove hidden nodes, channels, attention heads and whole residual branches.

    Tensors really shrink; nothing is masked. With data it removes what adds least error at the
    outputs for the time saved, and refits the remaining weights by least squares. Without, it
    ranks by the size of the weights. With no amount it goes as far as the quality budget allows.
    """

    name = "prune"
    stage = Stage.STRUCTURE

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

    def run(self, model: ir.Model, context: Context) -> Outcome:
        site, blind = Site.survey(model, context), context.job.fit is None
        searching = self.keep is None and context.budget is not None
        if not site.groups or (blind and searching):
            return Outcome(model, untouched=site.reasons(_NO_DATA))
        score = self.score if self.score != "auto" else "l1" if blind else "error"
        notes = []
        if blind and (score == "error" or self.refit):
            score = "l1" if score == "error" else score
            notes.append(f"Without data, prune ranked by {score} and refitted nothing.")
        even = blind or self.scope == "layer"
        rankings = rank(site, score, context, weigh=searching or not even or score == "error")
        refit = score == "error" if self.refit is None else self.refit
        build = partial(rebuild, site, rankings, context, refit)
        if searching:
            if even:
                ladder = amounts.even_ladder(site, rankings, self.align)
                return context.search(
                    model,
                    ladder,
                    lambda plan: build(amounts.even(site, plan[amounts.ALL], self.align)),
                    _FIRST_GUESS,
                )
            by_damage = amounts.ladder(site, rankings, context, self.align, self.branches)
            return context.search(model, by_damage, build, _FIRST_GUESS)
        keep = self.keep or DEFAULT_KEEP
        if even:
            plan = amounts.even(site, keep, self.align)
        else:
            by_damage = amounts.ladder(site, rankings, context, self.align, self.branches)
            plan = amounts.keeping(site, by_damage, keep)
        outcome = build(plan)
        outcome.notes += notes + amounts.remarks(site, plan, keep)
        return outcome
