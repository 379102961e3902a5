"""The cheap stages that a model offers: what each costs, and its head as fitted to the scores."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.data.labels import IGNORED, class_labels
from onnxshrink.data.padding import without_padding
from onnxshrink.data.samples import Samples
from onnxshrink.evaluation.metrics.entities import Entities
from onnxshrink.evaluation.metrics.top1 import Top1
from onnxshrink.graph.edit import is_op, name_of
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers import cost, fake_quant
from onnxshrink.layers.layer import layers_of
from onnxshrink.lowering.lower import lower
from onnxshrink.runtime.session import RunError, Session
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.solve.ridge import Distance, Features, Fit
from onnxshrink.utils.arrays import Array, Shapes

from .graphs import Builder
from .trunk import Exit, Size, Trunk

LEAST_SAMPLES = 64
_EFFORT, _MOST_ROWS = 5, 12_000
_MOST_EXITS, _MOST_RESIZED = 7, 3  # At the model's own resolution, and at each lower one.
_DEEPEST = 0.9  # A later exit, as a share of the model's time, saves too little.
_SHALLOWEST_RESIZED = 0.55
_ELEMENT = 4  # Any other operator's time for one element of its result, in multiplies.


@dataclass(frozen=True)
class Stage:
    exit: Exit
    #: The time of each node up to the exit, as a share of the whole model's.
    costs: dict[str, float]
    head: Fit
    pooled: Array  #: The features of each sample.
    distance: Distance
    detail: Array  #: At a lower resolution, how much of it each image has; else zeros.


@dataclass(frozen=True)
class Stages:
    found: list[Stage]  #: From the cheapest.
    scores: Array  #: The model's own, with a row for each sample or each real token.
    labels: Array  #: The class of each row, where the samples have labels.
    starts: Array  #: The first of each sample's rows.
    lengths: Array  #: Each sample's number of tokens, or 1.
    costs: dict[str, float]  #: The time of each node of the whole model, as a share of all.
    time: float  #: The whole model's, in multiplies.


def node_times(nodes: list[ir.Node], shapes: Shapes, floats: bool = False) -> dict[str, float]:
    """By the cost model, on the kernels that the nodes have or, with ``floats``, on float ones."""

    def time(node: ir.Node) -> float:
        if layers := layers_of(node):
            integer = fake_quant.is_integer(layers[0]) and not floats
            return sum(
                (cost.integer_time if integer else cost.float_time)(x, shapes) for x in layers
            )
        if is_op(node, "QuantizeLinear", "DequantizeLinear"):  # Kernels mostly absorb these.
            return 0
        return cost.node_multiplies(node, shapes) + _ELEMENT * cost.elements(
            node.outputs[0], shapes
        )

    return {name_of(node): time(node) for node in nodes}


def fit_stages(
    trunk: Trunk, context: Context, resize: bool, only: Collection[str] | None = None
) -> Stages | None:
    """Fit the likely stages, or ``only`` the named ones. None with too few samples."""
    samples = context.calibration_samples(_EFFORT)
    if (
        samples is None
        or len(samples) * len(next(iter(samples.first.feed.values()))) < LEAST_SAMPLES
    ):
        return None
    if trunk.per_token:
        most = int(_MOST_ROWS / (trunk.shapes[trunk.scores][1] * samples.fill()))
        samples = samples.pick(range(0, len(samples), -(-len(samples) // max(most, LEAST_SAMPLES))))
    times = node_times(ancestors(trunk.model.graph.outputs), trunk.shapes)
    total, costs = sum(times.values()), dict[Exit, dict[str, float]]()
    for size in ((), *(trunk.sizes() if resize else ())):
        found = _times_to_exits(trunk, size, context)
        named = _likely(found, total) if only is None else [x for x in found if x.name in only]
        costs |= {at: {name: t / total for name, t in found[at].items()} for at in named}
    scores, labels, lengths, detail, features, pooled = _observe(
        trunk, list(costs), samples, context
    )
    stages = []
    for at in context.job.track(list(costs), "Fitting heads"):
        if not (np.isfinite(features[at]).all() and np.isfinite(scores).all()):
            continue
        components = Features(pooled[at])
        if at.value == trunk.scores:
            head = _rescaled(features[at], scores)
        else:
            head = (
                Features(features[at]) if trunk.per_token or at.watched else components
            ).regress(scores)
        seen = detail if at.size else np.zeros(len(lengths))
        stages.append(Stage(at, costs[at], head, pooled[at], components.distance(), seen))
    stages.sort(key=lambda stage: sum(stage.costs.values()))
    starts = np.cumsum(lengths) - lengths if trunk.per_token else np.arange(len(scores))
    return Stages(
        stages, scores, labels, starts, lengths, {x: t / total for x, t in times.items()}, total
    )


def _times_to_exits(trunk: Trunk, size: Size, context: Context) -> dict[Exit, dict[str, float]]:
    """The time of each node ahead of each exit that can be reached at this resolution."""
    exits = [replace(at, size=size) for at in trunk.exits]
    if size:
        exits.append(Exit("the end", trunk.scores, size=size))
    while exits:
        builder = Builder(trunk, None)
        values = [builder.tensor(at) for at in exits]
        try:
            shapes = (
                observe_shapes(builder.showing(values), context.job.feed) if size else trunk.shapes
            )
        except RunError:  # Such a layer as a dense one behind a Flatten needs the full size.
            shapes = {}
        whole = (trunk.shapes[at.value] for at in exits)
        if all(
            shapes.get(name_of(x), ())[:1] == own[:1] for x, own in zip(values, whole, strict=True)
        ):
            times = node_times(list(builder.model.graph), shapes)
            return {
                at: {f"{x}{size or ''}": times[x] for x in map(name_of, ancestors([value]))}
                for at, value in zip(exits, values, strict=True)
            }
        exits = exits[: len(exits) * 2 // 3]
    return {}


def _likely(found: dict[Exit, dict[str, float]], total: float) -> list[Exit]:
    """A few of the exits of one resolution, evenly spread over their times."""
    times = {at: sum(each.values()) for at, each in found.items()}
    deepest = max(times.values(), default=0)
    if any(at.size for at in found):
        wanted = deepest * np.linspace(_SHALLOWEST_RESIZED, 1, _MOST_RESIZED)
        ends = list(found)[-2:]  # The model's own head, and a new one on its last features.
    else:
        wanted, ends = _DEEPEST * total * np.linspace(0, 1, _MOST_EXITS + 1)[1:], list(found)[-1:]
    offered = [at for at, time in times.items() if time < _DEEPEST * total]
    nearest = (min(offered, key=lambda at: abs(times[at] - x)) for x in wanted if offered)
    return [at for at in dict.fromkeys([*nearest, *ends]) if at in offered]


def _observe(
    trunk: Trunk, exits: list[Exit], samples: Samples, context: Context
) -> tuple[Array, Array, Array, Array, dict[Exit, Array], dict[Exit, Array]]:
    """Scores and labels; each sample's length and detail; by exit, its two kinds of features."""
    builder = Builder(trunk, samples.padding)
    features = {at: name_of(builder.features(at)) for at in exits}
    pooled = {at: name_of(builder.pooled(at.watched or at)) for at in exits}
    detail = builder.detail if trunk.image else builder.scores
    shown = (
        builder.scores,
        detail,
        *map(builder.features, exits),
        *(builder.pooled(x.watched or x) for x in exits),
    )
    run = Session(lower(builder.showing(shown), context.job.backend, packed=False)).run
    labelled = any(isinstance(x, Top1 | Entities) and x.labelled for x in context.job.task.metrics)
    parts: defaultdict[str, list[Array]] = defaultdict(list)
    lengths, labels = [], []
    for index in context.job.track(range(samples.batch_count if exits else 1), "Running stages"):
        feed, known, mask = samples.batch(index)
        outputs = run(feed)
        shape = outputs[trunk.scores].shape
        mask = mask if mask is not None and (len(shape) == 2 or mask.shape == shape[:2]) else None
        lengths += [np.prod(shape[1:-1])] * shape[0] if mask is None else list(mask.sum(axis=1))
        classes = np.full(shape[:-1], IGNORED)
        if known is not None and labelled:
            classes = class_labels(known, (*shape[:-1], max(shape[-1], 2))).reshape(shape[:-1])
        labels.append(classes.ravel() if mask is None or len(shape) == 2 else classes[mask])
        for name, array in outputs.items():
            rows = without_padding(array, mask) if array.ndim == 3 else array
            parts[name].append(rows.reshape(-1, array.shape[-1]))
    arrays = {name: np.concatenate(each) for name, each in parts.items()}
    by_exit = ({at: arrays[name] for at, name in x.items()} for x in (features, pooled))
    return (
        arrays[trunk.scores],
        np.concatenate(labels),
        np.array(lengths, int),
        arrays[name_of(detail)][:, 0],
        next(by_exit),
        next(by_exit),
    )


def _rescaled(own: Array, wanted: Array) -> Fit:
    """The model's own scores, with each class's mean put right."""
    bias = (wanted - own).mean(axis=0)
    return Fit(np.array(1.0), bias, own + bias)


def changes(trunk: Trunk, stage: Stage, what: str) -> Iterator[tuple[str, str]]:
    """The layers behind an exit, or all for a lower resolution, each with this description."""
    for node in ancestors(trunk.model.graph.outputs):
        if stage.exit.size or name_of(node) not in stage.costs:
            yield from ((layer.name, what) for layer in layers_of(node))
