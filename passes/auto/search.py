"""Spending a quality budget: quantize, then thin the float model and quantize that, in steps."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial

from onnxshrink.allocator import Plan, climb
from onnxshrink.context import Context
from onnxshrink.contract import Later, Outcome
from onnxshrink.graph.layers import find_layers
from onnxshrink.train.recipe import are_few

from ..finetune import Finetune
from ..svd import Svd
from ..tokens import Tokens
from . import prices
from .board import Board, Entry
from .clock import Clock
from .finisher import Finisher
from .offers import Offers, Shape

logger = logging.getLogger(__name__)

_FIRST_GUESS = 0.06**2  # Damage: the squared relative error at the outputs.
_WORTH_A_STEP = 0.95  # A step must leave at most this share of the cost.
_BOLDEST_STEP = 0.55
_LEAST_ROOM = 0.15  # Of the budget. With less left, thinning is not tried.
_TOKEN_SHARE = 0.7
_SIZE_SHARES = (0.1, 0.25, 0.4, 0.55, 0.7)  # Of the budget, for thinning instead of fewer bits.
#: The damage of the first step ahead of training, in budgets, and the effort of that training.
_TRAINING, _TRAINING_ON_FEW = (2.0, 0.4), (0.6, 1.2)
_LEAST_REACH = 0.2
_FEEBLE = 0.8  # Training that leaves more of the loss than this is not tried again.
_FULL = 0.75  # From this share of the budget on, few samples cannot pay for another step.
_RETREATS = (0.6, 0.25)  # Shares of the damage.


class Search(Finisher):
    def __init__(self, context: Context, board: Board, clock: Clock, trains: bool) -> None:
        super().__init__(context, board, clock)
        self.trains, self.retreats = trains, list[Later]()
        weights = sum(layer.layout.size for layer in find_layers(board.start.model))
        self._few = are_few(context.job.fit, weights)
        self._first_reach, self._effort = _TRAINING_ON_FEW if self._few else _TRAINING

    def spend_budget(self) -> None:
        draft, context = self.board.start, self.context
        self.make_sure()
        if not self.sees_all:
            draft = draft.then(Svd(), Svd().run(draft.model.clone(), context.share(0.9)))
        entry = self.finish(draft)
        if not self.sees_all or not context.budget:
            return
        room = 1 - self._spent(entry.point.drop)
        if not self._for_size:
            if room < _LEAST_ROOM:
                return
            draft, entry = self._fewer_tokens(draft, entry, room)
            if 1 - self._spent(entry.point.drop) < _LEAST_ROOM:
                return
        offers = self.offers(draft, entry)
        share, guess = self._size_share(entry, offers) if self._for_size else (room, _FIRST_GUESS)
        if share:
            done, unit = self._at_once(offers, share, guess)
            if self.trains:
                self._in_steps(offers, done, share, unit)

    def _fewer_tokens(self, draft: Outcome, entry: Entry, room: float) -> tuple[Outcome, Entry]:
        """Where tokens can be merged, that saves more for its damage than thinning does."""
        merged = Tokens().run(draft.model.clone(), self.context.share(_TOKEN_SHARE * room))
        if merged.plan and (found := self.finish(draft.then(Tokens(), merged))) is self.board.best:
            return draft.then(Tokens(), merged), found
        return draft, entry

    def _spent(self, drop: float) -> float:
        """As a share of what the search may use."""
        assert self.context.budget
        return drop / self.context.budget

    def offers(self, draft: Outcome, entry: Entry) -> Offers:
        """Priced as in ``entry``, the finished form of the draft."""
        if self._for_size:
            return Offers(draft, prices.in_bytes(entry), self.context)
        found = prices.in_seconds(entry.timed, draft.model, entry.seconds, self.context)
        return Offers(draft, found, self.context)

    def probe(self, offers: Offers) -> tuple[float, float]:
        """The damage and the drop of one rung.

        Shapes and bits predict their damage in different ways, and compare only once measured.
        """
        shapes = offers.ladder
        rung = min(max(shapes.rung_damaging(_FIRST_GUESS), 1), shapes.top)
        return shapes.damages[rung], self.context.spent(offers.build(shapes.plan(rung)).model)

    def _size_share(self, entry: Entry, offers: Offers) -> tuple[float, float]:
        """The share of the budget with which thinning saves more than bits do, and its damage."""
        quantizer, shapes = self._quantizer, offers.ladder
        assert quantizer is not None
        if quantizer.widths is None or not (in_bits := quantizer.damage_in_budget):
            return max(1 - self._spent(entry.point.drop), 0), _FIRST_GUESS
        if not shapes.top:
            return 0, 0
        damage, drop = self.probe(offers)
        in_shapes = damage / max(self._spent(drop), 0.1)
        widths, reach = quantizer.widths, 1 + self.trains * self._first_reach / 2

        def size(share: float) -> float:
            thinned = shapes.costs[shapes.rung_damaging(share * in_shapes * reach)]
            return thinned * widths.costs[widths.rung_damaging((1 - share) * in_bits)]

        best = min(_SIZE_SHARES, key=size)
        return best * (size(best) < _WORTH_A_STEP * size(0)), best * in_shapes

    def _at_once(self, offers: Offers, share: float, guess: float) -> tuple[int, float]:
        """Finish the boldest rung within ``share``. Gives it, and the damage worth that."""
        ladder, units = offers.ladder, [guess]

        def attempt(plan: Plan[Shape]) -> tuple[tuple[Outcome, float], float]:
            thinned, damage = offers.build(plan), ladder.damage(plan)
            used = self._spent(self.context.spent(thinned.model)) / share
            logger.info("Thinning with damage %.2g used %.2f", damage, used)
            units.append(damage / min(max(used, 0.1), 1e3))
            return (thinned, damage), used

        found = climb(ladder, attempt, ladder.rung_damaging(guess), self._hurried)
        if found is None:
            return 0, units[-1]
        self.finish(found[0])
        self.retreats = [partial(self._trained, found[0])] * self.trains
        self.retreats += [partial(self._retreat, offers, found[1], share) for share in _RETREATS]
        return ladder.rung_damaging(found[1] * (1 + 1e-9)), units[-1]

    def _trained(self, draft: Outcome) -> Outcome | None:
        """The same shape, won back in part: the first resort when the judge refuses it."""
        trained = self.train(draft)
        return None if trained is draft else self.finish(trained).outcome

    def _retreat(self, offers: Offers, damage: float, share: float) -> Outcome | None:
        """A gentler rung, for when the judge refuses one that the search took to be safe."""
        if not (rung := offers.ladder.rung_damaging(share * damage)):
            return None
        whole, self.context = self.context, self.context.share(share if self._for_size else 1)
        try:
            return self.finish(offers.build(offers.ladder.plan(rung))).outcome
        finally:
            self.context = whole

    def _hurried(self) -> bool:
        return self.clock.left() < 3 * self._finish_seconds

    def _in_steps(self, offers: Offers, done: int, share: float, unit: float) -> None:
        """Thin, distil and finish, for as long as that stays within the budget and gains.

        ``done`` is the rung of ``offers`` that is on the board.
        """
        reach = self._first_reach
        while reach >= _LEAST_REACH and not self._hurried():
            ladder = offers.ladder
            floor = ladder.rung_costing(_BOLDEST_STEP * ladder.costs[done]) or ladder.top
            rung = min(ladder.rung_damaging(ladder.damages[done] + reach * unit), floor)
            if (left := ladder.costs[rung] / ladder.costs[done]) > _WORTH_A_STEP:
                return
            thinned = offers.build(ladder.plan(rung))
            trial = self.train(thinned)
            before, used = (
                self._spent(self.context.spent(x.model)) / share for x in (thinned, trial)
            )
            logger.info("A step to %.2f used %.2f, and %.2f when trained", left, before, used)
            if used > max(1, _FEEBLE * before):
                return
            if used <= 1 and (entry := self.finish(trial)) is self.board.best:
                if self._hurried() or (self._few and used > _FULL):
                    return
                offers, done = self.offers(trial, entry), 0
                reach *= min(max(0.7 / max(used, 0.1), 0.5), 2)
            elif used < _FULL:  # It gains nothing, and not for want of room to quantize in.
                return
            else:
                reach = (ladder.damages[rung] - ladder.damages[done]) / unit / max(2, used**2)

    def train(self, draft: Outcome) -> Outcome:
        seconds = max(0.7 * (self.clock.left() - 1.5 * self._finish_seconds), 1e-3)
        outcome = Finetune(time=seconds).train(draft.model, self.context, self._effort)
        if not outcome.changed:
            return draft
        return draft.then(Finetune(epochs=outcome.epochs), replace(outcome, changed={}, notes=[]))
