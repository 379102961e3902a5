"""How far one of the student's values is from the teacher's. Padded positions never count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from onnxshrink.data.labels import IGNORED, class_labels
from onnxshrink.data.padding import real_rows, without_padding
from onnxshrink.data.samples import Batch
from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.train.batches import DistillationBatch
from onnxshrink.train.tensors import to_array

#: Takes the student's value, the teacher's in the same shape, and their batch.
type Loss = Callable[[Tensor, Tensor, DistillationBatch], Tensor]

_MASKED = 1e30
_LEAST_VARIANCE = 1e-20  # Below this, a value is constant.


def _unmasked(actual: Tensor, expected: Tensor, batch: DistillationBatch) -> tuple[Tensor, Tensor]:
    """Both values without padding, and zero where the teacher has a mask's infinity."""
    actual, expected = without_padding(actual, batch.mask), without_padding(expected, batch.mask)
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
    def fit(cls, metric: Error, batches: Sequence[DistillationBatch]) -> SquaredError:
        """The loss with the metric's own variances, along the axis on which they differ most."""
        pairs, target = [], batches[0].targets[metric.output]
        for batch in batches:
            feed = {name: to_array(value) for name, value in batch.inputs.items()}
            values = {metric.output: to_array(batch.targets[metric.output])}
            pairs.append(Pair(Batch(feed, mask=batch.mask), values, values))
        cut = max(metric.fitted(pairs).cuts, key=lambda x: x.variance.max() / x.variance.min())
        variance = torch.from_numpy(cut.variance).to(target)
        variance = variance.where(variance > _LEAST_VARIANCE, 1.0)
        if len(variance) == 1:
            return cls(variance[0])
        return cls(variance.reshape(-1, *[1] * max(target.ndim - 1 - cut.axis, 0)))

    def __call__(self, actual: Tensor, expected: Tensor, batch: DistillationBatch) -> Tensor:
        actual, expected = _unmasked(actual, expected, batch)
        rank = self.variance.ndim
        if 0 < rank <= expected.ndim and expected.shape[-rank] == len(self.variance):
            return _mean((actual - expected).square() / self.variance)
        error = functional.mse_loss(actual, expected, reduction="sum") / max(expected.numel(), 1)
        return error / self.variance.mean()


def cosine_error(
    actual: Tensor, expected: Tensor, batch: DistillationBatch, first: bool = False
) -> Tensor:
    """Twice one minus the cosine of the embeddings, as the metric pools them."""

    def embed(value: Tensor) -> Tensor:
        if value.ndim == 3 and first:
            value = value[:, 0]
        elif value.ndim == 3:
            if batch.mask is not None and batch.mask.shape == value.shape[:2]:
                value = value.where(torch.from_numpy(batch.mask).to(value.device)[..., None], 0)
            value = value.sum(1)
        return functional.normalize(torch.atleast_2d(value).flatten(1))  # type: ignore[no-untyped-call]

    return _mean((embed(actual) - embed(expected)).square().sum(1))


def classes_last(scores: Tensor, axis: int | None) -> Tensor:
    """The scores with classes last. Without a class axis, each entry is one binary score."""
    return scores[..., None] if axis is None else scores.movedim(axis, -1)


def _logits(scores: Tensor, probabilities: bool) -> Tensor:
    if scores.shape[-1] == 1:  # One score for two classes.
        scores = torch.cat([1 - scores if probabilities else 0 * scores, scores], dim=-1)
    return scores.clamp(min=1e-30).log() if probabilities else scores.clamp(min=-_MASKED)


@dataclass(frozen=True)
class SoftLabels:
    """``(1 - alpha) T² KL(teacher at T, student at T) + alpha CE(labels, student)``."""

    temperature: float
    alpha: float
    probabilities: tuple[bool, bool]  #: Whether the student gives them, and the teacher.
    axis: int | None = -1  #: The axis of the classes.

    def __call__(self, actual: Tensor, expected: Tensor, batch: DistillationBatch) -> Tensor:
        scores = (classes_last(each, self.axis) for each in (actual, expected))
        both = list(map(_logits, scores, self.probabilities, strict=False))
        shape = tuple(both[0].shape)
        student, teacher = (without_padding(x, batch.mask).reshape(-1, shape[-1]) for x in both)
        new, old = ((logits / self.temperature).log_softmax(1) for logits in (student, teacher))
        soft = self.temperature**2 * _mean((old.exp() * (old - new)).sum(1))
        if batch.labels is None or not self.alpha:
            return soft
        indices, real = class_labels(batch.labels, shape), real_rows(batch.mask, shape)
        labels = torch.from_numpy(indices if real is None else indices[real]).to(student.device)
        hard = functional.cross_entropy(student, labels, ignore_index=IGNORED, reduction="sum")
        return (1 - self.alpha) * soft + self.alpha * hard / (labels != IGNORED).sum().clamp(min=1)
