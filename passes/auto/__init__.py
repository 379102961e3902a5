"""``auto``: search over what the other passes offer."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir
from pydantic import Field

from onnxshrink.context import Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.errors import UsageError
from onnxshrink.progress import OutOfTime
from onnxshrink.ranks import rank_count
from onnxshrink.settings import Settings

from ..finetune import Finetune, can_train
from .board import Board
from .clock import Clock
from .finisher import QUICK, unfitted
from .search import Search
from .targets import reach_size, reach_speedup

_UNGATED_AIM = 0.9  # The share of the default budget that the search aims at with the gate off.


class Auto(Pass):
    """Find the fastest model within the quality budget or, with --goal size, the smallest.

    Chooses widths, ranks, kernels and bits for each layer, by damage against time measured on
    this machine. If torch is installed, it goes on in steps and distils between them. At the time
    limit, and on Ctrl-C, it gives the best model so far. That is never slower or larger than the
    input.
    """

    name = "auto"
    stage = Stage.GRID
    searches = True

    train: bool | None = Field(
        None, description="Distil between steps. By default if torch and samples allow it."
    )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """It takes what the others do, so it is not listed beside them."""
        return {}

    def check_setup(self, settings: Settings) -> None:
        if rank_count() > 1:
            raise UsageError(
                "auto cannot run under torchrun, whose processes would disturb each other's "
                "timings. Run it alone with --save-recipe, then use --recipe under torchrun."
            )
        if self.train:
            Finetune().check_setup(settings)

    def check_model(self, model: ir.Model, context: Context) -> None:
        if self.train:
            Finetune().check_model(model, context)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        job, settings = context.job, context.job.settings
        if not (job.gated or job.task.lead.default_limit or settings.targeted):
            raise UsageError("auto needs a budget to search within. Give --max-drop a number.")
        clock = Clock(job)
        # A target is reached whatever that costs, and the gate then has its say.
        aim = None if settings.targeted and not job.gated else context.budget or _UNGATED_AIM
        inner = Context(job.tracked(clock.track), aim, probed=context.probed)
        board = Board(model, job)
        trains = can_train(model, context) if self.train is None else self.train
        search = Search(inner, board, clock, trains)
        notes = []
        try:
            if settings.target_size is not None:
                reach_size(search, settings.target_size)
            elif settings.target_speedup is not None:
                reach_speedup(search, settings.target_speedup)
            # A target that came at too high a price may yet be within reach from the other side.
            if not settings.targeted or (aim is not None and board.best.point.drop > aim):
                search.spend_budget()
        except (OutOfTime, KeyboardInterrupt) as end:
            late = isinstance(end, OutOfTime)
            why = "The time limit ended the search." if late else "The search was interrupted."
            notes.append(f"{why} This is the best model that it found.")
            search.retreats.clear()  # They would search on.
        if job.fit is None:
            notes.append("Without data, auto cannot prune or go below 8 bits. Give --data.")
        spares = [partial(unfitted, x, board.start, job.until(job.deadline)) for x in QUICK[1:]]
        return board.outcome(notes, search.retreats, spares)
