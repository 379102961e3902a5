"""Training another architecture to stand in for a model."""

import time
from typing import Any, Literal

import onnx_ir as ir

from onnxshrink.api import conclude
from onnxshrink.core.context import Context
from onnxshrink.core.job import Job, prepare_job
from onnxshrink.core.settings import Settings
from onnxshrink.data.samples import Samples
from onnxshrink.data.sources import DataSource
from onnxshrink.evaluation.catalog import MetricRequest
from onnxshrink.evaluation.observation import read_config
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.io.adopt import adopt_interface, untie_vectors
from onnxshrink.io.models import ModelSource, load_model, stored_size
from onnxshrink.pipeline import parsing
from onnxshrink.pipeline.result import Result
from onnxshrink.runtime.session import RunError, Session
from onnxshrink.runtime.tryout import allows_trimming
from onnxshrink.utils.errors import ModelError
from onnxshrink.utils.extras import require_torch
from onnxshrink.utils.progress import Track, silent


def distill(
    teacher: ModelSource,
    student: ModelSource,
    *,
    data: DataSource,
    eval_data: DataSource | None = None,
    metric: MetricRequest = "auto",
    max_drop: float | Literal["off"] | None = None,
    time_limit: float | str = "15m",
    threads: int = 1,
    seed: int = 0,
    device: str = "cpu",
    progress: Track = silent,
    **training: Any,
) -> Result:
    """Train ``student`` to imitate ``teacher``, and measure it against the teacher.

    The arguments are those of ``onnxshrink distill``. ``training`` takes the options of the pass
    ``finetune``, such as ``epochs``. The result has the teacher's inputs and outputs. Nothing is
    printed, and both models are left as they are.

    Raises:
        InputError: A model, the data or the request is at fault.
        BudgetError: The result lost more than ``max_drop``. The error holds it as ``result``.
    """
    start = time.perf_counter()
    require_torch("distill")
    train = parsing.pass_class("finetune")(**{k: v for k, v in training.items() if v is not None})
    settings = Settings(
        max_drop=max_drop, time_limit=time_limit, threads=threads, seed=seed, device=device
    )
    train.check_setup(settings)
    original, learner = load_model(teacher), load_model(student)
    adopt_interface(learner, original)
    untie_vectors(learner)
    config = read_config(teacher)
    job = prepare_job(original, data, eval_data, metric, settings, progress, config=config)
    if (
        job.calibration
        and job.calibration.tokens
        and not _allows_trimming(learner, job.calibration)
    ):
        job = job.untrimmed()
    train.check_model(learner, Context(job, None))
    _check_answers(learner, job)
    # Cleaning comes last: it would fold away biases that are still zero and gains that are one.
    steps = [train, parsing.pass_class("clean")()]
    return conclude(job, steps, stored_size(teacher, original), start, learner)


def _allows_trimming(student: ir.Model, samples: Samples) -> bool:
    try:
        return allows_trimming(samples, Session(student, as_written=True))
    except RunError:  # The check of its answers names that fault.
        return False


def _check_answers(student: ir.Model, job: Job) -> None:
    batch = job.validation.samples.batched(2).batch(0)
    try:
        actual = Session(student, as_written=True).run(batch.feed)
    except RunError as error:
        raise ModelError(
            f"The student does not run on the teacher's data: {error} Export it again."
        ) from error
    expected = Session(job.original, as_written=True).run(batch.feed)
    for name, old, new in Pair(batch, expected, actual).tensors():
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise ModelError(
                f"For the output {name!r} the teacher gives {old.dtype} {list(old.shape)}, but the "
                f"student {new.dtype} {list(new.shape)}. Give the student a matching last layer."
            )
