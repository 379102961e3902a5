"""Spending a quality budget: quantize, then try each kind of move on the float model."""

import logging
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

from onnxshrink.contract import Outcome, Stage
from onnxshrink.graph.edit import is_op
from onnxshrink.layers import cost
from onnxshrink.pipeline.parsing import GROUP
from onnxshrink.search.driver import Found, Moves, SearchedPass, search
from onnxshrink.search.history import Trial
from onnxshrink.utils.plugins import installed

from ..cascade import Cascade, Trim, decides
from ..prune import Prune
from ..svd import Svd
from .state import State, after

logger = logging.getLogger(__name__)

_WORTH_A_STEP = 0.95  # A step must leave at most this share of the cost.
_BOLDEST_STEP = 0.55  # One ahead of training leaves at least this share.
_LEAST_ROOM = 0.15  # With less of the budget left, no further kind of move is tried.
_BESIDE_ADAPTIVE = 0.5  # The share of the room that other moves get where adaptive ones need some.
_EXITS_ARE_FREE = 1e-3  # The seconds of a model beside which the tests of its exits do not count.
_FEW_IMAGES, _LARGE = 300, 1e9  # Calibration samples, and multiplies.
_AT_RISK = 0.5  # The test split may well refuse a model that leaves less of the budget.
_SIZE_SHARES = (0.1, 0.25, 0.4, 0.55, 0.7)  # Shares of the budget that thinning may get.
#: The estimated error of the first step ahead of training, in budgets; on many samples and on few.
_REACH, _REACH_ON_FEW, _LEAST_REACH = 2.0, 0.6, 0.2
_FEEBLE = 0.8  # Training that leaves more of the loss than this is not tried again.
_FULL = 0.75  # From this share of the budget on, few samples cannot pay for another step.


def spend_budget(state: State, without: Container[type[SearchedPass]]) -> None:
    """Each kind of move is tried on the best float model so far, and alone if that is another.

    Adaptive moves come first, since they gain most, and again on each better model.
    """
    start, context = state.history.start, state.context
    state.secure_a_result()
    if not (thins := state.sees_all and not _thinning_is_futile(state)):
        blind = replace(context.share(0.9), job=replace(context.job, calibration=None))
        start = start.then(Svd(), Svd().run(start.model.clone(), blind))
    plain = state.quantize_and_measure(start)
    if not context.budget:
        return
    if not state.for_size and state.room(plain) < _AT_RISK:
        state.expect_refusal()
    kinds = (x for x in installed(GROUP) if issubclass(x, SearchedPass) and x not in without)
    steps = [kind() for kind in kinds if kind not in (Prune, Svd)]
    state.adaptive = [x for x in steps if x.stage is Stage.ADAPTIVE and not state.for_size]
    cascades = any(isinstance(x, Cascade) for x in state.adaptive) and decides(context.job.task)
    state.adapt(plain)
    if not state.sees_all:
        return
    if cascades and plain.seconds > _EXITS_ARE_FREE:  # No single stage can beat a cascade of it.
        steps = [x for x in steps if not isinstance(x, Trim)]
    room = _SIZE_SHARES[2] if state.for_size else state.room(plain)
    drafts = [(start, plain)]
    # Widths and ranks come last and together, since weighing them takes longest.
    for step in (*(x for x in steps if x.stage is Stage.STRUCTURE), None):
        for draft, trial in drafts[:]:
            if not state.for_size and state.room(trial) < _LEAST_ROOM:
                continue
            if step is None:
                if thins:
                    _thin(state, draft, trial, room)
                continue
            moves = after(draft, step, step.moves(draft.model, context.share(room)))
            found, measured = _try_moves(state, draft, moves, room)
            if found.outcome and measured is state.best_static:
                drafts = [(found.outcome, measured), (start, plain)]


def _thinning_is_futile(state: State) -> bool:
    """A large convolutional network loses the usual budget to the least cut that a few images fit.

    Finding that out takes three times as long as quantizing.
    """
    job, model = state.context.job, state.history.start.model
    few = len(job.calibration or ()) < _FEW_IMAGES and job.multiplies > _LARGE
    if state.for_size or job.settings.targeted or job.task.leeway > 1 or not few:
        return False
    shapes, convs = state.context.shapes(model), (x for x in model.graph if is_op(x, "Conv"))
    if futile := sum(cost.node_multiplies(x, shapes) for x in convs) > job.multiplies / 2:
        state.notes.append("Convolutions were not pruned. For that, give 500 samples or more.")
    return futile


