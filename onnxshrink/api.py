"""The Python interface."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Literal

import onnx_ir as ir

from onnxshrink.contract import Pass, Stage
from onnxshrink.core.job import Job, prepare_job
from onnxshrink.core.settings import Settings
from onnxshrink.data.sources import DataSource
from onnxshrink.evaluation.catalog import MetricRequest
from onnxshrink.evaluation.observation import read_config
from onnxshrink.io.models import ModelSource, load_model, stored_size
from onnxshrink.pipeline import parsing
from onnxshrink.pipeline.advice import advice, missed_targets
from onnxshrink.pipeline.recipes import Replay, load_recipe
from onnxshrink.pipeline.result import BudgetError, Result
from onnxshrink.pipeline.summary import summarize
from onnxshrink.pipeline.verdict import run_pipeline
from onnxshrink.runtime.session import RunError
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.progress import Track, silent


def optimize(
    model: ModelSource,
    passes: parsing.PassSpec | None = None,
    *,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    metric: MetricRequest = "auto",
    max_drop: float | Literal["off"] | None = None,
    goal: Literal["speed", "size"] = "speed",
    time_limit: float | str = "15m",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    exclude: str | Sequence[str] = (),
    portable: bool = False,
    threads: int = 1,
    seed: int = 0,
    device: str = "cpu",
    target_size: int | str | None = None,
    target_speedup: float | str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    progress: Track = silent,
) -> Result:
    """Compress a model, and measure the result against it in onnxruntime.

    The arguments are those of ``onnxshrink optimize``. Nothing is printed or written, and
    ``model`` is left as it is.

    Raises:
        InputError: The model, the data or the request is at fault.
        BudgetError: The result lost more than ``max_drop``, or missed a target. The error holds it
            as ``result``.
    """
    start = time.perf_counter()
    if recipe is not None and passes is not None:
        raise UsageError("A recipe names its own passes. Give either --recipe or --passes.")
    if target_size is not None and target_speedup is not None:
        raise UsageError("Give either --target-size or --target-speedup.")
    spec, seconds = (passes, 0.0) if recipe is None else load_recipe(recipe)
    steps = parsing.build_pipeline(parsing.DEFAULT if spec is None else spec)
    settings = Settings(
        max_drop=max_drop,
        goal="size" if target_size is not None else "speed" if target_speedup is not None else goal,
        time_limit=time_limit,
        input_shapes=input_shapes or {},
        exclude=exclude,
        portable=portable,
        threads=threads,
        seed=seed,
        device=device,
        target_size=target_size,
        target_speedup=target_speedup,
    )
    if settings.targeted and not any(step.searches for step in steps):
        raise UsageError(
            "Only auto aims at a target. Leave out --passes and --recipe, or the target."
        )
    for step in steps:
        step.check_setup(settings)
    original = load_model(model)
    size = stored_size(model, original)
    # A search for less work goes as far as the held-out samples vouch for, so it gets more of them.
    cutting = any(x.adapts() and x.stage in (Stage.STRUCTURE, Stage.ADAPTIVE) for x in steps)
    if steps[-1].searches or (cutting and settings.max_drop != "off"):
        seconds = settings.time_limit
    config = read_config(model)
    job = prepare_job(
        original, data, eval_data, metric, settings, progress, config=config, search_seconds=seconds
    )
    return conclude(job, steps, size, start)


def conclude(
    job: Job, steps: list[Pass], size: int, start: float, student: ir.Model | None = None
) -> Result:
    """Run the passes, and hold the result to the budget."""
    with ExitStack() as ending:
        try:
            verdict = run_pipeline(job, steps, student, ending)
        except RunError:
            job.blame_data()
            raise
        replay = Replay(verdict.run.steps, job.search_seconds)
        result = Result(verdict.run.lowered, summarize(job, verdict, size, start), replay)
    if not result.report.quality.passed or missed_targets(result.report):
        raise BudgetError(advice(job, steps, result.report), result)
    return result
