"""What stays fixed through a run: the original, its samples, the metric and the settings."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Feed, Shapes
from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import DataSource, load_samples
from onnxshrink.data.synthetic import STYLES, Style, check_shapes, synthetic_samples
from onnxshrink.errors import DataError, UsageError
from onnxshrink.gate import Gate
from onnxshrink.graph import cost
from onnxshrink.graph.recurrent import put_steps_first
from onnxshrink.metrics.base import Metric, Pair
from onnxshrink.metrics.choose import NAMES, choose_metric
from onnxshrink.metrics.custom import Custom, ScoreFunction
from onnxshrink.metrics.top1 import Top1
from onnxshrink.progress import Track
from onnxshrink.runtime.branches import unreached_layers
from onnxshrink.runtime.session import RunError, Session, load_given
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.tryout import try_out
from onnxshrink.settings import Settings

#: Shares of the data that judge the result, and that steer searches. The rest is fitted on.
JUDGE_SHARE, TUNE_SHARE = 0.2, 0.2
# Work is counted in multiplies, not seconds, so that the same seed gives the same file.
_HOLD_OUT_WORK, _HOLD_OUT_LEAST, _HOLD_OUT_MOST = 6e11, 64, 4096
_CUSTOM_EFFORT = 2
#: Chance must not decide a long search. Its held-out parts get their usual work once for each
#: span of its time limit, in seconds: the judge, which runs least often, most.
_JUDGE_SPAN, _TUNE_SPAN = 225, 450
_SYNTHETIC_WORK, _SYNTHETIC_LEAST, _SYNTHETIC_MOST = 3e10, 8, 64
_BATCH_WORK, _BATCH_MOST, _LEAST_BATCHES = 1.6e10, 256, 16
_WORK_PER_ELEMENT = 20  # Moving an activation costs about as much as this many multiplies.


@dataclass(frozen=True)
class Job:
    original: ir.Model
    settings: Settings
    track: Track
    deadline: float  #: On the clock of ``time.monotonic``.
    feed: Feed  #: One sample, at which latency and costs are taken.
    multiplies: int  #: Of the original, for ``feed``.
    work: float  #: About the multiplies of one sample.
    metric: Metric
    metric_reason: str
    limit: float | None  #: The largest drop allowed; None if the gate is off.
    fit: Samples | None  #: Real samples to fit on.
    tune: Gate  #: Steers searches. While it does, its samples are never fitted on.
    judge: Gate  #: Decides on the result. Nothing else sees its samples.
    search_seconds: float = 0.0  #: The time limit of a search that the run makes or replays.

    def afford(self, samples: Samples, work: float, least: int) -> Samples:
        """As many of the samples as ``work`` multiplies pay for, in batches of a good size."""
        count = max(least, int(work / (self.work * samples.fill())))
        return _batched(samples.head(count), self.work)

    def unreached(self, model: ir.Model) -> set[str]:
        """The layers whose damage a search would not see, since its samples never run them."""
        return {layer.name for layer in unreached_layers(model, self.tune.samples)}

    def fitting_on_all(self) -> Job:
        """The job for a run in which nothing steers.

        Training does: a refit learns few samples by heart, and on those it would seem to do harm.
        """
        if self.fit is None:
            return self
        indices = [*self.tune.samples.indices, *self.fit.indices]
        return replace(self, fit=replace(self.fit, indices=indices))

    def untrimmed(self) -> Job:
        """The job for a model that does see padding."""
        tune = Gate(self.original, self.metric, replace(self.tune.samples, tokens=()), self.track)
        return replace(self, tune=tune, fit=self.fit and replace(self.fit, tokens=()))

    def blame_data(self) -> None:
        """Raise a ``DataError`` if the original itself fails on any sample."""
        session = Session(self.original)
        for samples in (self.judge.samples, self.tune.samples, self.fit):
            for feed, _, _ in replace(samples, tokens=()) if samples else ():
                _run_original(session, feed, self.judge.samples.synthetic)


def _batched(samples: Samples, work: float) -> Samples:
    size = min(int(_BATCH_WORK / (work * samples.fill())), _BATCH_MOST)
    return samples.sorted_by_length().batched(min(size, len(samples) // _LEAST_BATCHES))


def _run_original(session: Session, feed: Feed, synthetic: bool) -> dict[str, Any]:
    try:
        return session.run(feed)
    except RunError as error:
        if synthetic:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise DataError(
                f"The model does not run on made-up inputs ({shapes}): {error} "
                "Check or give the shapes with --input-shape, or use real samples with --data."
            ) from error
        raise DataError(f"The model does not run on the data: {error} Check the data.") from error


def prepare_job(
    model: ir.Model,
    data: DataSource | None,
    eval_data: DataSource | None,
    metric: str | ScoreFunction,
    settings: Settings,
    track: Track,
    search_seconds: float = 0.0,
) -> Job:
    """Check the model and the data against each other, and share out the samples."""
    deadline = time.monotonic() + settings.time_limit
    put_steps_first(model)
    session = load_given(model)
    inputs = inputs_of(model, defaults=True)
    check_shapes(inputs_of(model), settings.input_shapes)
    whole = metric not in NAMES  # A user's score may relate the rows of a feed to each other.
    given, held = (
        None if source is None else try_out(load_samples(source, inputs), session, whole)
        for source in (data, eval_data)
    )
    real = held or given
    make_up = partial(synthetic_samples, model, settings.input_shapes, seed=settings.seed)
    style = STYLES[0] if real else _working_style(make_up, session)
    if style is None and settings.max_drop != "off":
        raise DataError(
            "On made-up inputs the model's outputs are NaN or never change, so no result could be "
            "checked. Give real samples with --data."
        )
    style = style or STYLES[0]
    shown = real or make_up(1, style=style)
    run = partial(_run_original, session, synthetic=shown.synthetic)
    feed = shown.first.feed
    outputs = run(feed)
    chosen, reason = choose_metric(metric, model, shown, run)
    if isinstance(chosen, Top1):  # Finds labels that do not fit before any long work.
        chosen.judge([Pair(shown.first, outputs, outputs)])
    limit = _limit(settings, chosen)
    if real and settings.input_shapes:
        feed = make_up(1, style=style, like=feed).first.feed
        _run_original(session, feed, synthetic=True)
    del run, session
    shapes = observe_shapes(model, feed)
    multiplies = cost.multiplies(model, shapes)
    work = _work(
        model, observe_shapes(model, shown.first.feed) if settings.input_shapes else shapes
    )
    if real is None:
        count = int(np.clip(_SYNTHETIC_WORK / work, _SYNTHETIC_LEAST, _SYNTHETIC_MOST))
        noise = make_up(2 * count, style=style)
        fit, tune, judge = None, noise.head(count), noise.pick(range(count, 2 * count))
    else:
        # A user's score is often a rank or a count, which takes more samples to read.
        each = work / _CUSTOM_EFFORT if isinstance(chosen, Custom) else work
        fit, tune, judge = _share_out(given, held, each, settings.seed, search_seconds)
    # The judge sees samples as they were given, and so does a function of the user's.
    judge = replace(judge, tokens=())
    if unchecked := len(unreached_layers(model, judge, surely=True)):
        note = f"No judged sample takes the If branches that hold {unchecked} of the layers."
        judge = replace(judge, notes=(*judge.notes, note + " What those compute is not checked."))
    tune = replace(tune, tokens=()) if isinstance(chosen, Custom) else tune
    steering, judging = (
        Gate(model, chosen, _batched(samples, work), track) for samples in (tune, judge)
    )
    parts = feed, multiplies, work, chosen, reason, limit, fit
    return Job(model, settings, track, deadline, *parts, steering, judging, search_seconds)


def _working_style(make_up: Callable[..., Samples], session: Session) -> Style | None:
    """Made-up inputs that reach the outputs: a Log gives NaN, and a mask can hide everything."""
    for style in STYLES:
        feeds = [batch.feed for batch in make_up(2, style=style)]
        runs = [_run_original(session, feed, synthetic=True) for feed in feeds]
        pairs = list(Pair(Batch({}), *runs).tensors())
        finite = not any(a.dtype.kind == "f" and np.isnan(a).any() for _, a, _ in pairs)
        if finite and any(not np.array_equal(a, b) for _, a, b in pairs):
            return style
    return None


def _limit(settings: Settings, metric: Metric) -> float | None:
    if settings.max_drop == "off":
        return None
    limit = metric.default_limit if settings.max_drop is None else settings.max_drop
    if limit is None:
        raise UsageError("Your own metric has no default limit. Give one with --max-drop.")
    return limit


def _work(model: ir.Model, shapes: Shapes) -> float:
    moved = sum(cost.elements(value, shapes) for node in model.graph for value in node.outputs)
    inner = sum(  # Subgraphs hide their shapes: count one use of each weight in them.
        value.const_value.size
        for graph in model.graph.subgraphs()
        for value in graph.initializers.values()
        if value.const_value is not None
    )
    return max(cost.multiplies(model, shapes) + inner, _WORK_PER_ELEMENT * moved, 1)


def _share_out(
    given: Samples | None, held: Samples | None, work: float, seed: int, seconds: float
) -> tuple[Samples | None, Samples, Samples]:
    """The samples to fit on, to steer by, and to judge on. A search may take ``seconds``."""
    rng = np.random.default_rng(seed)

    def split(
        samples: Samples, count: int, span: float, fill: float = 1.0
    ) -> tuple[Samples, Samples]:
        if len(samples) < 2:
            raise DataError(
                "There are too few samples to hold some out. Give at least 3, and better a "
                "hundred. Where the model's batch is fixed, each full batch counts as one."
            )
        afforded = max(seconds / span, 1) * _HOLD_OUT_WORK / (work * fill)
        most = int(np.clip(afforded, _HOLD_OUT_LEAST, _HOLD_OUT_MOST))
        count = min(max(count, 1), most)
        return samples.head(count), samples.pick(range(count, len(samples)))

    if given is None:  # Nothing to fit on, but searches must not see the samples that judge.
        assert held is not None
        return None, *split(held.pick(rng.permutation(len(held))), len(held) // 3, _TUNE_SPAN)
    total, rest = len(given), given.pick(rng.permutation(len(given)))
    if held is None:
        held, rest = split(rest, round(JUDGE_SHARE * total), _JUDGE_SPAN)
    tune, fit = split(rest, round(TUNE_SHARE * total), _TUNE_SPAN, rest.fill())
    return fit, tune, held