def _try_moves(
    state: State, draft: Outcome, moves: Moves[Any], share: float
) -> tuple[Found, Trial | None]:
    """Search the float model within a share of the budget, and quantize what is found.

    Where adaptive moves need a part of that, a search within the rest comes first.
    """
    if state.history.best.point.drop > state.best_static.point.drop + _LEAST_ROOM:
        found, trial = _search_and_quantize(state, draft, moves, _BESIDE_ADAPTIVE * share)
        if trial is None:
            return found, trial
        moves = replace(moves, first_guess=found.error / _BESIDE_ADAPTIVE)
    return _search_and_quantize(state, draft, moves, share)


def _search_and_quantize(
    state: State, draft: Outcome, moves: Moves[Any], share: float
) -> tuple[Found, Trial | None]:
    found = search(draft.model, moves, state.leaving_time_to_quantize(share))
    if found.outcome is None:
        return found, None
    quantized = replace(moves, build=lambda plan: state.quantize_gently(moves.build(plan)))
    state.fallbacks[:0] = found.fallbacks(quantized)
    state.adapt(trial := state.quantize_and_measure(found.outcome))
    return found, trial


def _thin(state: State, draft: Outcome, trial: Trial, share: float) -> None:
    """Prune and split ``draft``, whose quantized form is ``trial``, by enough to beat the best."""
    moves = state.thinning(draft, trial)
    if state.for_size:
        share, guess = _size_share(state, trial, moves)
        moves = replace(moves, first_guess=guess)
    if not share:
        return
    most = _WORTH_A_STEP * min(state.cost(state.best_static) / state.cost(trial), 1)
    found, _ = _try_moves(state, draft, replace(moves, least_saving=1 - most), share)
    if (thinned := found.outcome) is not None and state.trains:
        state.fallbacks.insert(0, partial(_trained, state, thinned))
    if state.training_pays:
        done = moves.curve.point_within_error(found.error) if thinned else 0
        _thin_and_train(state, moves, done, most, share, found.error_in_budget)


def _trained(state: State, draft: Outcome) -> Outcome | None:
    """The same shape with a part of its loss won back: the first fallback for a thinned model."""
    trained = state.train(draft)
    return None if trained is draft else state.quantize_and_measure(trained).outcome


def _size_share(state: State, trial: Trial, moves: Moves[Any]) -> tuple[float, float]:
    """The share of the budget with which thinning saves more than bits do, and its error."""
    shapes, (widths, in_bits) = moves.curve, state.bits()
    if widths is None or not in_bits:
        return max(state.room(trial), 0), moves.first_guess
    if not shapes.top:
        return 0, 0
    error, drop = state.measure_one(moves)
    in_shapes = error / max(state.share_of(drop), 0.1)
    reach = 1 + (_first_reach(state) / 2 if state.training_pays else 0)

    def size(share: float) -> float:
        thinned = shapes.costs[shapes.point_within_error(share * in_shapes * reach)]
        return thinned * widths.costs[widths.point_within_error((1 - share) * in_bits)]

    best = min(_SIZE_SHARES, key=size)
    return best if size(best) < _WORTH_A_STEP * size(0) else 0, best * in_shapes


def _first_reach(state: State) -> float:
    return _REACH_ON_FEW if state.few_samples else _REACH


def _thin_and_train(
    state: State, moves: Moves[Any], done: int, most: float, share: float, unit: float
) -> None:
    """Thin past the budget and distil, for as long as that wins back enough and measures better.

    The point ``done`` has been measured, and a step must leave at most ``most`` of the first cost.
    An estimated error of ``unit`` fills the ``share`` of the budget that thinning has.
    """
    reach = _first_reach(state)
    while reach >= _LEAST_REACH:
        curve = moves.curve
        floor = curve.point_within_cost(_BOLDEST_STEP * curve.costs[done]) or curve.top
        point = min(curve.point_within_error(curve.errors[done] + reach * unit), floor)
        if curve.costs[point] > min(_WORTH_A_STEP * curve.costs[done], most * curve.costs[0]):
            return
        state.need_time_for_a_step()
        thinned = moves.at(point)
        trained = state.train(thinned)
        before, used = (
            state.share_of(state.context.spent(x.model)) / share for x in (thinned, trained)
        )
        logger.info("A step used %.2f of its budget, and %.2f when trained", before, used)
        if used > max(1, _FEEBLE * before):
            return
        if used <= 1 and (trial := state.quantize_and_measure(trained)) is state.best_static:
            state.adapt(trial)
            if state.few_samples and used > _FULL:
                return
            state.need_time_for_a_step()
            moves, done = state.thinning(trained, trial), 0
            reach, most = reach * min(max(0.7 / max(used, 0.1), 0.5), 2), 1
        elif used < _FULL:  # The step gained nothing, although there was room to quantize in.
            return
        else:
            reach = (curve.errors[point] - curve.errors[done]) / unit / max(2, used**2)
