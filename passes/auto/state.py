"""The state of one search, and the steps that all its goals share: quantizing and training."""

import math
import time
from dataclasses import replace
from functools import cache, partial
from typing import Any

from onnxshrink.contract import Fallback, Outcome, Pass
from onnxshrink.core.context import Context
from onnxshrink.core.job import Job
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, find_layers
from onnxshrink.lowering.lower import lower
from onnxshrink.search import cost_table
from onnxshrink.search.driver import Moves, SearchedPass, search
from onnxshrink.search.history import SAME, Trial, TrialHistory
from onnxshrink.search.tradeoff import TradeoffCurve
from onnxshrink.train.config import are_few
from onnxshrink.utils.progress import OutOfTime, until

from ..finetune import Finetune
from ..quant import Mode, Quant, Quantizer, parsed
from .thinning import SearchSpace

_SLOW_MACHINE = 4e9  # Multiplies of the original per second, in fitting it.
_OVERSHOOT = 1.03  # What the passes' own searches may add to a spent budget.
_EFFORT, _EFFORT_ON_FEW = 0.4, 1.2  # Training between two steps, against a usual finetune.
_GENTLE_BITS = 0.5  # The share of the budget within which a fallback for size chooses its bits.
_LEAST_RESERVE, _MOST_RESERVE = 0.03, 0.5  # Shares of the time limit that are kept for the end.
_AFTER_A_FALLBACK = 0.3  # The share of that reserve which judging one fallback takes.
_TIMING = 1.5  # Seconds for timing the last model of the search, and the result.
_CHECKS_TO_END = 5  # Judging a result and a fallback, and timing, take about this many checks.
QUICK = Quant().stand_ins()


def unfitted(step: Pass, draft: Outcome, job: Job) -> Outcome:
    blind = Context(replace(job, calibration=None), None)
    return draft.then(step, step.run(draft.model.clone(), blind))


def after(draft: Outcome, step: SearchedPass, moves: Moves[Any]) -> Moves[Any]:
    """The moves of a pass on a draft, giving outcomes that include the draft's own steps."""
    return replace(moves, build=lambda plan: draft.then(step, moves.following(plan)))


