"""``auto``: search over what the other passes offer."""

import onnx_ir as ir
from pydantic import Field

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.core.settings import Settings
from onnxshrink.search.driver import CUT_SHORT
from onnxshrink.search.history import TrialHistory
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.progress import OutOfTime
from onnxshrink.utils.torchrun import rank_count

from ..cascade import Cascade
from ..finetune import Finetune, can_train, pays
from .budget import spend_budget
from .state import State
from .targets import reach_size, reach_speedup

_INTERRUPTED = "The search was interrupted. This is the best model that it found."
_UNGATED_AIM = 0.9  # The share of the default budget that the search aims at with the gate off.


class Auto(Pass):
    """Find the fastest model within the quality budget or, with --goal size, the smallest.

    Chooses widths, ranks, kernels and bits for each layer, by estimated error against time
    measured on this machine. If torch is installed, it goes on in steps and distils between them.
    At the time limit, and on Ctrl-C, it gives the best model so far. That is never slower or
    larger than the input.
    """

    name = "auto"
    stage = Stage.GRID
    searches = True

    train: bool | None = Field(
        None, description="Distil between steps. By default with torch, where that can pay."
    )
    cascade: bool = Field(True, description="Answer easy inputs early. False gives even latency.")

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """``auto`` applies wherever another pass does, so ``inspect`` does not list it."""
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
        # A target is reached whatever that costs, and the gate then has its say.
        aim = None if settings.targeted and not job.gated else context.budget or _UNGATED_AIM
        history = TrialHistory(model, job)
        trains = can_train(model, context) if self.train is None else self.train
        state = State(Context(job, aim, probed=context.probed), history, trains)
        state.training_pays = trains and (bool(self.train) or pays(model, context))
        notes = state.notes
        try:
            if settings.target_size is not None:
                reach_size(state, settings.target_size)
            elif settings.target_speedup is not None:
                reach_speedup(state)
            # Where a target was missed or lost too much, the other moves may reach it.
            best = history.best
            if not settings.targeted or (
                aim and (best.point.drop > aim or history.shortfall(best) > 1)
            ):
                spend_budget(state, [] if self.cascade else [Cascade])
        except (OutOfTime, KeyboardInterrupt) as end:
            notes.append(CUT_SHORT if isinstance(end, OutOfTime) else _INTERRUPTED)
            state.fallbacks.clear()  # Making them would take more searching.
        state.searching = False
        if job.calibration is None:
            notes.append("Without data, auto cannot prune or go below 8 bits. Give --data.")
        return history.outcome(notes, state.fallbacks, state.spares)
