"""The quality gate: a result against the original, in onnxruntime, as the model will be used."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import without_padding
from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.spool import Spool
from onnxshrink.evaluation.bounds import RISK
from onnxshrink.evaluation.conditions import Condition, OnSamples, Run
from onnxshrink.evaluation.endings import with_scores
from onnxshrink.evaluation.evidence import Assessment, Score, score_of
from onnxshrink.evaluation.flags import with_flags_set
from onnxshrink.evaluation.joining import groups, joined_batch, joined_outputs
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.pairs import Broken, Pair, numbered, row_count
from onnxshrink.evaluation.pooling import pooled
from onnxshrink.evaluation.rollouts import Rollout, rollout
from onnxshrink.evaluation.sizes import other_sizes
from onnxshrink.evaluation.task import Task
from onnxshrink.layers.exits import CROSS_VALIDATED, EARLY
from onnxshrink.lowering.lower import EARLY_FLAGS
from onnxshrink.runtime.session import RunError, Session, as_array
from onnxshrink.utils.arrays import Array, Feed, Shapes
from onnxshrink.utils.errors import DataError
from onnxshrink.utils.progress import Track

BUDGET = 0.05**2
WORST = 1e4  # The estimated error of a probe that breaks the outputs altogether.


@dataclass(frozen=True)
class _Reference:
    """What the original gives under one condition, and the metrics as fitted to that."""

    condition: Condition
    sizes: Sequence[int]  #: The steps that are joined into each batch.
    outputs: Spool[dict[str, Any]]  #: For each batch.
    units: Array  #: For each row, the sample or the stream that it belongs to.
    metrics: Sequence[Metric]


@dataclass
class Gate:
    """Judges models on fixed samples. The original runs once, when first needed."""

    original: ir.Model
    task: Task
    samples: Samples
    track: Track
    work: float = 1.0  #: About the multiplies of one sample, which limit the derived inputs.
    stated: Shapes = field(default_factory=dict)  #: By ``--input-shape``.
    shown: bool = True  #: Whether its loops show their progress.
    #: Shared by the copies of a gate that differ only in how they show progress.
    _references: list[_Reference] = field(default_factory=list, repr=False)

    def on(self, samples: Samples, task: Task | None = None) -> Gate:
        """A gate like this one, for other samples or another task."""
        return replace(self, samples=samples, task=task or self.task, _references=[])

    def measure(self, model: ir.Model, label: str, risk: float = RISK) -> Assessment:
        """Score a lowered model. ``risk`` is the chance that a real drop is above its bound."""
        references = self._prepared()
        run = Session(with_scores(model, self.task.decisions)[0]).run
        flags: list[Array] = []
        if (make := EARLY_FLAGS.get(model)) is not None:
            run = partial(_with_flags, run, Session(make()).run, flags)
        scores = self._judge(references[0], run, label, risk)
        if (more := CROSS_VALIDATED.get(model)) is not None:
            scores = [pooled(x, references[0].metrics, more, risk) for x in scores]
        early = float(np.concatenate(flags).mean()) if flags else None
        derived = [x for each in references[1:] for x in self._judge(each, run, label, risk)]
        return Assessment([*scores, *derived], early)

    def estimated_error(self, model: ir.Model) -> float:
        """A model's :func:`estimated_error`, on a gate whose metrics are the task's probes."""
        return estimated_error(self.measure(model, "").scores)

    def state_gain(self) -> float:
        """By how much an error of the state grows until it reaches the outputs."""
        conditions = (each.condition for each in self._prepared()) if self.task.links else ()
        return max((each.gain for each in conditions if isinstance(each, Rollout)), default=1.0)

    def locate(self, sample: int) -> tuple[int, int | None]:
        """The record that holds a judged sample, and its row there if the record has several."""
        indices, records = self.samples.indices, self.samples.records
        if self.samples.stackable and row_count(records[indices[0]].feed) == 1:
            return indices[sample], None
        for index in indices:
            if sample < (rows := row_count(records[index].feed)):
                return index, sample if rows > 1 else None
            sample -= rows
        raise IndexError(sample)

    def _prepared(self) -> list[_Reference]:
        if not self._references:
            run = Session(with_scores(self.original, self.task.decisions)[0]).run
            given, *derived = self._conditions(run)
            references = [self._reference(given, run)]
            for condition in derived:
                try:
                    references.append(self._reference(condition, run))
                except RunError, DataError:  # The original does not work on all of these.
                    continue
            self._references += references
        return self._references

    def _conditions(self, run: Run) -> Iterator[Condition]:
        task, samples, derived = self.task, self.samples, self.task.for_derived_inputs()
        yield OnSamples("", task.metrics, samples)
        if task.links and (
            found := rollout(task.for_rollouts(), task.links, samples, self.work, run)
        ):
            yield found
        for axes in task.free:
            yield from other_sizes(derived, axes, samples, self.stated, self.work, run)
        if task.derives:
            states = [link.input for link in task.links]
            yield from with_flags_set(derived, samples, states, self.work)

    def _reference(self, condition: Condition, run: Run) -> _Reference:
        names = {name for metric in condition.metrics for name in metric.outputs}
        read = {name for metric in condition.metrics for name in metric.inputs}
        steps = condition.steps(run, partial(self._tracked, "Running the original"))
        outputs: Spool[dict[str, Any]] = Spool()
        batches: Spool[Batch] = Spool()
        sizes, units = [], list[int]()
        for group in groups(steps, names, all(metric.joins for metric in condition.metrics)):
            sizes.append(len(group))
            units += [x.unit + row for x in group for row in range(row_count(x.batch.feed))]
            outputs.append(joined_outputs(group, names))
            # Of the other inputs, fitting the metrics needs only the shapes.
            batch = joined_batch(group)
            blanks = {name: np.zeros(x.shape[:2], bool) for name, x in batch.feed.items()}
            batches.append(batch._replace(feed=blanks | {name: batch.feed[name] for name in read}))
        _check_judgeable(numbered(zip(batches, outputs, outputs, strict=True)))
        fitted = [
            metric.fitted(numbered(zip(batches, outputs, outputs, strict=True)))
            for metric in condition.metrics
        ]
        return _Reference(condition, sizes, outputs, np.array(units), fitted)

    def _tracked(self, label: str, items: Sequence[int]) -> Iterable[int]:
        return self.track(items, label if self.shown else "")

    def _judge(self, reference: _Reference, run: Run, label: str, risk: float) -> list[Score]:
        condition = reference.condition

        def batches() -> Iterator[tuple[Batch, dict[str, Any], dict[str, Any]]]:
            steps = condition.steps(run, partial(self._tracked, label))
            for size, expected in zip(reference.sizes, reference.outputs, strict=True):
                group = list(itertools.islice(steps, size))
                yield joined_batch(group), expected, joined_outputs(group, [*expected, EARLY])
            next(steps, None)  # This ends the progress bar.

        try:
            guards = condition.slack == 1
            scores = assess(reference.metrics, numbered(batches()), risk, guards, reference.units)
        except RunError:
            if not condition.name:
                raise
            scores = [_broken(reference.metrics[0], "it does not run")]
        for place, score in enumerate(scores):
            scale = self.task.limited(score.scale)
            if condition.slack != 1:
                scale = scale._replace(limit=round(scale.drop(condition.slack), 12))
                score = replace(score, derived=True)
            if (
                score.derived or self.samples.synthetic
            ):  # A bound needs samples drawn from real use.
                score = replace(score, bound=score.drop, floor=score.drop)
            scores[place] = replace(score, scale=scale, condition=condition.name)
        return scores


def assess(
    metrics: Sequence[Metric],
    pairs: Iterable[Pair],
    risk: float = RISK,
    guards: bool = True,
    units: Array | None = None,
) -> list[Score]:
    """The worst score on each scale, for metrics that are fitted to these pairs.

    ``units`` gives each row a number, where rows of one number are not independent.
    """
    parts: list[list[Any] | Broken] = [[] for _ in metrics]
    for pair in pairs:
        for place, (metric, own) in enumerate(zip(metrics, parts, strict=True)):
            # A model from elsewhere need not have the scores behind the original's decisions.
            if isinstance(own, list) and pair.actual.keys() >= set(metric.outputs):
                try:
                    own.append(metric.extract(pair))
                except Broken as error:
                    parts[place] = error
    scores = []
    for metric, own in zip(metrics, parts, strict=True):
        try:
            if isinstance(own, Broken):
                raise own
            found = [x for x in (metric.evidence(own) if own else ()) if guards or x.guard is None]
        except Broken as error:
            scores.append(_broken(metric, str(error)))
            continue
        if units is not None and metric.joins:
            found = [replace(each, samples=units[each.samples]) for each in found]
        each = [
            score_of(x, metric.output, metric.title, x.guard or metric.scale, risk) for x in found
        ]
        for scale in dict.fromkeys(score.scale for score in each):
            rivals = [score for score in each if score.scale == scale]
            worst = max(rivals, key=lambda score: score.drop)
            bound, floor = (max(getattr(x, field) for x in rivals) for field in ("bound", "floor"))
            scores.append(replace(worst, bound=bound, floor=floor))
    return scores


def estimated_error(scores: Sequence[Score]) -> float:
    """The scores of probes as one figure, by which the errors of layers are compared and added.

    For the metric ``error`` it is the squared relative error. For every metric, the default budget
    comes to ``BUDGET``.
    """
    error = BUDGET * Assessment(scores).share(bounded=False)
    return error if all(math.isfinite(score.drop) for score in scores) else WORST


def _with_flags(run: Run, flag: Run, seen: list[Array], feed: Feed) -> dict[str, Any]:
    """A cascade's outputs, and a flag for each row that it answers early."""
    seen.append(flag(feed)[EARLY].ravel() > 0)
    return run(feed) | {EARLY: seen[-1]}


def _broken(metric: Metric, why: str) -> Score:
    return Score(metric.output, metric.title, metric.scale, math.inf, part=why)


def _check_judgeable(pairs: Iterable[Pair]) -> None:
    """Refuse an original whose outputs are empty or NaN, since any result would pass."""
    entries = missing = 0
    for pair in pairs:
        for output in map(as_array, pair.expected.values()):
            output = without_padding(output, pair.batch.mask)
            entries += output.size
            missing += int(np.isnan(output).sum()) if output.dtype.kind == "f" else 0
    if 2 * missing >= entries:
        raise DataError(
            "On these samples the original's outputs are empty or mostly NaN, so no result can be "
            "judged. Give inputs on which the model works, with --data."
        )
