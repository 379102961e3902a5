"""How far one of the student's values is from the teacher's. Padded positions never count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from onnxshrink.data.padding import real_rows
from onnxshrink.metrics.classes import IGNORED, class_labels
from onnxshrink.train.lessons import Lesson

#: Takes the student's value, the teacher's in the same shape, and their lesson.
Loss: TypeAlias = Callable[[Tensor, Tensor, Lesson], Tensor]

_MASKED = 1e30
_GAP = 6.0  # Columns are weighed apart if their sizes differ by this factor.
_DENSE = 0.25  # A column that is zero more often says too little about its size.


def real_part(value: Tensor, lesson: Lesson) -> Tensor:
    """The rows of the real tokens if the value runs over tokens; else all of it."""
    real = real_rows(lesson.mask, tuple(value.shape))
    if real is None:
        return value
    return value.reshape(len(real), -1)[torch.from_numpy(real).to(value.device)]


def _unmasked(actual: Tensor, expected: Tensor, lesson: Lesson) -> tuple[Tensor, Tensor]:
    """Both without padding, and zero where the teacher has a mask's infinity."""
    actual, expected = real_part(actual, lesson), real_part(expected, lesson)
    if expected.sum().abs() < _MASKED:
        return actual, expected
    usable = expected.abs() < _MASKED
    return actual.where(usable, 0), expected.where(usable, 0)


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)


@dataclass(frozen=True)
class SquaredError:
    """The mean squared error as a share of the teacher's variance."""

    variance: Tensor  #: A scalar, or one per column.

    @classmethod
    def fit(cls, name: str, lessons: Sequence[Lesson], by_column: bool) -> SquaredError:
        """``by_column`` keeps large columns (pixel boxes) from drowning small ones (scores)."""
        values = [_unmasked(x.targets[name], x.targets[name], x)[1] for x in lessons]
        flat = torch.cat([value.reshape(-1) for value in values])
        variance = _mean((flat - _mean(flat)).square()).maximum(1e-6 * _mean(flat.square()))
        variance = variance.where(variance > 0, 1.0)
        found = [_column_variances(values, axis, variance) for axis in (1, -1) if by_column]
        return cls(max([variance, *found], key=lambda v: float(v.max() / v.min())))

    def __call__(self, actual: Tensor, expected: Tensor, lesson: Lesson) -> Tensor:
        actual, expected = _unmasked(actual, expected, lesson)
        if self.variance.ndim and expected.shape[-self.variance.ndim] == len(self.variance):
            return _mean((actual - expected).square() / self.variance)
        error = functional.mse_loss(actual, expected, reduction="sum") / max(expected.numel(), 1)
        return error / self.variance.mean()


def _column_variances(values: list[Tensor], axis: int, overall: Tensor) -> Tensor:
    """One variance per column along ``axis``, shaped to broadcast, if their sizes call for it."""
    if any(v.ndim < 2 or not v.numel() for v in values) or len({v.shape[axis] for v in values}) > 1:
        return overall
    columns = torch.cat([value.movedim(axis, 0).flatten(1) for value in values], dim=1)
    squares = columns.square().mean(1)
    dense = ((columns != 0).float().mean(1) >= _DENSE) & (squares > 1e-12 * squares.max())
    if not dense.any() or squares[dense].max() < _GAP**2 * squares[dense].min():
        return overall
    variances = columns.var(1, correction=0).maximum(0.01 * squares).where(dense, overall)
    return variances.reshape(-1, *[1] * (values[0].ndim - 1 - axis % values[0].ndim))


def cosine_error(actual: Tensor, expected: Tensor, lesson: Lesson) -> Tensor:
    """Twice one minus the cosine of the embeddings, as the metric pools them."""

    def embed(value: Tensor) -> Tensor:
        if value.ndim == 3:
            if lesson.mask is not None and lesson.mask.shape == value.shape[:2]:
                value = value.where(torch.from_numpy(lesson.mask).to(value.device)[..., None], 0)
            value = value.sum(1)
        return functional.normalize(torch.atleast_2d(value).flatten(1))  # type: ignore[no-untyped-call]

    return _mean((embed(actual) - embed(expected)).square().sum(1))


def _classes_last(scores: Tensor) -> Tensor:
    if scores.ndim < 2:
        return scores.reshape(-1, 1)
    return scores.movedim(1, -1) if scores.ndim > 3 else scores


def are_probabilities(values: Sequence[Tensor]) -> bool:
    """Whether some class scores are probabilities and not logits."""
    return all(
        bool(((scores >= 0) & (scores <= 1)).all())
        and (scores.shape[-1] == 1 or bool(((scores.sum(-1) - 1).abs() < 0.01).all()))
        for scores in map(_classes_last, values)
    )


def _logits(scores: Tensor, probabilities: bool) -> Tensor:
    scores = _classes_last(scores)
    if scores.shape[-1] == 1:  # One score for two classes.
        scores = torch.cat([1 - scores if probabilities else 0 * scores, scores], dim=-1)
    return scores.clamp(min=1e-30).log() if probabilities else scores.clamp(min=-_MASKED)


@dataclass(frozen=True)
class SoftLabels:
    """``(1 - alpha) T² KL(teacher at T, student at T) + alpha CE(labels, student)``."""

    temperature: float
    alpha: float
    probabilities: tuple[bool, bool]  #: Whether the student gives them, and the teacher.

    def __call__(self, actual: Tensor, expected: Tensor, lesson: Lesson) -> Tensor:
        both = list(map(_logits, (actual, expected), self.probabilities))
        shape = tuple(both[0].shape)
        student, teacher = (real_part(logits, lesson).reshape(-1, shape[-1]) for logits in both)
        new, old = ((logits / self.temperature).log_softmax(1) for logits in (student, teacher))
        soft = self.temperature**2 * _mean((old.exp() * (old - new)).sum(1))
        if lesson.labels is None or not self.alpha:
            return soft
        indices, real = class_labels(lesson.labels, shape), real_rows(lesson.mask, shape)
        labels = torch.from_numpy(indices if real is None else indices[real]).to(student.device)
        hard = functional.cross_entropy(student, labels, ignore_index=IGNORED, reduction="sum")
        return (1 - self.alpha) * soft + self.alpha * hard / (labels != IGNORED).sum().clamp(min=1)
