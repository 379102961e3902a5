"""One run of ``quant``: survey once, then find the boldest plan that the budget allows."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxshrink.allocator import Ladder, Plan
from onnxshrink.context import Context
from onnxshrink.contract import Outcome

from .build import Builder
from .ladders import Ladders
from .modes import Treatment
from .survey import Survey

if TYPE_CHECKING:
    from . import Quant

#: Where widths are chosen too, the share of the damage that the kernels may do.
_KERNEL_SHARE = 0.6
_FIRST_BITS = 4.0


class Quantizer:
    """``narrow`` says that plans may go below 8 bits."""

    def __init__(self, options: Quant, model: ir.Model, context: Context, narrow: bool) -> None:
        self.survey = Survey(options, model, context, narrow)
        self.build, self._ladders = Builder(self.survey), Ladders(self.survey)

    def fastest(self, context: Context) -> Outcome:
        """Each layer on the fastest kernel that the context's budget allows."""
        survey = self.survey
        boldest = self.build(survey.boldest())
        if context.budget is None or survey.options.mode != "auto":
            return boldest
        if (used := context.used(survey.model, boldest.model)) <= 1:
            return boldest
        ladder = self._ladders.kernels()
        # At a stated width, float kernels cannot make up for what the weights lose.
        if survey.options.bits and context.used(survey.model, self.build(ladder.plan(0)).model) > 1:
            return boldest
        guess = 0.7 * ladder.damages[-1] / min(used, 1e3)
        return context.search(survey.model, ladder, self.build, guess)

    def widths(self, wide: Outcome) -> Ladder[Treatment]:
        """The plans that keep the kernels of a result, at ever fewer bits."""
        return self._ladders.widths(parsed(wide.plan), self.build.passed_on)

    def smallest(self, context: Context) -> Outcome:
        assert context.budget is not None
        share = _KERNEL_SHARE ** (1 / context.job.metric.power)
        wide = self.fastest(replace(context, budget=context.budget * share))
        context.steered = True
        if not self.survey.packs or context.out_of_time():
            return wide
        ladder = self.widths(wide)
        rung = ladder.rung_costing(ladder.costs[0] * _FIRST_BITS / 8)
        guess = ladder.damages[ladder.top if rung is None else rung]
        return context.search(self.survey.model, ladder, self.build, guess)


def parsed(plan: dict[str, int | str] | None) -> Plan[Treatment]:
    return {name: Treatment.parse(text) for name, text in (plan or {}).items()}
