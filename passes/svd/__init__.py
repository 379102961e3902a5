"""``svd``: replace a layer with two thinner ones, ``W ≈ A @ B``."""

from functools import partial
from typing import Literal, Self

import onnx_ir as ir
from pydantic import Field, model_validator

from onnxshrink.contract import Outcome
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, remove_unused
from onnxshrink.layers.layer import layers_by_name
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import Plan, TradeoffCurve

from . import ranks
from .probe import RankProbes
from .ranks import cheaper
from .weight import FactorizableWeight, find_targets

__all__ = ["FactorizableWeight", "RankProbes", "Svd", "cheaper", "find_targets"]

#: The share of the weights that is kept when no budget can decide.
DEFAULT_RATIO = 0.5
_FIRST_GUESS = 0.05**2  # The estimated error of the first plan to try.
_NO_FASTER = "a split would save only bytes: give an amount, or --goal size"


class Svd(SearchedPass):
    """Split layers into two thinner ones of low rank.

    Takes Gemm, MatMul, Conv, embedding tables and recurrent layers. With data the factors minimise
    the error of each layer's output; without, they are the truncated SVD of its weight. With no
    amount it goes as far as the quality budget allows. A split that is not cheaper is never made.
    """

    name = "svd"
    amounts = ("rank", "ratio", "energy")

    rank: int | None = Field(None, gt=0, description="Split every layer at exactly this rank.")
    ratio: float | None = Field(
        None, gt=0, lt=1, description="Keep this share of the weights; ranks follow sensitivity."
    )
    energy: float | None = Field(
        None, gt=0, le=1, description="Keep this share of each layer's squared singular values."
    )
    conv: Literal["channel", "spatial"] = Field(
        "channel", description="Split a Conv as k x k then 1 x 1, or as k x 1 then 1 x k."
    )

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        if sum(amount is not None for amount in (self.rank, self.ratio, self.energy)) > 1:
            raise ValueError("give only one of rank, ratio and energy.")
        return self

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        targets, untouched = find_targets(model, context)
        found = {x.name: ranks.if_cheaper(t, 1) for t in targets.values() for x in t.readers}
        return {
            **untouched,
            **{n: why if isinstance(why, str) else None for n, why in found.items()},
        }

    def moves(self, model: ir.Model, context: Context) -> Moves[int | str]:
        targets, reasons = find_targets(model, context, self.conv == "spatial")
        seeing, key = context.for_search(), f"choices, {context.keep_kernels}"
        choices = context.once(key, lambda: ranks.within_budget(model, targets, seeing))
        build = partial(self._build, model, targets, reasons, seeing)
        return Moves(TradeoffCurve(choices), build, _FIRST_GUESS)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.adapts() and context.budget is not None:
            return super().run(model, context)
        targets, reasons = find_targets(model, context, self.conv == "spatial")
        self.check_plan(targets)
        build = partial(self._build, model, targets, reasons, context)
        if self.plan is not None:
            return build(ranks.planned(targets, self.plan))
        if self.rank is not None:
            return build({name: ranks.if_cheaper(t, self.rank) for name, t in targets.items()})
        if self.energy is not None:
            return build(ranks.by_energy(model, targets, self.energy, context))
        for_speed = self.ratio is None and context.job.settings.goal == "speed"
        chosen = {n: t for n, t in targets.items() if not (for_speed and t.stored_only)}
        plan, notes = ranks.by_ratio(model, chosen, self.ratio or DEFAULT_RATIO, context)
        outcome = build(dict.fromkeys(targets, _NO_FASTER) | plan)
        outcome.notes += notes
        return outcome

    def _build(
        self,
        model: ir.Model,
        targets: dict[str, FactorizableWeight],
        reasons: dict[str, str],
        context: Context,
        plan: Plan[int | str],
    ) -> Outcome:
        """Make the splits on a copy. ``plan`` gives each weight a rank, or the reason for none."""
        chosen = {name: rank for name, rank in plan.items() if isinstance(rank, int)}
        outcome = Outcome(model.clone(), untouched=dict(reasons), plan=dict(chosen))
        editor, job = Editor(outcome.model), context.job
        layers = layers_by_name(outcome.model)
        calibrator = context.calibrator(outcome.model, model) if chosen else None
        for name in job.track(list(targets), "Splitting layers"):
            names, rank = [layer.name for layer in targets[name].readers], plan[name]
            if isinstance(rank, str):
                outcome.untouched |= dict.fromkeys(names, rank)
                continue
            target = FactorizableWeight([layers[each] for each in names], targets[name].spatial)
            target.split(editor, rank, target.observe(outcome.model, calibrator))
            outcome.changed |= dict.fromkeys(names, f"rank {rank} of {target.full_rank}")
        remove_unused(outcome.model)
        return outcome
