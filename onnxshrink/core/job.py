"""What stays fixed through a run: the original, its samples, its task and the settings."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.backends import ONNXRUNTIME, STANDARD, Backend
from onnxshrink.calibration.branches import unreached_layers
from onnxshrink.core.settings import Settings
from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import DataSource, load_samples
from onnxshrink.data.synthetic import STYLES, Style, check_shapes, synthetic_samples
from onnxshrink.evaluation.catalog import MetricRequest, is_own_score, resolve
from onnxshrink.evaluation.coverage import unseen_classes
from onnxshrink.evaluation.endings import with_scores
from onnxshrink.evaluation.gate import Gate
from onnxshrink.evaluation.pairs import Pair, row_count
from onnxshrink.evaluation.rollouts import with_states
from onnxshrink.evaluation.splits import in_batches, share_out, spread
from onnxshrink.evaluation.task import Task, find_task
from onnxshrink.layers import cost
from onnxshrink.layers.recurrent import put_steps_first
from onnxshrink.runtime import timing
from onnxshrink.runtime.session import RunError, Session, load_given
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.tryout import try_out
from onnxshrink.utils.arrays import Feed, Shapes
from onnxshrink.utils.errors import DataError, UsageError
from onnxshrink.utils.progress import Track, labelled, until

_CUSTOM_EFFORT = 2  # A user's score is often a rank or a count, which takes more samples to read.
_SYNTHETIC_WORK, _SYNTHETIC_LEAST, _SYNTHETIC_MOST = 3e10, 8, 64
_CENSUS_WORK, _CENSUS_LEAST, _CENSUS_MOST = 1.2e12, 256, 1 << 15  # For counting the classes.
#: The multiplies to spend on one round of timing, and the least and most samples.
_TIMED, _TIMED_BRANCHING = (1.5e10, 2, 8), (2.5e11, 48, 256)
_WORK_PER_ELEMENT = 20  # Moving an activation costs about as much as this many multiplies.


@dataclass(frozen=True)
class Job:
    original: ir.Model
    settings: Settings
    progress: Track  #: The caller's progress callback.
    track: Track  #: That callback, which may also end a loop at a time limit.
    deadline: float  #: On the clock of ``time.monotonic``.
    feed: Feed  #: One sample, at which shapes and costs are taken.
    timed_samples: Samples  #: Latency is taken on these, at the stated batch size.
    multiplies: int  #: What the original takes for ``feed``.
    work: float  #: About the multiplies of one sample.
    task: Task
    calibration: Samples | None  #: Real samples to fit on.
    validation: Gate  #: Measures the candidates of searches. Its samples are not fitted on.
    test: Gate  #: Decides on the result. Nothing else sees its samples.
    #: Names the classes that the samples are too few to vouch for, if there are any.
    unseen: Callable[[], str | None]
    search_seconds: float = 0.0  #: The time limit of a search that the run makes or replays.

    @property
    def backend(self) -> Backend:
        return STANDARD if self.settings.portable else ONNXRUNTIME

    @property
    def gated(self) -> bool:
        """Whether there is a budget to keep."""
        return self.settings.max_drop != "off"

    def timed(self, *models: ir.Model) -> list[Feed]:
        """The feeds over which latency is averaged: more of them if any of the models branches."""
        samples, many = self.timed_samples, any(map(timing.branches, models))
        work, least, most = _TIMED_BRANCHING if many else _TIMED
        count = int(np.clip(work / (self.work * samples.fill()), least, most))
        if samples.batch_size == 1:
            return [batch.feed for batch in spread(samples.sorted_by_length(), count)]
        return [batch.feed for batch in samples.head(max(count, 3 * samples.batch_size))]

    def afford(self, samples: Samples, work: float, least: int) -> Samples:
        """As many of the samples as ``work`` multiplies pay for, in batches of a good size."""
        count = max(least, int(work / (self.work * samples.fill())))
        return in_batches(samples.head(count), self.work)

    def unreached(self, model: ir.Model) -> set[str]:
        """The layers whose errors a search would not see, since its samples never run them."""
        return {layer.name for layer in unreached_layers(model, self.validation.samples)}

    def until(self, deadline: float) -> Job:
        """The job for work that raises ``OutOfTime`` in its next long loop after this time."""
        return replace(self.tracked(until(self.track, lambda: deadline)), deadline=deadline)

    def keep_time(self) -> None:
        """Raise ``OutOfTime`` if a long loop would, ahead of a long step that has no loop."""
        for _ in self.track([None], ""):
            pass

    def tracked(self, track: Track) -> Job:
        return replace(self, track=track, validation=replace(self.validation, track=track))

    def fitting_on_all(self) -> Job:
        """The job for a run that neither searches nor trains, and so may fit on validation samples.

        Training needs them held out: a refit overfits, so training would seem to harm its result.
        """
        if self.calibration is None:
            return self
        indices = [*self.validation.samples.indices, *self.calibration.indices]
        return replace(self, calibration=replace(self.calibration, indices=indices))

    def with_states(self) -> Job:
        """The job with calibration samples in the states that a stream reaches."""
        if self.calibration is None or not self.task.links:
            return self
        return replace(
            self,
            calibration=with_states(self.calibration, self.task.links, Session(self.original).run),
        )

    def untrimmed(self) -> Job:
        """The job with padding left in its samples, for a model whose outputs depend on that."""
        validation = self.validation.on(replace(self.validation.samples, tokens=()))
        return replace(
            self,
            validation=validation,
            calibration=self.calibration and replace(self.calibration, tokens=()),
        )

    def blame_data(self) -> None:
        """Raise a ``DataError`` if the original itself fails on any sample."""
        session = Session(self.original)
        for samples in (self.test.samples, self.validation.samples, self.calibration):
            for feed, _, _ in replace(samples, tokens=()) if samples else ():
                _run_original(session, feed, self.test.samples.synthetic)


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
        raise _data_fault(error) from error


def _data_fault(error: RunError) -> DataError:
    return DataError(f"The model does not run on the data: {error} Check the data.")


def prepare_job(
    model: ir.Model,
    data: DataSource | None,
    eval_data: DataSource | None,
    metric: MetricRequest,
    settings: Settings,
    track: Track,
    *,
    config: Mapping[str, Any],
    search_seconds: float = 0.0,
    measuring: bool = False,
) -> Job:
    """Check the model and the data against each other, and share out the samples.

    ``config`` is the model's ``config.json``. A job for ``measuring`` fits nothing, so that each
    of its splits has all samples.
    """
    deadline = time.monotonic() + settings.time_limit
    asked, track = resolve(metric), labelled(track)
    put_steps_first(model)
    session = load_given(model)
    inputs = inputs_of(model, defaults=True)
    check_shapes(inputs_of(model), settings.input_shapes)
    whole = is_own_score(asked)  # A user's score may relate the rows of a feed to each other.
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
    shown = real or make_up(2, style=style)
    feed = first = shown.first.feed
    _run_original(session, feed, shown.synthetic)
    if real and settings.input_shapes:
        feed = make_up(1, style=style, like=feed).first.feed
        _run_original(session, feed, synthetic=True)
    del session  # Memory may not hold two.
    shapes = observe_shapes(model, feed)
    work = _work(model, shapes if feed is first else observe_shapes(model, first))
    try:
        task = _with_limit(find_task(model, shown, asked, config, work), settings)
    except RunError as error:
        raise _data_fault(error) from error
    if real is None:
        count = int(np.clip(_SYNTHETIC_WORK / work, _SYNTHETIC_LEAST, _SYNTHETIC_MOST))
        noise = make_up(2 * count, style=style)
        calibration, validation, test = None, noise.head(count), noise.pick(range(count, 2 * count))
    elif measuring:
        calibration, validation, test = real, real.head(2), real
    else:
        each = work / _CUSTOM_EFFORT if whole else work
        gated = settings.max_drop != "off" or bool(search_seconds)
        calibration, validation, test = share_out(
            given, held, each, settings.seed, search_seconds, gated
        )
    # The test split has the samples as they were given, and so has a function of the user's.
    test = replace(test, tokens=())
    if unchecked := len(unreached_layers(model, test, surely=True)):
        note = f"No judged sample takes the If branches that hold {unchecked} of the layers."
        test = replace(test, notes=(*test.notes, note + " What those compute is not checked."))
    validation = replace(validation, tokens=()) if whole else validation
    on_validation, on_test = (
        Gate(model, task, in_batches(samples, work), track, work, settings.input_shapes)
        for samples in (validation, test)
    )
    timed = _timed_samples(
        validation if real and len(validation) >= _TIMED[2] else real,
        feed,
        bool(settings.input_shapes),
    )
    unseen = cache(partial(_unseen, model, task, given or held, work))
    costs = feed, timed, cost.multiplies(model, shapes), work
    splits = calibration, on_validation, on_test
    return Job(
        model, settings, track, track, deadline, *costs, task, *splits, unseen, search_seconds
    )


def _timed_samples(real: Samples | None, feed: Feed, stated: bool) -> Samples:
    """Real samples in batches of the size of ``feed``, unless another shape is ``stated``.

    Text is timed at its real length, whatever length is stated.
    """
    if real is not None and not stated:
        return real.head(_TIMED_BRANCHING[2]).batched(1)
    if real is not None:
        first, rows = real.first.feed, row_count(feed)
        size = rows // row_count(first)
        fixed = feed.keys() & first.keys() - set(real.tokens)
        alike = all(feed[name].shape[1:] == first[name].shape[1:] for name in fixed)
        if alike and rows == size * row_count(first) and (size == 1 or real.stackable):
            whole = np.resize(np.arange(len(real)), max(len(real) // size, 1) * size)
            return real.pick(whole[: max(_TIMED_BRANCHING[2], 3 * size)]).batched(size)
    return Samples([Batch(feed)], [0])


def _unseen(model: ir.Model, task: Task, samples: Samples | None, work: float) -> str | None:
    def reference(samples: Samples) -> Iterator[Pair]:
        count = np.clip(_CENSUS_WORK / (work * samples.fill()), _CENSUS_LEAST, _CENSUS_MOST)
        some = in_batches(spread(samples, int(count)), work)
        run = Session(with_scores(model, task.decisions)[0]).run
        for index in np.random.default_rng(0).permutation(some.batch_count):
            outputs = run((batch := some.batch(int(index))).feed)
            yield Pair(batch, outputs, outputs)

    return unseen_classes(task.metrics, reference(samples)) if samples else None


def _working_style(make_up: Callable[..., Samples], session: Session) -> Style | None:
    """Made-up inputs that reach the outputs: a Log gives NaN, and a mask can hide everything."""
    for style in STYLES:
        feeds = [batch.feed for batch in make_up(2, style=style)]
        first, second = (_run_original(session, feed, synthetic=True) for feed in feeds)
        pairs = list(Pair(Batch({}), first, second).tensors())
        finite = not any(a.dtype.kind == "f" and np.isnan(a).any() for _, a, _ in pairs)
        if finite and any(not np.array_equal(a, b) for _, a, b in pairs):
            return style
    return None


def _with_limit(task: Task, settings: Settings) -> Task:
    """``--max-drop`` is the lead metric's limit, and moves all other limits in proportion."""
    if settings.max_drop is None and task.lead.default_limit is None:
        raise UsageError("Your own metric has no default limit. Give one with --max-drop.")
    if settings.max_drop is None or settings.max_drop == "off":
        return task
    return replace(task, leeway=settings.max_drop / task.lead.scale.limit)


def _work(model: ir.Model, shapes: Shapes) -> float:
    moved = sum(cost.elements(value, shapes) for node in model.graph for value in node.outputs)
    inner = sum(  # Subgraphs hide their shapes: count one use of each weight in them.
        value.const_value.size
        for graph in model.graph.subgraphs()
        for value in graph.initializers.values()
        if value.const_value is not None
    )
    return max(cost.multiplies(model, shapes) + inner, _WORK_PER_ELEMENT * moved, 1)
