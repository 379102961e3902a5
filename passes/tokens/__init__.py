"""``tokens``: merge similar tokens, so that a vision transformer's later blocks have less to do."""

from __future__ import annotations

import onnx_ir as ir
from pydantic import Field

from onnxshrink.allocator import Plan
from onnxshrink.context import UNSEEN, Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.graph.layers import find_layers

from .amounts import Amounts
from .rewrite import with_merges
from .sites import NO_ATTENTION, Stream, find_stream

#: The share of the tokens that is kept when no budget can decide.
DEFAULT_KEEP = 0.7
_FIRST_GUESS = 0.08**2  # Damage: the squared relative error at the outputs.
_NO_DATA = "noise cannot vouch for a merge: give keep, or --data"
_NO_SMALLER = "merging saves no bytes: give keep, or --goal speed"
_SEES_ALL = "not behind a merge"


class Tokens(Pass):
    """Merge similar tokens between the blocks of a vision transformer.

    Each image's most alike tokens are averaged as the model runs, and attention counts a merged
    token as often as it stands for one. No weight changes. With no amount it goes as far as the
    quality budget allows. Models with a padding mask or an output per token are left alone.
    """

    name = "tokens"
    stage = Stage.STRUCTURE
    plans = True
    amounts = ("keep",)

    keep: float | None = Field(
        None, gt=0, le=1, description="Keep this share of the tokens, on average over the blocks."
    )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        stream, names = find_stream(model, context), [layer.name for layer in find_layers(model)]
        if isinstance(stream, str):
            return {} if stream == NO_ATTENTION else dict.fromkeys(names, stream)
        behind = {layer.name for layer in stream.layers_from(next(iter(stream.sites)))}
        return {name: None if name in behind else _SEES_ALL for name in names}

    def run(self, model: ir.Model, context: Context) -> Outcome:
        stream = find_stream(model, context)
        self.check_plan(() if isinstance(stream, str) else stream.sites)
        if isinstance(stream, str):
            return _unchanged(model, stream)
        amounts, job = Amounts(stream), context.job

        def build(shares: Plan[float]) -> Outcome:
            return _build(model, stream, amounts.counts(shares))

        if self.plan is not None:
            return _build(model, stream, amounts.planned(self.plan))
        if self.keep is None and job.settings.goal == "size":
            return _unchanged(model, _NO_SMALLER)
        if self.keep is None and context.budget is not None:
            if context.for_search().job.fit is None:
                return _unchanged(model, _NO_DATA if job.fit is None else UNSEEN)
            return context.search(model, amounts.ladder(context, True), build, _FIRST_GUESS)
        keep, ladder = self.keep or DEFAULT_KEEP, amounts.ladder(context, False)
        for rung in range(ladder.top + 1):
            if (kept := amounts.kept(amounts.counts(ladder.plan(rung)))) <= keep:
                return build(ladder.plan(rung))
        outcome = build(ladder.plan(ladder.top))
        outcome.notes.append(f"tokens keeps {kept:.0%}, since each block can merge half at most.")
        return outcome


def _unchanged(model: ir.Model, reason: str) -> Outcome:
    untouched = dict.fromkeys((layer.name for layer in find_layers(model)), reason)
    return Outcome(model, untouched=untouched, plan={})


def _build(model: ir.Model, stream: Stream, counts: Plan[int]) -> Outcome:
    if not counts:
        return _unchanged(model, "no merge pays within the amount or the budget")
    changed = {
        layer.name: f"{count} of {stream.flow.count} tokens"
        for site, count in counts.items()
        for layer in stream.layers_from(site)
    }
    rest = [layer.name for layer in find_layers(model) if layer.name not in changed]
    merged = with_merges(stream, counts)
    return Outcome(merged, changed, dict.fromkeys(rest, _SEES_ALL), plan=dict(counts))