class State:
    """A *draft* is a float model, and a *trial* its quantized and measured form."""

    def __init__(self, context: Context, history: TrialHistory, trains: bool) -> None:
        track = context.job.track
        self.context = context = replace(
            context, job=context.job.tracked(until(context.job.track, self._end))
        )
        self._fill = context.job.validation.samples.fill()
        self.history, self.trains = history, trains
        self._check_seconds = self._quantizing_seconds = 0.0
        self.for_size = context.job.settings.goal == "size"
        #: Whether there are samples, and of every class, so that what they do not use can go.
        self.sees_all = context.for_search().job.calibration is not None
        weights = sum(layer.layout.size for layer in find_layers(history.start.model))
        self.few_samples = are_few(context.job.calibration, weights)
        self.fallbacks: list[Fallback] = []  #: Gentler drafts, for when the test split refuses.
        self._quantizer: Quantizer | None = None
        self.training_pays = trains  #: Whether it is likely to win back enough for a further step.
        #: Models that fit nothing, for when the test split refuses all others.
        start, job = history.start, context.job
        spares = (
            partial(unfitted, x, start, job.tracked(until(track, lambda: job.deadline)))
            for x in QUICK[1:]
        )
        self.spares: list[Fallback] = [cache(each) for each in spares]
        self._fallback_seconds = 0.0
        self.searching = True  #: Afterwards, fallbacks may use the time that was kept for them.
        self.notes: list[str] = []
        self.adaptive: list[SearchedPass] = []  #: The passes that :meth:`adapt` tries.
        self.best_static = history.input  #: The best trial that has no adaptive moves.
        self._quick = list(QUICK)

    def _end(self) -> float:
        """The moment at which the search must end, to leave time for the verdict and the report."""
        job, limit = self.context.job, self.context.job.settings.time_limit
        # Test samples keep their padding, and validation samples do not.
        more = max(len(job.test.samples) / len(job.validation.samples) / self._fill, 1)
        reserve = max(_CHECKS_TO_END * more * self._check_seconds, _LEAST_RESERVE * limit) + _TIMING
        reserve = (
            reserve + self._fallback_seconds if self.searching else _AFTER_A_FALLBACK * reserve
        )
        return job.deadline - min(reserve, _MOST_RESERVE * limit)

    def _left(self) -> float:
        return self._end() - time.monotonic()

    def share_of(self, drop: float) -> float:
        """A share of the run's budget, as a share of what the search aims at."""
        assert self.context.budget
        return drop / self.context.budget

    def room(self, trial: Trial) -> float:
        return 1 - self.share_of(trial.point.drop)

    def cost(self, trial: Trial) -> float:
        return trial.point.bytes if self.for_size else trial.seconds

    def bits(self) -> tuple[TradeoffCurve[Any] | None, float | None]:
        """The last trial's curve of widths, and the estimated error on it that fills the budget."""
        assert self._quantizer is not None
        return self._quantizer.widths, self._quantizer.error_in_budget

    def leaving_time_to_quantize(self, share: float) -> Context:
        end = self._end() - 1.5 * self._quantizing_seconds
        return replace(self.context.share(share), job=self.context.job.until(end))

    def need_time_for_a_step(self) -> None:
        if self._left() < 3 * self._quantizing_seconds:
            raise OutOfTime

    def secure_a_result(self) -> None:
        """Quantize without calibration first, if time may run out before a calibrated result."""
        samples = self.context.calibration_samples()
        work = self.context.job.work * len(samples) * samples.fill() if samples else 0
        if work / _SLOW_MACHINE > self._left() / 2:
            self._quickly()

    def _quickly(self) -> None:
        """Find a first model in seconds: nothing is fitted, and each try is gentler."""
        while self._quick and self.history.best is self.history.input:
            self.measure(unfitted(self._quick.pop(0), self.history.start, self.context.job))

    def expect_refusal(self) -> None:
        """Have a safe model in hand, and keep the time to make one that is nearly as fast."""
        self._fallback_seconds = 1.5 * self._quantizing_seconds
        self.spares[0]()

    def adapt(self, trial: Trial) -> None:
        """Try the adaptive passes on a trial, if it is the best without them."""
        for step in self.adaptive[:] if trial is self.best_static else ():
            outcome, context, best = trial.outcome, self.context.share(1), self.history.best
            moves = after(outcome, step, step.moves(outcome.model, context))
            found = search(outcome.model, moves, context)
            if found.outcome is not None:
                found.outcome.fallbacks = found.fallbacks(moves)
                self.measure(found.outcome, static=False)
            if self.history.best is best:
                self.adaptive.remove(step)

    def measure(self, quantized: Outcome, static: bool = True) -> Trial:
        start, budget = time.monotonic(), self.context.budget
        drop = self.context.spent(quantized.model)
        self._check_seconds = max(self._check_seconds, time.monotonic() - start)
        allowed = budget is None or drop <= _OVERSHOOT * budget
        trial = self.history.enter(quantized, drop, allowed)
        if static and self.history.improves(trial, self.best_static, allowed):
            self.best_static = trial
        return trial

    def thinning(self, draft: Outcome, trial: Trial) -> Moves[Any]:
        """All widths and ranks for a draft, at the costs that its trial shows."""
        if self.for_size:
            bits = {name: each.bits for name, each in parsed(trial.outcome.plan).items()}
            costs = cost_table.in_bytes(trial.outcome.model, bits, trial.point.bytes)
        else:
            costs = cost_table.in_seconds(trial.timed, draft.model, trial.seconds, self.context)
        return SearchSpace(draft, costs, self.context).moves()

    def measure_one(self, moves: Moves[Any]) -> tuple[float, float]:
        """The estimated error and the drop of one plan, by which two curves can be compared."""
        point = min(max(moves.curve.point_within_error(moves.first_guess), 1), moves.curve.top)
        return moves.curve.errors[point], self.context.spent(moves.at(point).model)

    def train(self, draft: Outcome) -> Outcome:
        seconds = max(0.7 * (self._left() - 1.5 * self._quantizing_seconds), 1e-3)
        effort = _EFFORT_ON_FEW if self.few_samples else _EFFORT
        outcome = Finetune(time=seconds).train(draft.model, self.context, effort)
        if not outcome.changed:
            return draft
        return draft.then(Finetune(epochs=outcome.epochs), replace(outcome, changed={}, notes=[]))

    def quantizer(self, draft: Outcome, context: Context) -> Quantizer:
        return Quantizer(Quant(), draft.model.clone(), context, self.for_size and self.sees_all)

    def quantize_gently(self, draft: Outcome) -> Outcome:
        return self.quantize_and_measure(draft, _GENTLE_BITS if self.for_size else 1).outcome

    def quantize_and_measure(self, draft: Outcome, share: float | None = 1) -> Trial:
        """Quantize as boldly as this share of the budget allows, or for None on every kernel."""
        start = time.monotonic()
        guess = self._quantizer.error_in_budget if self._quantizer else None
        for keep_kernels in (False, True):
            context = replace(self.context.share(share or 1), keep_kernels=keep_kernels)
            context.budget = context.budget if share else None
            self._quantizer = quantizer = self.quantizer(draft, context)
            if self.for_size and context.budget and self.sees_all:
                wide = quantizer.fastest(context.share(quantizer.KERNEL_SHARE), self._quickly)
                if self.history.best is self.history.input:
                    self.measure(draft.then(Quant(), wide))
                outcome = quantizer.narrowest(wide, context, guess)
            else:
                outcome = quantizer.fastest(context, self._quickly)
                if not draft.steps:  # If this is refused, only the kernels can be to blame.
                    outcome.fallbacks = quantizer.slower(outcome)
            trial = self.measure(draft.then(Quant(), outcome))
            if not self.for_size and not keep_kernels:
                trial = self._without_slow_kernels(draft, trial, quantizer)
            if not self.history.slower(trial):
                break
        self._quantizing_seconds = time.monotonic() - start
        return trial

    def _without_slow_kernels(self, draft: Outcome, trial: Trial, quantizer: Quantizer) -> Trial:
        """Give its float kernel back to each product that measures no faster on integers."""
        context, backend = self.context, self.context.job.backend
        integer = [x for x in find_layers(trial.outcome.model) if fake_quant.is_integer(x)]
        if not (names := [layer.name for layer in integer if layer.kind is not Kind.CONV]):
            return trial
        floats, ints = (
            cost_table.in_seconds(model, draft.model, math.inf, context)
            for model in (lower(draft.model, backend), trial.timed)
        )
        plan = parsed(trial.outcome.plan)
        lost = {name: ints.layer(name) - floats.layer(name) for name in names if name in plan}
        slow = {name: replace(plan[name], mode=Mode.WEIGHT_ONLY) for name in lost if lost[name] > 0}
        if sum(lost[name] for name in slow) < (SAME - 1) * trial.seconds:
            return trial
        other = self.measure(draft.then(Quant(), quantizer.following(plan | slow)))
        return min(trial, other, key=lambda each: each.seconds)
