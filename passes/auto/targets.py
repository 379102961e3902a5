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
_WORTH_THINNING = 0.8  # As a share of the damage that fewer bits alone would do.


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
    damage = _narrow(search, board.start, quantizer, entry, size)
    widths, offers = quantizer.ladder_of_widths(entry.outcome), search.offers(board.start, entry)
    shapes, fixed = offers.ladder, max(entry.point.bytes - widths.costs[0], 0)

    def harm(rung: int) -> float:
        left = shapes.costs[rung] / shapes.costs[0]
        bits = widths.rung_costing(_AIM * size / left - fixed)
        recovered = 0.5 if search.trains else 1.0
        return math.inf if bits is None else recovered * shapes.damages[rung] + widths.damages[bits]

    rung = min(range(shapes.top + 1), key=harm)
    if math.isinf(harm(rung)):
        rung = shapes.top
    elif harm(rung) > _WORTH_THINNING * damage:
        return
    for _ in range(_ATTEMPTS):
        draft = offers.build(shapes.plan(rung))
        draft = search.train(draft) if search.trains else draft
        _narrow(search, draft, *_wide(search, draft), size)
        if (shortfall := board.shortfall(board.best)) <= 1 or rung == shapes.top:
            break
        rung = shapes.rung_costing(_CLOSE_ENOUGH * shapes.costs[rung] / shortfall) or shapes.top


def _wide(search: Search, draft: Outcome) -> tuple[Quantizer, Entry]:
    quantizer = search.quantizer(draft, search.context)
    wide = quantizer.fastest(search.context.share(quantizer.KERNEL_SHARE))
    return quantizer, search.enter(draft.then(Quant(), wide))


def _narrow(search: Search, draft: Outcome, quantizer: Quantizer, wide: Entry, size: int) -> float:
    """Take bits away until the file is small enough. Returns the damage that this does."""
    ladder, rung, found = quantizer.ladder_of_widths(wide.outcome), 0, wide.point.bytes
    reached = found <= size
    for _ in range(_ATTEMPTS * quantizer.survey.packs):
        if reached or rung == ladder.top:
            break
        rung = ladder.rung_costing(ladder.costs[rung] + _AIM * size - found) or ladder.top
        found = search.enter(draft.then(Quant(), quantizer.build(ladder.plan(rung)))).point.bytes
        reached = found <= size
    return ladder.damages[rung] if reached else math.inf
