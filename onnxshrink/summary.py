"""From a finished run to its report."""

from __future__ import annotations

import time

from onnxshrink.graph import cost
from onnxshrink.graph.io import file_size
from onnxshrink.job import Job
from onnxshrink.manager import Verdict
from onnxshrink.metrics.base import Score
from onnxshrink.report.record import Figures, Quality, Report
from onnxshrink.runtime import session
from onnxshrink.runtime.environment import environment


def summarize(job: Job, verdict: Verdict, original_size: int, start: float) -> Report:
    run, (slow, fast) = verdict.run, verdict.latency
    before, after = session.loaded(job.original), session.loaded(run.lowered)
    return Report(
        before=Figures(original_size, job.multiplies, 1000 * slow, before.weight_bytes),
        after=Figures(file_size(run.lowered), run.multiplies, 1000 * fast, after.weight_bytes),
        quality=quality_of(job, verdict.score),
        compute_layers=cost.weighted_products(run.model),
        integer_layers=after.integer_kernels,
        input_shapes=timed_shapes(job),
        passes=run.records,
        notes=[*job.judge.samples.notes, *verdict.notes],
        settings=job.settings.model_dump(mode="json"),
        environment=environment(),
        seconds=time.perf_counter() - start,
    )


def timed_shapes(job: Job) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in job.feed.items()}


def quality_of(job: Job, score: Score) -> Quality:
    """The judge's score, held to the job's limit."""
    return Quality(
        metric=job.metric.name,
        unit=job.metric.unit,
        reason=job.metric_reason,
        drop=score.drop,
        uncertainty=score.uncertainty,
        limit=job.limit,
        passed=bool(job.limit is None or score.drop <= job.limit),
        estimated=score.estimated,
        synthetic=job.judge.samples.synthetic,
        samples=len(job.judge.samples),
        before=score.before,
        after=score.after,
        agreement=score.agreement,
    )
