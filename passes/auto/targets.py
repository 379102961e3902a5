"""The goal from the other side: reach a size or a speed, and lose as little as possible."""

from __future__ import annotations

import math

from onnxshrink.contract import Outcome

from ..quant import Quant
from ..quant.search import Quantizer
from .board import Entry
from .search import Search

_ATTEMPTS = 5
_AIM = 0.985  # Each correction goes a little past the target, so that it is not missed again.
_CLOSE_ENOUGH = 0.9


def reach_speedup(search: Search, speedup: float) -> None:
    board = search.board
    if board.shortfall(board.input) <= 1:
        return
    search.make_sure()
    entry = search.finish(board.start)
    if board.shortfall(entry) <= 1 or search.context.job.fit is None:
        return
    offers, tried = search.offers(board.start, entry), set[int]()
    ladder, wanted = offers.ladder, offers.ladder.costs[0] / board.shortfall(entry)
    for _ in range(_ATTEMPTS):
        rung = ladder.rung_costing(_AIM * wanted) or ladder.top
        if not rung or rung in tried:
            break
        tried.add(rung)
        draft = offers.build(ladder.plan(rung))
        shortfall = board.shortfall(search.finish(draft, backing_off=False))
        if shortfall <= 1 and search.trains and (trained := search.train(draft)) is not draft:
            search.finish(trained, backing_off=False)
        if _CLOSE_ENOUGH <= shortfall <= 1:
            break
        wanted = ladder.costs[rung] / shortfall


def reach_size(search: Search, size: int) -> None:
    board = search.board
    if board.shortfall(board.input) <= 1:
        return
    search.make_sure()
    quantizer, entry = _wide(search, board.start)
    if board.shortfall(entry) <= 1 or search.context.job.fit is None:
        return
    per_bit = _narrow(search, board.start, quantizer, entry, size)
    widths, offers = quantizer.ladder_of_widths(entry.outcome), search.offers(board.start, entry)
    shapes, fixed = offers.ladder, max(entry.point.bytes - widths.costs[0], 0)
    if not shapes.top:
        return
    per_shape, wanted, tried = _rate(*search.probe(offers)), _AIM * size, {0}

    def harm(rung: int) -> tuple[float, int]:
        bits = widths.rung_costing(wanted * shapes.costs[0] / shapes.costs[rung] - fixed)
        if bits is None:
            return math.inf, -rung
        return per_shape * shapes.damages[rung] + per_bit * widths.damages[bits], rung

    # Thinning makes the remaining weights more sensitive, so each try corrects both rates.
    for _ in range(_ATTEMPTS):
        if (rung := min(range(shapes.top + 1), key=harm)) in tried:
            break
        tried.add(rung)
        draft = offers.build(shapes.plan(rung))
        draft = search.train(draft) if search.trains else draft
        quantizer, entry = _wide(search, draft)
        per_shape = _rate(shapes.damages[rung], entry.point.drop)
        per_bit = _narrow(search, draft, quantizer, entry, size) or per_bit
        if (shortfall := board.shortfall(board.best)) > 1:
            wanted *= _CLOSE_ENOUGH / shortfall


def _rate(damage: float, drop: float, before: float = 0.0) -> float:
    """The loss for each unit of damage."""
    return min(max(drop - before, 1e-9), 1e9) / max(damage, 1e-12)


def _wide(search: Search, draft: Outcome) -> tuple[Quantizer, Entry]:
    quantizer = search.quantizer(draft, search.context)
    wide = quantizer.fastest(search.context.share(quantizer.KERNEL_SHARE))
    return quantizer, search.enter(draft.then(Quant(), wide))


def _narrow(search: Search, draft: Outcome, quantizer: Quantizer, wide: Entry, size: int) -> float:
    """Take bits away until the file is small enough. Returns the rate of that loss, or 0."""
    ladder, rung, entry = quantizer.ladder_of_widths(wide.outcome), 0, wide
    for _ in range(_ATTEMPTS * quantizer.survey.packs):
        if entry.point.bytes <= size or rung == ladder.top:
            break
        wanted = ladder.costs[rung] + _AIM * size - entry.point.bytes
        rung = ladder.rung_costing(wanted) or ladder.top
        entry = search.enter(draft.then(Quant(), quantizer.build(ladder.plan(rung))))
    return _rate(ladder.damages[rung], entry.point.drop, wide.point.drop) if rung else 0.0
