"""``tokens``: merge similar tokens, so that a vision transformer's later blocks have less to do."""

import onnx_ir as ir
from pydantic import Field

from onnxshrink.contract import Outcome
from onnxshrink.core.context import UNSEEN, Context
from onnxshrink.layers.layer import find_layers
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import Plan

from .amounts import Amounts
from .merge_points import NO_ATTENTION, Stream, find_stream
from .rewrite import with_merges

#: The share of the tokens that is kept when no budget can decide.
DEFAULT_KEEP = 0.7
_FIRST_GUESS = 0.08**2  # This estimated error is the outputs' squared relative error.
_NO_DATA = "noise cannot vouch for a merge: give keep, or --data"
_NO_SMALLER = "merging saves no bytes: give keep, or --goal speed"
_SEES_ALL = "not behind a merge"


class Tokens(SearchedPass):
    """Merge similar tokens between the blocks of a vision transformer.

    Each image's most alike tokens are averaged as the model runs, and attention counts a merged
    token as often as it stands for one. No weight changes. With no amount it goes as far as the
    quality budget allows. Models with a padding mask or an output per token are left alone.
    """

    name = "tokens"
    amounts = ("keep",)

    keep: float | None = Field(
        None, gt=0, le=1, description="Keep this share of the tokens, on average over the blocks."
    )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        stream, names = find_stream(model, context), [layer.name for layer in find_layers(model)]
        if isinstance(stream, str):
            return {} if stream == NO_ATTENTION else dict.fromkeys(names, stream)
        behind = {layer.name for layer in stream.layers_from(next(iter(stream.points)))}
        return {name: None if name in behind else _SEES_ALL for name in names}

    def moves(self, model: ir.Model, context: Context) -> Moves[float]:
        stream, job = find_stream(model, context), context.job
        if isinstance(stream, str) or job.settings.goal == "size":
            return Moves.none(
                Outcome.unchanged(model, stream if isinstance(stream, str) else _NO_SMALLER)
            )
        if context.for_search().job.calibration is None:
            return Moves.none(
                Outcome.unchanged(model, _NO_DATA if job.calibration is None else UNSEEN)
            )
        amounts = Amounts(stream)
        curve = amounts.curve(context, for_speed=True)
        return Moves(curve, lambda plan: _build(model, stream, amounts.counts(plan)), _FIRST_GUESS)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.adapts() and (context.budget is not None or context.job.settings.goal == "size"):
            return super().run(model, context)
        stream = find_stream(model, context)
        self.check_plan(() if isinstance(stream, str) else stream.points)
        if isinstance(stream, str):
            return Outcome.unchanged(model, stream)
        amounts = Amounts(stream)
        if self.plan is not None:
            return _build(model, stream, amounts.planned(self.plan))
        curve = amounts.curve(context, for_speed=False)
        for index in range(curve.top + 1):
            counts = amounts.counts(curve.plan(index))
            if (kept := amounts.kept(counts)) <= (self.keep or DEFAULT_KEEP):
                return _build(model, stream, counts)
        outcome = _build(model, stream, counts)
        outcome.notes.append(f"tokens keeps {kept:.0%}, since each block can merge half at most.")
        return outcome


def _build(model: ir.Model, stream: Stream, counts: Plan[int]) -> Outcome:
    if not counts:
        return Outcome.unchanged(model, "no merge pays within the amount or the budget")
    changed = {
        layer.name: f"{count} of {stream.flow.count} tokens"
        for point, count in counts.items()
        for layer in stream.layers_from(point)
    }
    rest = [layer.name for layer in find_layers(model) if layer.name not in changed]
    merged = with_merges(stream, counts)
    return Outcome(merged, changed, dict.fromkeys(rest, _SEES_ALL), plan=dict(counts))
