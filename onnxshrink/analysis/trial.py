"""A job for measuring models without changing them: nothing is fitted, so all samples judge."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import LABELS, inputs_of
from onnxshrink.data.sources import DataSource, load_samples
from onnxshrink.gate import Gate
from onnxshrink.graph.recurrent import put_steps_first
from onnxshrink.job import Job, prepare_job
from onnxshrink.metrics.choose import NAMES
from onnxshrink.metrics.custom import ScoreFunction
from onnxshrink.progress import Track
from onnxshrink.runtime.session import load_given
from onnxshrink.runtime.tryout import try_out
from onnxshrink.settings import Settings

_GLANCE = 64


def spread(samples: Samples, count: int) -> Samples:
    """Up to ``count`` samples from all over the data, which may be sorted."""
    return samples.pick(np.linspace(0, len(samples) - 1, min(count, len(samples)), dtype=int))


def prepare_trial(
    model: ir.Model,
    data: DataSource | None,
    metric: str | ScoreFunction,
    settings: Settings,
    track: Track,
) -> Job:
    """The job's ``judge`` has all samples as given, and its ``fit`` the same without padding."""
    if data is None:
        return prepare_job(model, None, None, metric, settings, track)
    put_steps_first(model)
    samples = load_samples(data, inputs_of(model, defaults=True))
    samples = try_out(samples, load_given(model), whole=metric not in NAMES)
    given = replace(samples, tokens=())
    # A few samples settle the metric. A job wants to share them out, so one alone is repeated.
    few = spread(given, _GLANCE) if len(given) > 1 else given.pick([0, 0])
    feeds = (feed if labels is None else feed | {LABELS: labels} for feed, labels, _ in few)
    job = prepare_job(model, None, feeds, metric, settings, track)
    whole = job.afford(given, 0, len(given))
    return replace(job, fit=samples, judge=Gate(model, job.metric, whole, track))
