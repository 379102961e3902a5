"""``trim``: one cheap stage in place of the whole model, for every input alike."""

from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import Field

from onnxshrink.contract import Outcome
from onnxshrink.core.context import Context
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import find_layers, layers_of
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import ALL, Move, TradeoffCurve

from .graphs import Builder
from .stages import Stage, Stages, changes, fit_stages
from .trunk import Trunk, find_trunk

_LEAST_SAVING = 0.05
_NO_GAIN = "no cheaper stage is within the amount or the budget"


class Trim(SearchedPass):
    """Run at a lower resolution, drop the last blocks, or both, under a refitted head.

    For models whose outputs follow from one tensor of scores. The file keeps its interface, and
    every input takes the same time. With no amount it goes as far as the quality budget allows.
    """

    name = "trim"
    amounts = ("keep",)

    keep: float | None = Field(
        None, gt=0, lt=1, description="Keep at most this share of the time or, for size, weights."
    )
    resize: bool = Field(True, description="Let an image be resized inside the model.")

    def moves(self, model: ir.Model, context: Context) -> Moves[Any]:
        if isinstance(found := self._fitted(model, context), str):
            return Moves.none(Outcome.unchanged(model, found))
        offered = [Move[Stage | None](None, 1.0, 0.0), *_moves(*found, context)]
        curve = TradeoffCurve({ALL: offered}, convex=False)
        return Moves(
            curve, lambda x: _build(model, found[0], x[ALL], context), 0.1**2, _LEAST_SAVING
        )

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.adapts():
            return super().run(model, context)
        found = self._fitted(model, context)
        self.check_plan(() if isinstance(found, str) else [x.exit.name for x in found[1].found])
        if isinstance(found, str):
            return Outcome.unchanged(model, found)
        moves = [move for move in _moves(*found, context) if move.cost <= (self.keep or np.inf)]
        stage = min(moves, key=lambda move: move.error).setting if moves else None
        return _build(model, found[0], stage, context)

    def _fitted(self, model: ir.Model, context: Context) -> tuple[Trunk, Stages] | str:
        if context.job.task.links or any(fake_quant.grid_of(x.weight) for x in find_layers(model)):
            return "the model has a state, or is quantized"
        if isinstance(trunk := find_trunk(model, context), str):
            return trunk
        seeing = context.for_search() if self.adapts() else context
        resize = self.resize and (context.job.settings.goal == "speed" or self.plan is not None)
        stages = context.once("stages", lambda: fit_stages(trunk, seeing, resize, self.plan))
        return "too few samples to fit a head on" if stages is None else (trunk, stages)


def _moves(trunk: Trunk, stages: Stages, context: Context) -> list[Move[Stage | None]]:
    sizes = {node.name: sum(x.layout.size for x in layers_of(node)) for node in trunk.model.graph}
    spread, found = np.square(stages.scores - stages.scores.mean(axis=0)).sum() + 1e-30, []
    for stage in stages.found:
        share = sum(stage.costs.values())
        if context.job.settings.goal == "size":
            kept = sum(sizes.get(name, 0) for name in stage.costs) + stage.head.weight.size
            share = kept / sum(sizes.values())
        error = float(np.square(stage.head.held_out - stages.scores).sum() / spread)
        found.append(Move[Stage | None](stage, share, error))
    return found


def _build(model: ir.Model, trunk: Trunk, stage: Stage | None, context: Context) -> Outcome:
    if stage is None:
        return Outcome.unchanged(model, _NO_GAIN)
    builder = Builder(trunk, context.job.validation.samples.padding)
    trimmed = builder.finish(builder.head(stage.exit, stage.head.weight, stage.head.bias))
    changed = dict(changes(trunk, stage, f"cut at {stage.exit.name}"))
    names = (layer.name for layer in find_layers(model) if layer.name not in changed)
    untouched = dict.fromkeys(names, "ahead of the cut")
    return Outcome(trimmed, changed, untouched, plan={stage.exit.name: "cut"})
