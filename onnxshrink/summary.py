"""From a finished run to its report."""

from __future__ import annotations

import platform
import time
from importlib.metadata import version

from onnxshrink.contract import Pass, Stage
from onnxshrink.graph import cost
from onnxshrink.graph.io import file_size
from onnxshrink.job import Job
from onnxshrink.manager import Verdict
from onnxshrink.report.record import Figures, Quality, Report
from onnxshrink.runtime import session


def summarize(job: Job, verdict: Verdict, original_size: int, start: float) -> Report:
    run, score = verdict.run, verdict.score
    return Report(
        before=Figures(original_size, job.multiplies, 1000 * verdict.latency[0]),
        after=Figures(file_size(run.lowered), run.multiplies, 1000 * verdict.latency[1]),
        quality=Quality(
            metric=job.metric.name,
            unit=job.metric.unit,
            reason=job.metric_reason,
            drop=score.drop,
            uncertainty=score.uncertainty,
            limit=job.limit,
            passed=job.limit is None or score.drop <= job.limit,
            estimated=score.estimated,
            synthetic=job.judge.samples.synthetic,
            samples=len(job.judge.samples),
            before=score.before,
            after=score.after,
            agreement=score.agreement,
        ),
        compute_layers=cost.weighted_products(run.model),
        integer_layers=session.integer_kernels(run.lowered),
        input_shapes={name: list(array.shape) for name, array in job.feed.items()},
        passes=run.records,
        notes=verdict.notes,
        settings=job.settings.model_dump(mode="json"),
        environment={
            "onnxshrink": version("onnxshrink"),
            "onnxruntime": session.VERSION,
            "python": platform.python_version(),
            "machine": f"{platform.system()} {platform.machine()}",
        },
        seconds=time.perf_counter() - start,
    )


def advice(job: Job, passes: list[Pass], report: Report) -> str:
    """Why a result was rejected, and what to try."""
    quality = report.quality
    stated = [p.spec() for p in passes if p.stage is not Stage.RECOVERY and p.spec() != p.name]
    remedies = []
    if stated:
        remedies.append(f"ease or leave out the options in {','.join(stated)}")
    remedies.append("give real samples with --data" if job.fit is None else "give more samples")
    if any(each.stage is Stage.RECOVERY for each in passes):
        remedies.append("train for more epochs")
    distilled = passes[0].stage is Stage.RECOVERY
    remedies.append("use a larger student" if distilled else "keep sensitive layers with --exclude")
    remedies.append("allow more with --max-drop")
    return (
        f"The result misses the quality budget: {quality.drop:.2f} {quality.unit} "
        f"({quality.metric}), where {quality.limit:g} is allowed. Try one of: "
        f"{'; '.join(remedies)}."
    )
