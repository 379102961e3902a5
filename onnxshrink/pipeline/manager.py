"""Running passes: each on its own copy of the model, in its share of the time, and recorded."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.core.job import Job
from onnxshrink.graph.interface import restore_interface
from onnxshrink.io.models import tensor_bytes
from onnxshrink.layers import cost
from onnxshrink.lowering.lower import lower
from onnxshrink.report.record import PassRecord
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.progress import OutOfTime, is_past

logger = logging.getLogger(__name__)

#: Shares of the time that is left: for the passes after this one, and for its quick stand-in.
_FOR_LATER, _FOR_STAND_IN = 0.35, 0.1
_CLEANINGS = 2  # A stand-in takes about this many times as long as the first pass has.
_LATE = "The time limit ended {} before its first result. Raise --time-limit."
_REFUSED = "No model from the search of {} was shown to be within the budget."


@dataclass
class Run:
    """The state after some passes."""

    model: ir.Model  #: The working model.
    lowered: ir.Model
    multiplies: int
    records: list[PassRecord] = field(default_factory=list)
    steps: list[Pass] = field(default_factory=list)  #: The passes that repeat it without a search.
    #: Ever gentler results of the last pass. Each is made when it is asked for, and only once.
    fallbacks: Iterator[Run] = field(default_factory=lambda: iter(()))
    as_given: bool = False  #: Whether the model is the original.
    hurried: bool = False  #: Whether time ran out in the last pass, before its first result.

    def gentler(self) -> Run | None:
        found = next(self.fallbacks, None)
        return found and replace(found, fallbacks=self.fallbacks)


def apply(run: Run, step: Pass, context: Context, last: bool = True) -> Run:
    """Run one pass. If its time runs out, its quick stand-in takes its place."""
    logger.info("Running %s", step.spec())
    job, start, hurried = context.job, time.perf_counter(), False
    # Cleaning counts as loading. Training and auto keep the time limit by themselves.
    if step.stage in (Stage.LOSSLESS, Stage.RECOVERY) or step.searches:
        outcome = step.run(run.model.clone(), context)
    else:
        end = ahead_of(job.deadline, 0 if last else _FOR_LATER)
        needed = _CLEANINGS * run.records[0].seconds if step.stand_ins() else 0
        context.job = job.until(min(ahead_of(end, _FOR_STAND_IN), end - needed))
        try:
            context.job.keep_time()
            outcome = step.run(run.model.clone(), context)
        except OutOfTime:
            hurried = True
            outcome = _stand_in(run, step, 0, job.until(end), _LATE.format(step.name))
        finally:
            context.job = job
    after = _after(job, run, step, outcome, time.perf_counter() - start, context.probed)
    return replace(after, hurried=hurried)


def apply_stand_in(run: Run, step: Pass, level: int, job: Job) -> Run:
    """Run the pass's stand-in of this level. Past the last of them, the model stays as it is."""
    start = time.perf_counter()
    note = (_LATE if is_past(job.deadline) else _REFUSED).format(step.name)
    outcome = _stand_in(run, step, level, job.until(job.deadline), note)
    return _after(job, run, step, outcome, time.perf_counter() - start, {})


def ahead_of(deadline: float, share: float) -> float:
    """The moment at which only this share of the time until the deadline is left."""
    return deadline - share * max(deadline - time.monotonic(), 0)


def _stand_in(run: Run, step: Pass, level: int, job: Job, note: str) -> Outcome:
    for quick in () if is_past(job.deadline) else step.stand_ins()[level : level + 1]:
        try:
            outcome = quick.run(run.model.clone(), Context(replace(job, calibration=None), None))
        except OutOfTime:
            break
        notes = [*outcome.notes, f"{note} In its place, {quick.spec()} ran without the samples."]
        return replace(outcome, notes=notes, steps=outcome.repeating(quick))
    why = "no time left" if is_past(job.deadline) else "nothing shown to be within the budget"
    return replace(Outcome.unchanged(run.model, why), notes=[f"{note} It changed nothing."])


def _after(
    job: Job, run: Run, step: Pass, outcome: Outcome, seconds: float, probed: dict[str, float]
) -> Run:
    if outcome.model is run.model:
        lowered = run.lowered
    else:
        lowered = outcome.model.clone() if outcome.finished else lower(outcome.model, job.backend)
        restore_interface(lowered, job.original)
    multiplies = run.multiplies
    reshaped = (
        step.stage in (Stage.STRUCTURE, Stage.ADAPTIVE) and outcome.changed
    ) or outcome.steps
    if not run.records or step.stage is Stage.LOSSLESS or reshaped or outcome.finished:
        multiplies = cost.multiplies(outcome.model, observe_shapes(outcome.model, job.feed))
    record = PassRecord(
        spec=step.spec(),
        seconds=seconds,
        weight_bytes=tensor_bytes(lowered),
        multiplies=multiplies,
        changed=outcome.changed,
        untouched=outcome.untouched,
        notes=outcome.notes,
        sensitivity=probed,
        curve=outcome.curve,
        frontier=outcome.frontier,
    )
    steps = run.steps[:1] if outcome.finished else [*run.steps, *outcome.repeating(step)]

    def fallbacks() -> Iterator[Run]:
        for make in outcome.fallbacks:
            try:
                made = make()
            except OutOfTime:
                continue
            if made is not None:
                yield _after(job, run, step, made, seconds, probed)

    records = [*run.records, record]
    return Run(outcome.model, lowered, multiplies, records, steps, fallbacks(), outcome.finished)
