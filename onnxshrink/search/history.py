"""The finished models that a search has measured, and which of them is best."""

import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxshrink.contract import Fallback, Outcome, Point
from onnxshrink.core.job import Job
from onnxshrink.graph.interface import restore_interface
from onnxshrink.io.models import file_size
from onnxshrink.lowering.lower import lower
from onnxshrink.runtime import timing
from onnxshrink.utils.progress import OutOfTime

logger = logging.getLogger(__name__)

#: Latencies within this ratio, or this many seconds, count as the same.
SAME, _SAME_SECONDS = 1.03, 2e-7
_KEPT = 3  # Models to fall back on, beside the first that was found and the input.
_AS_GIVEN = "No model was found that is better than the input, so this is it."
_TIMING_SECONDS = 1.0


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    point: Point
    timed: ir.Model  #: The lowered model, in the form that loads quickest.

    @property
    def seconds(self) -> float:
        return self.point.latency_ms / 1000


class TrialHistory:
    """Holds the input, and each model that was the best in its time."""

    def __init__(self, cleaned: ir.Model, job: Job) -> None:
        self._job = job
        self.start = Outcome(cleaned, steps=[])
        (seconds,) = timing.latencies([job.original], job.timed(), job.settings.threads)
        bare = job.original.clone()
        restore_interface(bare, job.original)
        self._turn = min(_TIMING_SECONDS, job.settings.time_limit / 30)
        point = Point("input", file_size(bare), 1000 * seconds, 0.0)
        as_given = Outcome(job.original, steps=[], finished=True)
        self._leaders = [Trial(as_given, point, job.original)]
        self._points = [(point, weakref.ref(as_given))]

    @property
    def input(self) -> Trial:
        return self._leaders[0]

    @property
    def best(self) -> Trial:
        return self._leaders[-1]

    def enter(self, outcome: Outcome, drop: float, allowed: bool) -> Trial:
        """Time a model and record it. ``allowed`` says whether its drop is within the budget."""
        trial = self._measure(outcome, drop)
        self._points.append((trial.point, weakref.ref(outcome)))
        logger.info("Measured %s", trial.point)
        if self.improves(trial, self.best, allowed):
            self._leaders = [*self._leaders[:2], *self._leaders[2:][1 - _KEPT :], trial]
        return trial

    def improves(self, new: Trial, old: Trial, allowed: bool) -> bool:
        return self._fits(new) and self._beats(new, old, allowed)

    def _fits(self, trial: Trial) -> bool:
        return trial.point.bytes <= self.input.point.bytes and not self.slower(trial)

    def _measure(self, outcome: Outcome, drop: float) -> Trial:
        job, best = self._job, self.best
        stored = lower(outcome.model, job.backend)
        restore_interface(stored, job.original)
        timed = lower(outcome.model, job.backend, packed=False)
        feeds = job.timed(best.timed, timed)
        # It is timed beside the best so far, so that a change of the machine's load cancels out.
        old, new = timing.latencies([best.timed, timed], feeds, job.settings.threads, self._turn)
        label = ",".join(step.name for step in outcome.steps or ()) or "clean"
        point = Point(label, file_size(stored), best.point.latency_ms * new / old, drop)
        trial = Trial(outcome, point, timed)
        if self.slower(trial):  # Refusing a model is worth a second look, at the input itself.
            old, new = timing.side_by_side(job.original, timed, feeds, job.settings.threads)
            point = replace(point, latency_ms=self.input.point.latency_ms * new / old)
            trial = Trial(outcome, point, timed)
        return trial

    def slower(self, trial: Trial) -> bool:
        """Whether the trial is slower than the input, beyond the noise of timing."""
        return timing.is_slower(self.input.seconds, trial.seconds)

    def shortfall(self, trial: Trial) -> float:
        """By what factor a model misses the target; at most 1 if it reaches it."""
        settings = self._job.settings
        if settings.target_size is not None:
            return trial.point.bytes / settings.target_size
        assert settings.target_speedup is not None
        return SAME * settings.target_speedup * trial.seconds / self.input.seconds

    def _beats(self, new: Trial, old: Trial, allowed: bool) -> bool:
        if self._job.settings.targeted:
            ranks = ((max(self.shortfall(each), 1), each.point.drop) for each in (new, old))
            return next(ranks) < next(ranks)
        smaller = new.point.bytes < old.point.bytes
        if self._job.settings.goal == "size":
            return allowed and smaller
        slow, fast = max(new.seconds, old.seconds), min(new.seconds, old.seconds)
        # The first smaller model need only be no slower: the input saves nothing.
        tie = slow <= SAME * fast + _SAME_SECONDS or (old is self.input and slow == new.seconds)
        return allowed and (smaller if tie else new.seconds < old.seconds)

    def outcome(
        self, notes: list[str], fallbacks: Sequence[Fallback], spares: Sequence[Fallback]
    ) -> Outcome:
        """The best model, with the fallbacks that follow if the gate refuses it.

        Their order is: the thinned models that were best before, ``fallbacks``, the models that
        are only quantized, ``spares``, and the input. Each model is followed by its own fallbacks.
        """

        def reported(outcome: Outcome) -> Outcome:
            frontier = [replace(p, chosen=source() is outcome) for p, source in self._points]
            said = [*outcome.notes, *notes, *([_AS_GIVEN] if outcome.finished else [])]
            return replace(outcome, notes=said, frontier=frontier, fallbacks=())

        def in_time(each: Outcome | Fallback) -> Outcome | None:
            if not callable(each):
                return reported(each)
            try:
                made = each()
            except OutOfTime:
                return None
            return reported(made) if made and self._fits(self._measure(made, math.nan)) else None

        def backwards(outcomes: list[Outcome]) -> list[Outcome | Fallback]:
            line: list[Outcome | Fallback] = []
            for leader in reversed(outcomes):
                line += [leader, *leader.fallbacks]
            return line

        given, *found = (trial.outcome for trial in self._leaders)
        best = reported(self.best.outcome)
        if self._job.settings.targeted or not found:
            return best
        plain = next((at for at, each in enumerate(found) if len(each.steps or ()) > 1), len(found))
        line = [*backwards(found[plain:]), *fallbacks, *backwards(found[:plain]), *spares, given]
        rest = (each for each in line if each is not self.best.outcome)
        return replace(best, fallbacks=[partial(in_time, each) for each in rest])
