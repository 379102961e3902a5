"""A model's quality on a workload's test samples, and how close it stays to the original."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.session import open_session
from benchmarks.tasks import task_of
from benchmarks.tasks.base import Task
from models.workload import Workload


@dataclass(frozen=True)
class Quality:
    score: float
    """The measure of the workload's task, in points out of 100."""
    lost: float
    """The original's score minus this one."""
    closeness: float
    """The agreement with the original's answers, as the task measures it."""


def evaluate(workload: Workload, model: Path) -> Quality:
    task = task_of(workload)
    original = _original_predictions(task)
    predictions = original if model == workload.model else _predict(task, model)
    score = task.score(predictions)
    return Quality(score, task.score(original) - score, task.closeness(predictions, original))


def _original_predictions(task: Task) -> np.ndarray:
    cache = task.workload.folder / "predictions.npy"
    if not cache.exists():
        np.save(cache, _predict(task, task.workload.model))
    return np.load(cache)


def _predict(task: Task, model: Path) -> np.ndarray:
    return task.predict(open_session(model, threads=1))
