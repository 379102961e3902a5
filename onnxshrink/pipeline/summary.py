"""From a finished run to its report."""

import math
import time
from dataclasses import replace

import numpy as np

from onnxshrink.core.job import Job
from onnxshrink.evaluation.evidence import Assessment, Change, Score
from onnxshrink.io.models import file_size
from onnxshrink.layers import cost
from onnxshrink.pipeline.leftovers import leftovers
from onnxshrink.pipeline.verdict import Verdict
from onnxshrink.report.document import Report
from onnxshrink.report.record import ChangedSample, Check, Figures, PassRecord, Quality
from onnxshrink.runtime import session, timing
from onnxshrink.runtime.environment import environment

_LISTED, _LARGEST = 200, 10  # Most samples to list: with another answer, and with other values.
_PICTURED = 24


def summarize(job: Job, verdict: Verdict, original_size: int, start: float) -> Report:
    run, (slow, fast) = verdict.run, verdict.latency
    before, after = session.loaded(job.original), session.loaded(run.lowered)
    headline = _headline(job, verdict.assessment, verdict.bounded)
    feeds, tails = job.timed(job.original, run.lowered), [list[float]()] * 2
    if len(feeds) > 1 and timing.branches(run.lowered):
        times = timing.times_by_feed([job.original, run.lowered], feeds, job.settings.threads)
        tails = [np.percentile(1000 * each, [95, 100]).tolist() for each in times]
    notes = [*job.test.samples.notes, *verdict.notes, *leftovers(job, run, original_size, slow)]
    if (
        verdict.assessment.early_share
        and tails[1]
        and timing.is_slower(*(x[1] / 1000 for x in tails))
    ):
        notes.append(
            "The slowest input takes longer than in the original. Leave out cascade to avoid that."
        )
    return Report(
        before=Figures(original_size, job.multiplies, 1000 * slow, before.weight_bytes, *tails[0]),
        after=Figures(
            file_size(run.lowered), run.multiplies, 1000 * fast, after.weight_bytes, *tails[1]
        ),
        quality=quality_of(job, verdict.assessment, verdict.bounded, verdict.looks),
        compute_layers=cost.weighted_products(run.model),
        integer_layers=after.integer_kernels,
        input_shapes=timed_shapes(job),
        passes=[_in_units(record, headline) for record in run.records],
        notes=notes,
        settings=job.settings.model_dump(mode="json"),
        environment=environment(),
        seconds=time.perf_counter() - start,
        timed_samples=len(feeds),
        early_share=verdict.assessment.early_share,
    )


def _in_units(record: PassRecord, headline: Score) -> PassRecord:
    """The record with its frontier in the metric's unit, in place of shares of the budget."""
    points = [replace(point, drop=headline.scale.drop(point.drop)) for point in record.frontier]
    return replace(record, frontier=points)


def timed_shapes(job: Job) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in job.feed.items()}


def _headline(job: Job, assessment: Assessment, bounded: bool) -> Score:
    """The check that fails, or else the worst output by its own metric."""
    if job.gated and not assessment.passes(bounded):
        return assessment.worst(bounded)
    own = [x for x in assessment.scores if not x.is_guard and not x.derived] or assessment.scores
    return Assessment(own).worst(bounded)


def quality_of(job: Job, assessment: Assessment, bounded: bool = False, looks: int = 1) -> Quality:
    """The scores on the test split, held to the job's limits."""
    score = _headline(job, assessment, bounded)
    metrics = (x for x in job.task.metrics if (x.output, x.title) == (score.output, score.metric))
    own = (x for x in assessment.scores if (x.output, x.scale.name) == (score.output, score.metric))
    evidence = next(own, score).evidence
    floor = max((x.scale.share(x.floor) for x in assessment.scores), default=0.0)
    changes = _changes(job, assessment)
    return Quality(
        metric=score.metric,
        unit=score.scale.unit,
        reason=next(metrics, job.task.lead).reason,
        drop=score.drop,
        uncertainty=score.uncertainty,
        limit=score.scale.limit if job.gated else None,
        passed=not job.gated or assessment.passes(bounded),
        estimated=score.evidence is not None and score.evidence.estimated,
        synthetic=job.test.samples.synthetic,
        samples=len(job.test.samples),
        before=evidence.before if evidence else None,
        after=evidence.after if evidence else None,
        agreement=evidence.agreement if evidence else None,
        bound=score.bound,
        bounded=bounded,
        looks=looks,
        headroom=assessment.share() / floor if 0 < floor < math.inf else None,
        checks=[_check(each, job.gated, bounded) for each in assessment.scores],
        changed=len(changes),
        changes=[_shown(job, *each, n < _PICTURED) for n, each in enumerate(changes[:_LISTED])],
    )


def _check(score: Score, gated: bool, bounded: bool) -> Check:
    return Check(
        output=score.output,
        metric=score.metric,
        name=score.scale.name,
        part=score.part,
        condition=score.condition,
        unit=score.scale.unit,
        drop=score.drop,
        bound=score.bound,
        limit=score.scale.limit if gated else None,
        passed=not gated or score.share(bounded) <= 1,
    )


def _changes(job: Job, assessment: Assessment) -> list[tuple[str, Change]]:
    """The samples that changed most, output by output, from the output that is worst off."""
    found: dict[int, tuple[str, Change]] = {}
    own = [
        x
        for x in assessment.scores
        if not (x.is_guard or x.condition or job.test.samples.synthetic)
    ]
    for score in sorted(
        own, key=lambda x: (x.evidence is None or x.evidence.changes is None, -x.share(False))
    ):
        if score.evidence is None:
            continue
        changes = score.evidence.changes
        if changes is None and not any(output == score.output for output, _ in found.values()):
            changes = score.largest_losses(_LARGEST)
        for change in sorted(changes or (), key=lambda each: -each.size):
            found.setdefault(change.sample, (score.output, change))
    return list(found.values())


def _shown(job: Job, output: str, change: Change, pictured: bool) -> ChangedSample:
    record, row = job.test.locate(change.sample)
    name, text, picture = job.test.samples.describe(record, row, pictured)
    return ChangedSample(name, output, change.before, change.after, text, picture)
