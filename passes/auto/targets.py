"""Reaching a target size or speed, with as little loss as possible."""

import math

from onnxshrink.contract import Outcome
from onnxshrink.search.driver import reach
from onnxshrink.search.history import Trial

from ..quant import Quant, Quantizer
from .state import State

_ATTEMPTS = 5
_AIM = 0.985  # The share of the target size that a plan is chosen for.
_CORRECTION = 0.9  # After a miss, the next plan is chosen for this share of what would just do.


def reach_speedup(state: State) -> None:
    history = state.history
    if history.shortfall(history.input) <= 1:
        return
    state.secure_a_result()
    plain = state.quantize_and_measure(history.start)
    if history.shortfall(plain) <= 1 or state.context.job.calibration is None:
        return
    moves = state.thinning(history.start, plain)

    def attempt(point: int) -> float:
        trial = state.quantize_and_measure(draft := moves.at(point), share=None)
        reached = history.shortfall(trial) <= 1
        if reached and state.trains and (trained := state.train(draft)) is not draft:
            state.quantize_and_measure(trained, share=None)
        return trial.seconds

    reach(moves.curve, plain.seconds, plain.seconds / history.shortfall(plain), attempt)


def reach_size(state: State, size: int) -> None:
    history = state.history
    if history.shortfall(history.input) <= 1:
        return
    state.secure_a_result()
    quantizer, trial = _wide(state, history.start)
    if history.shortfall(trial) <= 1 or state.context.job.calibration is None:
        return
    per_bit = _narrow(state, history.start, quantizer, trial, size)
    widths, moves = quantizer.curve_of_widths(trial.outcome), state.thinning(history.start, trial)
    shapes, fixed = moves.curve, max(trial.point.bytes - widths.costs[0], 0)
    if not shapes.top:
        return
    per_shape, wanted, tried = _rate(*state.measure_one(moves)), _AIM * size, {0}

    def harm(point: int) -> tuple[float, int]:
        bits = widths.point_within_cost(wanted * shapes.costs[0] / shapes.costs[point] - fixed)
        if bits is None:
            return math.inf, -point
        return per_shape * shapes.errors[point] + per_bit * widths.errors[bits], point

    # Thinning makes the remaining weights more sensitive, so each try corrects both rates.
    for _ in range(_ATTEMPTS):
        if (point := min(range(shapes.top + 1), key=harm)) in tried:
            break
        tried.add(point)
        draft = moves.at(point)
        draft = state.train(draft) if state.trains else draft
        quantizer, trial = _wide(state, draft)
        per_shape = _rate(shapes.errors[point], trial.point.drop)
        per_bit = _narrow(state, draft, quantizer, trial, size) or per_bit
        if (shortfall := history.shortfall(history.best)) > 1:
            wanted *= _CORRECTION / shortfall


def _rate(error: float, drop: float, before: float = 0.0) -> float:
    """The share of the budget that each unit of estimated error uses."""
    return min(max(drop - before, 1e-9), 1e9) / max(error, 1e-12)


def _wide(state: State, draft: Outcome) -> tuple[Quantizer, Trial]:
    quantizer = state.quantizer(draft, state.context)
    wide = quantizer.fastest(state.context.share(quantizer.KERNEL_SHARE))
    return quantizer, state.measure(draft.then(Quant(), wide))


def _narrow(state: State, draft: Outcome, quantizer: Quantizer, wide: Trial, size: int) -> float:
    """Take bits away until the file is small enough. Returns the rate of that loss, or 0."""
    curve, last = quantizer.curve_of_widths(wide.outcome), wide

    def attempt(point: int) -> float:
        nonlocal last
        last = state.measure(draft.then(Quant(), quantizer.build(curve.plan(point))))
        return last.point.bytes

    if wide.point.bytes <= size or not quantizer.analysis.packs:
        return 0.0
    point = reach(curve, wide.point.bytes, size, attempt)
    return _rate(curve.errors[point], last.point.drop, wide.point.drop) if point else 0.0
