"""One run of ``quant``: analyse once, then find the boldest plan that the budget allows."""

import math
from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from onnxshrink.contract import Fallback, Outcome
from onnxshrink.core.context import Context
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.layers.fake_quant import Kernel
from onnxshrink.layers.layer import Kind
from onnxshrink.search.driver import Moves, gentler, search
from onnxshrink.search.tradeoff import Plan, TradeoffCurve
from onnxshrink.utils.progress import OutOfTime

from .analysis import QuantAnalysis, is_decoder
from .build import Builder
from .curves import Curves
from .modes import LayerQuantConfig
from .options import QuantOptions

#: Fixed ranges are taken to clip where other sizes or states use this many times the budget that
#: the samples do, and more than a negligible share of it.
_CLIPS, _NEGLIGIBLE = 2.0, 0.2
_FIRST_BITS = 4.0
_FIRST_GUESS = 0.04**2  # The estimated error of the first plan to try.


class Quantizer:
    """Builds and searches plans for one model. With ``narrow`` they may go below 8 bits."""

    #: Where widths are chosen too, the share of the budget that the kernels may use.
    KERNEL_SHARE = 0.6

    def __init__(
        self, options: QuantOptions, model: ir.Model, context: Context, narrow: bool
    ) -> None:
        # The analysis equalizes its model, which a recipe for blocks would not.
        self._decoder = model.clone() if is_decoder(model, context) else None
        self.analysis = QuantAnalysis(options, model, context, narrow)
        self.build, self._curves = Builder(self.analysis), Curves(self.analysis)
        self.widths: TradeoffCurve[LayerQuantConfig] | None = None
        #: The estimated error from fewer bits that uses up the budget, once a search has shown it.
        self.error_in_budget: float | None = None

    def fastest(self, context: Context, on_miss: Callable[[], None] = lambda: None) -> Outcome:
        """Each layer on the fastest kernel that the context's budget allows.

        ``on_miss`` is called ahead of a search for the layers to back off, which may take long.
        """
        analysis = self.analysis
        boldest = self._boldest(context)
        if context.budget is None or analysis.options.mode != "auto":
            return boldest
        if (used := context.used(analysis.model, boldest.model)) <= 1:
            return boldest
        on_miss()
        if (blocks := self._in_blocks()) and context.used(analysis.model, blocks.model) <= 1:
            return blocks
        # Probes misjudge some layers, which must not cost the others their integer storage.
        floor = (
            boldest if analysis.stored() == analysis.boldest() else self.build(analysis.stored())
        )
        by_weights = context.used(analysis.model, floor.model)
        # At a stated width, float kernels cannot make up for what the weights lose.
        if analysis.options.bits and by_weights > 1:
            return boldest
        # A redo asks for less error because the test split refused a result, perhaps for a kernel
        # that clips there. Integer storage on float kernels has its turn before float16.
        if by_weights > 1 >= context.spent(floor.model) and not context.found.get("stored"):
            context.found["stored"] = True
            return floor
        floor = floor if by_weights <= 1 else self.build(analysis.without_integers())
        try:
            curve = self._curves.kernels(integers=by_weights <= 1)
            guess = 0.7 * curve.errors[-1] / min(used, 1e3)
            if math.isinf(used):  # An output has changed its shape, which gives no scale to go by.
                guess = min(guess, _FIRST_GUESS)
            moves = Moves(curve, self.build, guess)
            return search(analysis.model, moves, context).outcome or moves.at(0)
        except OutOfTime:
            floor.notes.append(
                "The time limit ended the search for integers. More time may gain more."
            )
            return floor

    def _boldest(self, context: Context) -> Outcome:
        """Each layer on its fastest kernel, unless fixed ranges fail at other sizes or states."""
        analysis = self.analysis
        boldest = self.build(analysis.boldest())
        if context.budget is None or analysis.options.mode != "auto":
            return boldest
        scores = context.score(boldest.model).scores
        given, derived = (
            Assessment([x for x in scores if bool(x.condition) == each]).share()
            for each in (False, True)
        )
        if derived > max(_CLIPS * given, _NEGLIGIBLE) and analysis.bar_static_products():
            return self.build(analysis.boldest())
        return boldest

    def _in_blocks(self) -> Outcome | None:
        """A decoder on the kernel that rounds block by block, which its outliers harm least."""
        analysis, options, context = self.analysis, self.analysis.options, self.analysis.context
        free = (options.granularity, options.bits, options.scale) == ("auto", None, "float")
        has_kernel = Kernel.BLOCKS in context.job.backend.kernels and not context.keep_kernels
        convolves = any(each.lead.kind is Kind.CONV for each in analysis.candidates)
        if self._decoder is None or not free or not has_kernel or analysis.packs or convolves:
            return None
        options = options.model_copy(update={"granularity": "block"})
        other = Quantizer(options, self._decoder.clone(), context, narrow=False)
        outcome = other.build(other.analysis.boldest())
        outcome.steps = outcome.repeating(options)
        return outcome

    def curve_of_widths(self, wide: Outcome) -> TradeoffCurve[LayerQuantConfig]:
        """The plans that keep the kernels of a result, at ever fewer bits."""
        self.widths = self.widths or self._curves.widths(parsed(wide.plan), self.build.passed_on)
        return self.widths

    def narrowest(self, wide: Outcome, context: Context, guess: float | None = None) -> Outcome:
        """``wide`` at the fewest bits within budget. ``guess`` is the error that uses that up."""
        context.used_budget, model = True, self.analysis.model
        if not self.analysis.packs or context.out_of_time():
            return wide
        curve = self.curve_of_widths(wide)
        if guess is None:
            point = curve.point_within_cost(curve.costs[0] * _FIRST_BITS / 8)
            guess = curve.errors[curve.top if point is None else point]
        else:
            guess *= max(0.9 - context.used(model, wide.model), 0.1)

        def build(plan: Plan[LayerQuantConfig]) -> Outcome:
            return wide if plan == curve.plan(0) else self.build(plan)

        try:
            narrow = search(model, Moves(curve, build, guess), context, fine=True).outcome or wide
        except OutOfTime:
            wide.notes.append("The time limit left no time to look for fewer bits.")
            return wide
        if narrow is not wide:
            used = context.used(model, narrow.model) - context.used(model, wide.model)
            error = curve.error(parsed(narrow.plan))
            self.error_in_budget = error / max(used, 0.02)
            # If the test split refuses a result, more bits are tried ahead of float kernels.
            narrow.fallbacks = self._fallbacks(lambda: curve, narrow)
        return narrow

    def slower(self, outcome: Outcome) -> list[Fallback]:
        """A result of :meth:`fastest` with its most harmful integer kernels given up."""
        return self._fallbacks(cache(self._curves.kernels), outcome)

    def _fallbacks(
        self, make: Callable[[], TradeoffCurve[LayerQuantConfig]], outcome: Outcome
    ) -> list[Fallback]:
        return gentler(
            lambda: Moves(make(), self.build), lambda: make().error(parsed(outcome.plan))
        )

    def following(self, plan: Plan[LayerQuantConfig]) -> Outcome:
        """The result of a plan from elsewhere, as far as each layer can follow it."""
        return self.build(self.analysis.following(plan))


def parsed(plan: dict[str, int | str] | None) -> Plan[LayerQuantConfig]:
    return {name: LayerQuantConfig.parse(text) for name, text in (plan or {}).items()}
