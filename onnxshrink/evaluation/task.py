"""What a model is for, worked out once from evidence.

The gate, the sensitivity probes and the training loss all read the task, so that all three care
about the same things.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import inputs_of
from onnxshrink.evaluation.catalog import Asked, recognized, requested
from onnxshrink.evaluation.conditions import Run
from onnxshrink.evaluation.endings import SOFTMAX, ending_of, scores_name, with_scores
from onnxshrink.evaluation.evidence import Scale
from onnxshrink.evaluation.metrics.base import AS_ASKED, Metric
from onnxshrink.evaluation.metrics.boxes import Boxes
from onnxshrink.evaluation.metrics.changes import Changes
from onnxshrink.evaluation.metrics.class_evidence import LOGITS
from onnxshrink.evaluation.metrics.custom import Custom
from onnxshrink.evaluation.metrics.decisions import ClassScores
from onnxshrink.evaluation.metrics.error import NARROW, Error
from onnxshrink.evaluation.metrics.error_guards import guards_of_values
from onnxshrink.evaluation.metrics.next_token import Divergence, Perplexity
from onnxshrink.evaluation.metrics.top1 import Top1
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.rollouts import reads_back
from onnxshrink.evaluation.sizes import Axes, free_axes
from onnxshrink.evaluation.splits import spread
from onnxshrink.evaluation.state import Link, find_links
from onnxshrink.graph.edit import name_of
from onnxshrink.runtime.session import RunError, Session, as_array
from onnxshrink.utils.errors import UsageError

_GLANCE_WORK, _GLANCE_LEAST, _GLANCE_MOST = 1.2e11, 16, 256  # Multiplies, and samples.
#: Past the first of these numbers of output entries 8 samples show enough, and past the second 2.
_ENOUGH_ENTRIES = ((1 << 13, 8), (1 << 24, 2))
_STATE_SLACK = 3.0  # A state matters by what it does to the answers, which rollouts judge.
_STREAM_SLACK = 2.0
_NO_DATA = "no data: checked on synthetic inputs only"


@dataclass(frozen=True)
class Task:
    #: The first is the lead, in whose unit ``--max-drop`` is given.
    metrics: tuple[Metric, ...]
    probes: tuple[Metric, ...]  #: Smooth stand-ins for the metrics, which rank layers.
    decisions: tuple[str, ...] = ()  #: The outputs whose scores are read from inside the graph.
    links: tuple[Link, ...] = ()  #: The outputs that are fed back.
    free: tuple[Axes, ...] = ()  #: The axes whose size may vary.
    derives: bool = False  #: Whether it is also judged on inputs that are derived from samples.
    leeway: float = 1.0  #: The factor on all default limits.

    @property
    def lead(self) -> Metric:
        return self.metrics[0]

    @property
    def scale(self) -> Scale:
        """The lead metric's scale, with the user's limit."""
        return self.limited(self.lead.scale)

    def limited(self, scale: Scale) -> Scale:
        return scale._replace(limit=float(f"{self.leeway * scale.limit:.12g}"))

    @property
    def predicts_tokens(self) -> bool:
        return isinstance(self.lead, Perplexity) or any(x.grows is not None for x in self.links)

    def for_probes(self, state_gain: float = 1.0) -> Task:
        """The task for probes: single steps, with errors of the state weighted by their growth."""
        states = {link.output for link in self.links}
        probes = tuple(
            replace(x, slack=1 / state_gain) if isinstance(x, Error) and x.output in states else x
            for x in self.probes
        )
        return Task(probes, probes, self.decisions)

    def with_plain_probes(self) -> Task:
        """The task with the probes by which releases up to 0.3.0 shaped their checkpoints."""
        plain = dict.fromkeys(x.output for x in self.metrics if not isinstance(x, Changes))
        names = self.lead.outputs if isinstance(self.lead, Custom) else plain
        probes = tuple(Error(name, pooled=True) for name in names if name not in self._scores)
        return replace(self, probes=probes or self.probes, links=())

    @property
    def _scores(self) -> set[str]:
        return {scores_name(x, part) for x in self.decisions for part in ("scores", "candidates")}

    def for_derived_inputs(self) -> list[Metric]:
        """The metrics for derived inputs, which are no real text and so have no perplexity."""
        return [x.as_divergence() if isinstance(x, Perplexity) else x for x in self.metrics]

    def for_rollouts(self) -> list[Metric]:
        """A stream's scores are judged as values too, since users smooth and threshold them."""
        metrics = [x for x in self.for_derived_inputs() if not x.inputs]  # Each has its own state.
        judged = {metric.output for metric in metrics if isinstance(metric, Error | Divergence)}
        scores = [x for x in metrics if isinstance(x, ClassScores) and x.output not in judged]
        values = (Error(x.output, x.reason, pooled=True, slack=_STREAM_SLACK) for x in scores)
        return [*metrics, *values]


