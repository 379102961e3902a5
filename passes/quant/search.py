"""One run of ``quant``: survey once, then find the boldest plan that the budget allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxshrink.allocator import Ladder, Plan
from onnxshrink.context import Context
from onnxshrink.contract import Later, Outcome
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.graph.layers import Kind
from onnxshrink.progress import OutOfTime

from .build import Builder
from .ladders import Ladders
from .modes import Treatment
from .survey import Survey, is_decoder

if TYPE_CHECKING:
    from . import Quant

#: Fixed ranges are taken to clip where other sizes or states use this many times the budget that
#: the samples do, and more than a negligible share of it.
_CLIPS, _NEGLIGIBLE = 2.0, 0.2
_FIRST_BITS = 4.0
_RETREATS = (0.5, 0.15)  # Shares of the damage.
_FIRST_GUESS = 0.04**2  # Damage: the squared relative error at the outputs.


class Quantizer:
    """``narrow`` says that plans may go below 8 bits."""

    #: Where widths are chosen too, the share of the damage that the kernels may do.
    KERNEL_SHARE = 0.6

    def __init__(self, options: Quant, model: ir.Model, context: Context, narrow: bool) -> None:
        # A survey equalizes its model, which a recipe for blocks would not.
        self._decoder = model.clone() if is_decoder(model, context) else None
        self.survey = Survey(options, model, context, narrow)
        self.build, self._ladders = Builder(self.survey), Ladders(self.survey)
        self.widths: Ladder[Treatment] | None = None
        #: The damage from fewer bits that would use up the budget, once a search has shown it.
        self.damage_in_budget: float | None = None

    def fastest(self, context: Context, on_miss: Callable[[], None] = lambda: None) -> Outcome:
        """Each layer on the fastest kernel that the context's budget allows.

        ``on_miss`` is called ahead of a search for the layers to back off, which may take long.
        """
        survey = self.survey
        boldest = self._boldest(context)
        if context.budget is None or survey.options.mode != "auto":
            return boldest
        if (used := context.used(survey.model, boldest.model)) <= 1:
            return boldest
        on_miss()
        if (blocks := self._in_blocks()) and context.used(survey.model, blocks.model) <= 1:
            return blocks
        # Probes misjudge some layers, which must not cost the others their integer storage.
        floor = boldest if survey.stored() == survey.boldest() else self.build(survey.stored())
        by_weights = context.used(survey.model, floor.model)
        # At a stated width, float kernels cannot make up for what the weights lose.
        if survey.options.bits and by_weights > 1:
            return boldest
        # A redo asks for less error because the test split refused a result, perhaps for a kernel
        # that clips there. Integer storage on float kernels has its turn before float16.
        if by_weights > 1 >= context.spent(floor.model) and not context.found.get("stored"):
            context.found["stored"] = True
            return floor
        floor = floor if by_weights <= 1 else self.build(survey.without_integers())
        try:
            ladder = self._ladders.kernels(integers=by_weights <= 1)
            guess = 0.7 * ladder.damages[-1] / min(used, 1e3)
            if math.isinf(used):  # An output has changed its shape, which gives no scale to go by.
                guess = min(guess, _FIRST_GUESS)
            return context.search(survey.model, ladder, self.build, guess)
        except OutOfTime:
            floor.notes.append(
                "The time limit ended the search for integers. More time may gain more."
            )
            return floor

    def _boldest(self, context: Context) -> Outcome:
        """Each layer on its fastest kernel, unless fixed ranges fail at other sizes or states."""
        survey = self.survey
        boldest = self.build(survey.boldest())
        if context.budget is None or survey.options.mode != "auto":
            return boldest
        scores = context.score(boldest.model).scores
        given, derived = (
            Assessment([x for x in scores if bool(x.condition) == each]).share()
            for each in (False, True)
        )
        if derived > max(_CLIPS * given, _NEGLIGIBLE) and survey.bar_static_products():
            return self.build(survey.boldest())
        return boldest

    def _in_blocks(self) -> Outcome | None:
        """A decoder's outliers spare a kernel that rounds block by block, and that stays fast."""
        survey, options, context = self.survey, self.survey.options, self.survey.context
        free = (options.granularity, options.bits, options.scale) == ("auto", None, "float")
        barred = survey.packs or context.keep_kernels or context.job.settings.portable
        convolves = any(each.lead.kind is Kind.CONV for each in survey.candidates)
        if self._decoder is None or not free or barred or convolves:
            return None
        options = options.model_copy(update={"granularity": "block"})
        other = Quantizer(options, self._decoder.clone(), context, narrow=False)
        outcome = other.build(other.survey.boldest())
        outcome.steps = outcome.repeating(options)
        return outcome

    def ladder_of_widths(self, wide: Outcome) -> Ladder[Treatment]:
        """The plans that keep the kernels of a result, at ever fewer bits."""
        self.widths = self.widths or self._ladders.widths(parsed(wide.plan), self.build.passed_on)
        return self.widths

    def narrowest(self, wide: Outcome, context: Context, guess: float | None = None) -> Outcome:
        """``wide`` at the fewest bits within budget. ``guess`` is the damage that fills that."""
        context.steered, model = True, self.survey.model
        if not self.survey.packs or context.out_of_time():
            return wide
        ladder = self.ladder_of_widths(wide)
        if guess is None:
            rung = ladder.rung_costing(ladder.costs[0] * _FIRST_BITS / 8)
            guess = ladder.damages[ladder.top if rung is None else rung]
        else:
            guess *= max(0.9 - context.used(model, wide.model), 0.1)

        def build(plan: Plan[Treatment]) -> Outcome:
            return wide if plan == ladder.plan(0) else self.build(plan)

        try:
            narrow = context.search(model, ladder, build, guess, fine=True)
        except OutOfTime:
            wide.notes.append("The time limit left no time to look for fewer bits.")
            return wide
        if narrow is not wide:
            used = context.used(model, narrow.model) - context.used(model, wide.model)
            damage = ladder.damage(parsed(narrow.plan))
            self.damage_in_budget = damage / max(used, 0.02)
            # If the judge refuses a result, bits come back first: the kernels may be blameless.
            narrow.fallbacks = self._retreats(lambda: ladder, narrow)
        return narrow

    def slower(self, outcome: Outcome) -> list[Later]:
        """A result of :meth:`fastest` with its most harmful integer kernels given up."""
        return self._retreats(self._ladders.kernels, outcome)

    def _retreats(self, make: Callable[[], Ladder[Treatment]], outcome: Outcome) -> list[Later]:
        def retreat(share: float) -> Outcome | None:
            ladder, plan = make(), parsed(outcome.plan)
            rung = ladder.rung_damaging(share * ladder.damage(plan))
            return self.build(ladder.plan(rung)) if rung and ladder.plan(rung) != plan else None

        return [partial(retreat, share) for share in _RETREATS]


def parsed(plan: dict[str, int | str] | None) -> Plan[Treatment]:
    return {name: Treatment.parse(text) for name, text in (plan or {}).items()}
