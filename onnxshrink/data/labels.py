"""Reading class scores and labels."""

import numpy as np

from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError

IGNORED = -100  # The label of a position that does not count, as in torch.
_SATURATED = 6e-6  # Nearer than this to 0 or 1, float32 keeps too few digits of a Sigmoid.


def is_unit_range(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def sums_to_one(values: Array, axis: int = -1) -> bool:
    """Whether the values are probabilities along an axis."""
    return is_unit_range(values) and bool(np.allclose(values.sum(axis=axis), 1, atol=0.01))


def are_probabilities(scores: Array) -> bool:
    """Whether class scores, with classes last, are probabilities and not logits."""
    return is_unit_range(scores) if scores.shape[-1] == 1 else sums_to_one(scores)


def as_logits(scores: Array, probabilities: bool) -> Array:
    """Class scores, with classes last, as logits. A single score stands for two classes."""
    scores = scores.astype(np.float32)
    if scores.shape[-1] > 1:
        return np.log(scores.clip(1e-30)) if probabilities else scores.clip(-1e30)
    if probabilities:
        scores = scores.clip(_SATURATED, 1 - _SATURATED)
        scores = np.log(scores / (1 - scores))
    return np.concatenate([np.zeros_like(scores), scores.clip(-1e30, 1e30)], axis=-1)


def class_labels(labels: Array, shape: tuple[int, ...]) -> Array:
    """One class index per row of logits of this shape."""
    wide = labels.shape[-1:] == shape[-1:] != (1,) and labels.size == np.prod(shape)
    if wide and (np.count_nonzero(labels, -1) == 1).all():
        labels = labels.argmax(axis=-1)  # They were one-hot.
    if labels.dtype.kind not in "iubf" or labels.size * shape[-1] != np.prod(shape):
        raise DataError(
            f"The labels have the shape {list(labels.shape)} and the type {labels.dtype}, but the "
            f"model gives {np.prod(shape[:-1])} rows of {shape[-1]} class scores for them. Give "
            "one class index for each."
        )
    indices = np.nan_to_num(labels.reshape(-1), nan=-1).astype(np.int64)
    valid = (indices == labels.reshape(-1)) & (indices >= 0) & (indices < shape[-1])
    if not (valid | (indices == IGNORED)).all():
        raise DataError(
            f"The labels must be class indices from 0 to {shape[-1] - 1}, but one is "
            f"{labels.reshape(-1)[~valid & (indices != IGNORED)][0]}. Renumber or remove them."
        )
    return indices