def find_task(
    model: ir.Model,
    samples: Samples,
    asked: Asked,
    config: Mapping[str, Any],
    work: float,
) -> Task:
    """Work out the task of a model that takes about ``work`` multiplies for a sample."""
    if samples.synthetic and asked not in (None, Error):
        raise UsageError("That metric needs real samples. Give data, or use the metric error.")
    inputs = inputs_of(model)
    run = Session(model, as_written=True).run
    links = find_links(inputs, samples, run)
    caches = {link.output for link in links if link.grows is not None}
    endings = {name_of(x): ending_of(x) for x in model.graph.outputs}
    if caches and reads_back(links, samples, run):  # Otherwise they are judged as values.
        endings = {name: x for name, x in endings.items() if name not in caches} or endings
    count = (
        2 if samples.synthetic else int(np.clip(_GLANCE_WORK / work, _GLANCE_LEAST, _GLANCE_MOST))
    )
    seen = _observe(Observation(model, [], [], endings, config, bool(caches)), samples, count, run)
    del run  # Memory may not hold two sessions.
    seen, decisions = _with_decisions(seen, samples, count)
    outputs = list(seen.outputs.values())
    if not isinstance(asked, type | Metric | None):
        names = tuple(name_of(value) for value in model.graph.outputs)
        probes = tuple(_made_up(output, seen) for output in outputs if output.is_float)
        return Task((Custom(function=asked, names=names),), probes, decisions)
    given = [each for each in outputs if each.name in map(name_of, model.graph.outputs)]
    states = {link.output for link in links if link.certain}
    answers = [each for each in given if each.name not in states] or given
    if samples.synthetic:
        metrics = [_made_up(each, seen) for each in answers if not each.ending.picks_rows]
    else:
        metrics = recognized(answers, seen) if asked is None else requested(asked, answers, seen)
        metrics = _with_labels(metrics, seen)
        plain = (seen.outputs[x.output] for x in list(metrics) if isinstance(x, Error))
        metrics += [guard for output in plain for guard in guards_of_values(output, seen)]
    metrics, probes = _with_scores(metrics, decisions, seen, samples.synthetic)
    for output in given:
        if output not in answers and output.is_float:
            metrics.append(Error(output.name, "it is fed back", pooled=True, slack=_STATE_SLACK))
            probes += (metrics[-1],)
    free = () if samples.synthetic or caches else free_axes(_without(inputs, links), samples)
    return Task(tuple(metrics), probes, decisions, links, free, not samples.synthetic)


def _without(inputs: list[Any], links: tuple[Link, ...]) -> list[Any]:
    return [spec for spec in inputs if all(spec.name != link.input for link in links)]


