"""Quantizing a float model within the budget, and putting it on the board."""

from __future__ import annotations

import math
import time
from dataclasses import replace

from onnxshrink.context import Context
from onnxshrink.contract import Outcome, Pass
from onnxshrink.graph import fake
from onnxshrink.graph.layers import Kind, find_layers
from onnxshrink.graph.lowering import lower
from onnxshrink.job import Job

from ..quant import Quant
from ..quant.modes import Mode
from ..quant.search import Quantizer, parsed
from . import prices
from .board import SAME, Board, Entry
from .clock import Clock

_SLOW_MACHINE = 4e9  # Multiplies of the original per second, in fitting it.
_OVERSHOOT = 1.03  # What the passes' own searches may add to a spent budget.
QUICK = Quant().stand_ins()


def unfitted(step: Pass, draft: Outcome, job: Job) -> Outcome:
    return draft.then(step, step.run(draft.model.clone(), Context(replace(job, fit=None), None)))


class Finisher:
    """``context.budget`` is the share of the budget to aim at."""

    def __init__(self, context: Context, board: Board, clock: Clock) -> None:
        self.context, self.board, self.clock = context, board, clock
        self._for_size = context.job.settings.goal == "size"
        #: Whether there are samples, and of every class, so that what they do not use can go.
        self.sees_all = context.for_search().job.fit is not None
        self._finish_seconds = 0.0
        self._quantizer: Quantizer | None = None
        self._quick = list(QUICK)

    def make_sure(self) -> None:
        """Have something in hand where time may run out before the first careful result."""
        job = self.context.job
        samples = self.context.fit_samples()
        work = job.work * len(samples) * samples.fill() if samples else 0
        if work / _SLOW_MACHINE > self.clock.left() / 2:
            self._quickly()

    def _quickly(self) -> None:
        """Find a first model in seconds: nothing is fitted, and each try is gentler."""
        while self._quick and self.board.best is self.board.input:
            self.enter(unfitted(self._quick.pop(0), self.board.start, self.context.job))

    def enter(self, finished: Outcome) -> Entry:
        start, budget = time.monotonic(), self.context.budget
        drop = self.context.spent(finished.model)
        self.clock.saw_check(time.monotonic() - start)
        return self.board.enter(finished, drop, budget is None or drop <= _OVERSHOOT * budget)

    def quantizer(self, draft: Outcome, context: Context) -> Quantizer:
        narrow = self._for_size and self.sees_all
        return Quantizer(Quant(), draft.model.clone(), context, narrow)

    def finish(self, draft: Outcome, backing_off: bool = True) -> Entry:
        """Quantize a float model, as boldly as the budget allows, and put it on the board."""
        start = time.monotonic()
        guess = self._quantizer.damage_in_budget if self._quantizer else None
        for keep_kernels in (False, True):
            context = replace(self.context.share(1), keep_kernels=keep_kernels)
            context.budget = context.budget if backing_off else None
            self._quantizer = quantizer = self.quantizer(draft, context)
            if self._for_size and context.budget and self.sees_all:
                wide = quantizer.fastest(context.share(quantizer.KERNEL_SHARE), self._quickly)
                if self.board.best is self.board.input:
                    self.enter(draft.then(Quant(), wide))
                outcome = quantizer.narrowest(wide, context, guess)
            else:
                outcome = quantizer.fastest(context, self._quickly)
                if not draft.steps:  # Only the kernels can be to blame.
                    outcome.fallbacks = quantizer.slower(outcome)
            entry = self.enter(draft.then(Quant(), outcome))
            if not self._for_size and not keep_kernels:
                entry = self._without_slow_kernels(draft, entry, quantizer)
            if not self.board.slower(entry):
                break
        self._finish_seconds = time.monotonic() - start
        return entry

    def _without_slow_kernels(self, draft: Outcome, entry: Entry, quantizer: Quantizer) -> Entry:
        """Give its float kernel back to each product that measures no faster on integers."""
        context, portable = self.context, self.context.job.settings.portable
        integer = [x for x in find_layers(entry.outcome.model) if fake.is_integer(x)]
        if not (names := [layer.name for layer in integer if layer.kind is not Kind.CONV]):
            return entry
        floats, ints = (
            prices.in_seconds(model, draft.model, math.inf, context)
            for model in (lower(draft.model, portable), entry.timed)
        )
        plan = parsed(entry.outcome.plan)
        lost = {name: ints.layer(name) - floats.layer(name) for name in names if name in plan}
        slow = {name: replace(plan[name], mode=Mode.WEIGHT_ONLY) for name in lost if lost[name] > 0}
        if sum(lost[name] for name in slow) < (SAME - 1) * entry.seconds:
            return entry
        other = self.enter(
            draft.then(Quant(), quantizer.build(quantizer.survey.following(plan | slow)))
        )
        return min(entry, other, key=lambda each: each.seconds)
