"""Two models side by side: size, latency, quality, and the layer at which they part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import onnx_ir as ir

from onnxshrink.analysis.divergence import gaps
from onnxshrink.core.job import Job, prepare_job
from onnxshrink.core.settings import Settings
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import DataSource
from onnxshrink.evaluation.catalog import MetricRequest
from onnxshrink.evaluation.observation import read_config
from onnxshrink.evaluation.splits import spread
from onnxshrink.io.adopt import adopt_interface
from onnxshrink.io.models import ModelSource, load_model, stored_size
from onnxshrink.layers import cost, node_costs
from onnxshrink.layers.recurrent import put_steps_first
from onnxshrink.pipeline.summary import quality_of, timed_shapes
from onnxshrink.report.findings import Comparison, Gap
from onnxshrink.report.record import Figures
from onnxshrink.runtime.environment import environment
from onnxshrink.runtime.session import RunError, load_given, loaded
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.timing import latencies
from onnxshrink.runtime.tryout import allows_trimming, try_out
from onnxshrink.utils.arrays import Feed
from onnxshrink.utils.errors import ModelError, UsageError
from onnxshrink.utils.progress import Track, silent

_TRACED = 16  # Samples on which layers are compared.
_TIMING = 1.0  # Latency is measured for this many seconds.


def compare(
    first: ModelSource,
    second: ModelSource,
    *,
    data: DataSource | None = None,
    metric: MetricRequest = "auto",
    max_drop: float | Literal["off"] | None = None,
    tolerance: float = 1.0,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int = 1,
    seed: int = 0,
    progress: Track = silent,
) -> Comparison:
    """Measure ``second`` against ``first`` on all of ``data``, or on made-up inputs.

    There is no limit unless ``max_drop`` gives one; ``quality.passed`` tells whether it is kept.
    A layer diverges if its error is above ``tolerance`` per cent.

    Raises:
        InputError: A model, the data or the request is at fault.
    """
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise UsageError(f"{tolerance!r} is not valid as tolerance. Give per cent, 0 or more.")
    limit = "off" if max_drop is None else max_drop
    settings = Settings(max_drop=limit, input_shapes=input_shapes or {}, threads=threads, seed=seed)
    old, new = load_model(first), load_model(second)
    sizes = stored_size(first, old), stored_size(second, new)
    put_steps_first(new)
    _pair(new, old)
    if data is None:
        shapes = _fixed_shapes(new, old) | settings.input_shapes
        settings = settings.model_copy(update={"input_shapes": shapes})
    config = read_config(first)
    job = prepare_job(old, data, None, metric, settings, progress, config=config, measuring=True)
    job = _for_both(job, new)
    try:
        score = job.test.measure(new, "Running the second model")
        times = latencies([old, new], [job.feed], settings.threads, _TIMING)
    except RunError as error:
        job.blame_data()
        raise _unfit(error) from error
    flat = node_costs.flattened(old), node_costs.flattened(new)
    layers: list[Gap] = []
    notes = list(job.test.samples.notes)
    try:
        traced = spread(job.calibration or job.test.samples, _TRACED).batched(1)
        layers = gaps(*flat, traced, tolerance)
    except RunError as error:
        notes.append(f"The layers could not be compared: {error}")
    if any(True for _ in old.graph.subgraphs()):
        notes.append("Layers and multiplies inside If, Loop and Scan are left out.")
    before, after = (
        Figures(size, _multiplies(model, job.feed), 1000 * time, loaded(model).weight_bytes)
        for size, model, time in zip(sizes, flat, times, strict=True)
    )
    return Comparison(
        before=before,
        after=after,
        quality=quality_of(job, score),
        first_divergence=next((gap.name for gap in layers if gap.diverges), None),
        tolerance=tolerance,
        layers=layers,
        input_shapes=timed_shapes(job),
        threads=settings.threads,
        seed=settings.seed,
        notes=notes,
        environment=environment(),
    )


def _pair(new: ir.Model, old: ir.Model) -> None:
    """Give the second model the first one's names. It may fix sizes that the first leaves open."""
    interfaces = _interface(old), _interface(new)
    declared = {value: value.shape for value in new.graph.inputs}
    for value in declared:
        value.shape = None
    try:
        adopt_interface(new, old)
    except ModelError:
        raise ModelError(
            "The models cannot be compared. The first {}; the second {}. Export both with the "
            "same inputs and outputs.".format(*interfaces)
        ) from None
    for value, shape in declared.items():
        value.shape = shape


def _interface(model: ir.Model) -> str:
    inputs = (f"{spec.name!r} as {spec.dtype} {spec.describe()}" for spec in inputs_of(model))
    outputs = (repr(value.name) for value in model.graph.outputs)
    return f"takes {', '.join(inputs)} and gives {', '.join(outputs)}"


def _fixed_shapes(new: ir.Model, old: ir.Model) -> dict[str, tuple[int, ...]]:
    """The shapes that the second model insists on, where the first allows them."""
    shapes = {}
    for own, twin in zip(inputs_of(new), inputs_of(old), strict=True):
        shape = tuple(dim for dim in own.dims or () if isinstance(dim, int))
        if shape == own.dims and twin.fits(shape):
            shapes[own.name] = shape
    return shapes


def _for_both(job: Job, new: ir.Model) -> Job:
    """The job with batches, trimming and other sizes as far as the second model allows them."""
    session = load_given(new, "the second model", as_written=False)
    try:
        session.run(job.feed)
    except RunError as error:
        raise _unfit(error) from error
    trimmed = job.calibration if job.calibration and job.calibration.tokens else None
    if trimmed and not allows_trimming(spread(trimmed, _TRACED), session):
        job = replace(job, calibration=None)
    samples = job.test.samples
    if samples.batch_size > 1 and not try_out(samples.head(2), session).stackable:
        samples = replace(samples.batched(1), stackable=False)
    fixed = {
        (spec.name, axis)
        for spec in inputs_of(new)
        for axis, dim in enumerate(spec.dims or ())
        if isinstance(dim, int)
    }
    free = (x for x in job.task.free if fixed.isdisjoint((n, a) for n in x for a in x[n]))
    return replace(job, test=job.test.on(samples, replace(job.task, free=tuple(free))))


def _unfit(error: RunError) -> ModelError:
    return ModelError(
        f"The second model does not run on inputs that the first takes: {error} Give samples or "
        "shapes that suit both, with --data or --input-shape."
    )


def _multiplies(model: ir.Model, feed: Feed) -> int:
    shapes = observe_shapes(model, feed)
    return sum(cost.node_multiplies(node, shapes) for node in node_costs.NodeCosts(model).layers)