def _observe(blank: Observation, samples: Samples, count: int, run: Run) -> Observation:
    """Fills in the runs on up to ``count`` samples."""
    some = spread(replace(samples, tokens=()), count)
    some = some.pick(np.random.default_rng(0).permutation(len(some))).batched(len(some) // 16)
    batches, runs, entries = list[Batch](), [], 0
    for batch in some:
        batches.append(batch)
        runs.append({name: x for name, x in run(batch.feed).items() if name in blank.endings})
        entries += sum(as_array(each).size for each in runs[-1].values())
        done = len(runs) * some.batch_size
        if any(entries > most and done >= least for most, least in _ENOUGH_ENTRIES):
            break
    return replace(blank, batches=batches, runs=runs)


def _with_decisions(
    seen: Observation, samples: Samples, count: int
) -> tuple[Observation, tuple[str, ...]]:
    """The observation with the scores behind the model's decisions, and those decisions."""
    decisions = [name for name, output in seen.outputs.items() if _is_decision(output)]
    wider, inner = with_scores(seen.model, decisions)
    if not inner:
        return seen, ()
    try:
        run = Session(wider, as_written=True).run
    except RunError:  # Old opsets do not subtract every type that they compare.
        return seen, ()
    seen = _observe(replace(seen, endings={**seen.endings, **inner}), samples, count, run)
    scored = (x for x in decisions if scores_name(x) in inner)
    return seen, tuple(name for name in scored if seen.outputs[scores_name(name)].is_float)


def _is_decision(output: Output) -> bool:
    if not output.is_float or output.ending.picks_rows:
        return True
    return output.flat.size > 1 and bool((output.flat == np.rint(output.flat)).all())


def _made_up(output: Output, seen: Observation) -> Metric:
    """Columns are pooled where noise cannot show their own spread.

    It hardly moves class scores, wide outputs, or what is averaged over pixels or tokens.
    """
    if not output.is_float:
        return Changes(output.name, _NO_DATA)
    scores = output.ending.kind == SOFTMAX or output.is_named(LOGITS)
    table = all(x.ndim < 3 and x.dtype.kind == "f" for x in seen.batches[0].feed.values())
    narrow = math.prod(output.shape[1:]) <= NARROW
    return Error(output.name, _NO_DATA, pooled=scores or not (table and narrow))


def _with_labels(metrics: list[Metric], seen: Observation) -> list[Metric]:
    """A plain classifier's labels are its own even where a glance cannot show that.

    Labels that do not fit it are then an error, which is found before any long work.
    """
    lead = metrics[0]
    alone = all(metric.output == lead.output for metric in metrics)
    if (
        isinstance(lead, Top1)
        and seen.labelled
        and (lead.reason == AS_ASKED or (alone and lead.certain))
    ):
        lead = replace(lead, labelled=True)
        lead.extract(next(seen.pairs()))
    return [lead, *metrics[1:]]


def _with_scores(
    metrics: list[Metric], decisions: tuple[str, ...], seen: Observation, synthetic: bool
) -> tuple[list[Metric], tuple[Metric, ...]]:
    """The metrics, with those of the scores behind decisions, and the probes for all of them."""
    probes: list[Metric] = []
    for name in decisions:
        parts = (scores_name(name), scores_name(name, "candidates"))
        inner = [seen.outputs[part] for part in parts if part in seen.outputs]
        own = next((metric for metric in metrics if name in metric.outputs), None)
        if isinstance(own, Boxes):
            probes += [Error(each.name, pooled=True) for each in inner if own.output == name]
            continue
        scores = [_made_up(x, seen) for x in inner] if synthetic else recognized(inner, seen)
        place = len(metrics) if own is None else metrics.index(own)
        keeps = own is not None and not seen.outputs[name].ending.picks_rows
        count = [Changes(name, "it follows from its scores", True)] if keeps else []
        metrics[place : place + 1] = [*scores, *count]
    for metric in metrics:
        if (probe := metric.for_probes()) is not None:
            probes.append(probe)
        elif not (isinstance(metric, Boxes) and metric.output in decisions):
            floats = (name for name in metric.outputs if seen.outputs[name].is_float)
            probes += [Error(name) for name in floats if not isinstance(metric, Changes)]
    return metrics, tuple(probes or metrics)
