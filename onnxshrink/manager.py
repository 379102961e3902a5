"""Running a pipeline: each pass on its own copy, timed and recorded, then through the gate."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.context import Context, matches
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.errors import UsageError
from onnxshrink.graph import cost
from onnxshrink.graph.interface import restore_interface
from onnxshrink.graph.io import tensor_bytes
from onnxshrink.graph.layers import find_layers
from onnxshrink.graph.lowering import lower
from onnxshrink.interrupts import first_interrupt_ignored
from onnxshrink.job import Job
from onnxshrink.metrics.base import Score
from onnxshrink.ranks import agreed
from onnxshrink.report.record import PassRecord
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.timing import latencies

logger = logging.getLogger(__name__)

_RETRIES, _LAST_CUT = 2, 0.2
_RESERVE = 0.1  # The share of the limit that is kept for each later lossy pass.
#: A result is slower than the original beyond doubt past this ratio and this many seconds.
_SLOWER, _SLOWER_BY = 1.1, 20e-6


@dataclass
class Run:
    """The state after some passes."""

    model: ir.Model  #: The working model.
    lowered: ir.Model
    multiplies: int
    records: list[PassRecord] = field(default_factory=list)
    steps: list[Pass] = field(default_factory=list)  #: They give this model without a search.
    #: Ever gentler results of the last pass. Each is made when it is asked for, and only once.
    fallbacks: Iterator[Run] = field(default_factory=lambda: iter(()))
    as_given: bool = False  #: Whether the model is the original.


@dataclass(frozen=True)
class Verdict:
    run: Run
    score: Score
    latency: tuple[float, float]  #: Seconds, of the original and of the result.
    notes: list[str]


def run_pipeline(
    job: Job, passes: list[Pass], student: ir.Model | None, ending: ExitStack
) -> Verdict:
    """Run the passes on the original, or on a student that is to stand in for it.

    Where a result is too lossy or too slow, and a pass had a choice, redo it. ``ending``
    lasts until the caller has the result.
    """
    if job.limit is None and not job.search_seconds and not any(step.steers() for step in passes):
        job = job.fitting_on_all()
    source = student or job.original
    cleaned = _apply(job, Run(source, source, 0), passes[0], Context(job, None))
    _check_exclusions(job, cleaned.model)
    for step in passes[1:]:
        step.check_model(cleaned.model, Context(job, None))
    notes: list[str] = []
    if searched := passes[-1].searches:  # Once and for all: Ctrl-C only ends that.
        run, _ = _through(job, cleaned, passes, job.limit, keep_kernels=False)
        ending.enter_context(first_interrupt_ignored())
        run, score = _judged(job, run, notes)
    else:
        run, score = _within_budget(job, cleaned, passes, notes, keep_kernels=False)
    latency = _latency(job, run, 0.4)
    while (
        searched
        and _slower(latency)
        and _slower(latency := _latency(job, run, 1.5))
        and (gentler := _gentler(run))
    ):
        run, score = _judged(job, gentler, notes)
        latency = _latency(job, run, 0.4)
    # Without a grid there are no kernels to give up, and training again would gain nothing.
    stages = {step.stage for step in passes}
    redoable = Stage.GRID in stages or stages == {Stage.LOSSLESS, Stage.STRUCTURE}
    redoable &= not any(step.searches or step.plan for step in passes)  # Chosen already.
    if redoable and _slower(latency) and _slower(latency := _latency(job, run, 1.5)):
        plain_notes = [
            f"The first result was {latency[1] / latency[0]:.2f}x as slow as the original here, "
            "so layers keep their float kernels unless an option says otherwise."
        ]
        plain, plain_score = _within_budget(job, cleaned, passes, plain_notes, keep_kernels=True)
        plain_latency = _latency(job, plain, 1.5)
        if _SLOWER * plain_latency[1] / plain_latency[0] < latency[1] / latency[0]:
            run, score, latency, notes = plain, plain_score, plain_latency, plain_notes
    if _slower(latency) and not run.as_given:
        notes.append("The result is slower than the original on this machine.")
    return Verdict(run, score, latency, notes)


def _latency(job: Job, run: Run, seconds: float) -> tuple[float, float]:
    models = [job.original, run.lowered]
    before, after = agreed(lambda: latencies(models, job.feed, job.settings.threads, seconds))
    return before, after


def _slower(latency: tuple[float, float]) -> bool:
    return latency[1] > max(_SLOWER * latency[0], latency[0] + _SLOWER_BY)


def _within_budget(
    job: Job, run: Run, passes: list[Pass], notes: list[str], keep_kernels: bool
) -> tuple[Run, Score]:
    limit, retries = job.limit, 0
    while True:
        context = Context(job, limit)
        run, restart = _through(job, run, passes, limit, keep_kernels)
        run, score = _judged(job, run, notes)
        if job.limit is None or limit is None or score.drop <= job.limit:
            return run, score
        if restart is None or retries == _RETRIES or context.out_of_time():
            return run, score
        believed = context.drop(run.model)
        if believed > job.limit:  # The searches saw this coming, and could do no better.
            return run, score
        notes.append(_second_try(score))
        run, retries = restart, retries + 1
        cut = min(0.6, max(job.limit / score.drop, 0.2))
        # A second miss shows harm that the steering samples hardly see, and no try follows.
        limit = min(limit, believed) * (min(cut, _LAST_CUT) if retries == _RETRIES else cut)


def _through(
    job: Job, run: Run, passes: list[Pass], limit: float | None, keep_kernels: bool
) -> tuple[Run, Run | None]:
    """The state after the remaining passes, and that before the first which the budget steered."""
    restart = None
    for index in range(len(run.records), len(passes)):
        context = Context(job, _budget(limit, passes[index + 1 :]), keep_kernels)
        before, run = run, _apply(job, run, passes[index], context)
        restart = restart or (before if context.steered else None)
    return run, restart


def _judged(job: Job, run: Run, notes: list[str]) -> tuple[Run, Score]:
    """The run or, if the gate refuses that, the first of its fallbacks that passes."""
    score = job.judge.measure(run.lowered, "Judging the result")
    if job.limit is None or score.drop <= job.limit or not (gentler := _gentler(run)):
        return run, score
    notes.append(_second_try(score))
    return _judged(job, gentler, notes)


def _gentler(run: Run) -> Run | None:
    found = next(run.fallbacks, None)
    return found and replace(found, fallbacks=run.fallbacks)


def _second_try(score: Score) -> str:
    return (
        f"A bolder result lost {score.drop:.2f} on the held-out samples and was redone, so "
        "those samples have had a say in this one."
    )


def _budget(limit: float | None, later: list[Pass]) -> float | None:
    if limit is None or any(each.stage is Stage.RECOVERY for each in later):
        return None
    lossy = sum(each.stage is not Stage.LOSSLESS for each in later)
    return limit * (1 - _RESERVE) ** lossy


def _apply(job: Job, run: Run, step: Pass, context: Context) -> Run:
    logger.info("Running %s", step.spec())
    start = time.perf_counter()
    outcome = step.run(run.model.clone(), context)
    return _after(job, run, step, outcome, time.perf_counter() - start, context.probed)


def _after(
    job: Job, run: Run, step: Pass, outcome: Outcome, seconds: float, probed: dict[str, float]
) -> Run:
    lowered = (
        outcome.model.clone() if outcome.finished else lower(outcome.model, job.settings.portable)
    )
    restore_interface(lowered, job.original)
    multiplies = run.multiplies
    reshaped = (step.stage is Stage.STRUCTURE and outcome.changed) or outcome.steps is not None
    if not run.records or step.stage is Stage.LOSSLESS or reshaped:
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
    gentler = filter(None, (make() for make in outcome.fallbacks))
    fallbacks = (_after(job, run, step, each, seconds, probed) for each in gentler)
    return Run(
        outcome.model,
        lowered,
        multiplies,
        [*run.records, record],
        steps,
        fallbacks,
        outcome.finished,
    )


def _check_exclusions(job: Job, model: ir.Model) -> None:
    layers = find_layers(model)
    for pattern in job.settings.exclude:
        if not any(matches(pattern, layer) for layer in layers):
            examples = ", ".join(repr(layer.name) for layer in layers[:5])
            raise UsageError(
                f"The exclude pattern {pattern!r} matches no layer. Layers have names such as "
                f"{examples}; use * for any text."
            )
