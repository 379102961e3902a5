"""Reading class scores and labels, for the metrics that need them."""

from __future__ import annotations

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.errors import DataError

IGNORED = -100  # The label of a position that does not count, as in torch.


def as_logits(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both outputs as logits, classes last. They may hold logits or probabilities."""
    pair = [np.atleast_1d(a).astype(np.float32) for a in (expected, actual)]
    if expected.ndim == 1:
        pair = [a[:, None] for a in pair]
    elif expected.ndim > 3:  # Segmentation: classes come before the pixels.
        pair = [np.moveaxis(a, 1, -1) for a in pair]
    bounded = pair[0].min(initial=0) >= 0 and pair[0].max(initial=0) <= 1
    if pair[0].shape[-1] == 1:  # One score for two classes.
        pair = [np.concatenate([1 - a if bounded else 0 * a, a], axis=-1) for a in pair]
    if bounded and np.allclose(pair[0].sum(axis=-1), 1, atol=0.01):
        pair = [np.log(a.clip(1e-30)) for a in pair]
    return pair[0].clip(-1e30), pair[1].clip(-1e30)


def class_labels(labels: Array, shape: tuple[int, ...]) -> Array:
    """One class index per row of logits of this shape."""
    if labels.shape == shape and shape[-1] > 1 and (np.count_nonzero(labels, -1) == 1).all():
        labels = labels.argmax(axis=-1)  # They were one-hot.
    if labels.dtype.kind not in "iubf" or labels.size * shape[-1] != np.prod(shape):
        raise DataError(
            f"The labels have the shape {list(labels.shape)} and the type {labels.dtype}, but the "
            f"model gives class scores of the shape {list(shape)}. Give one class index for each."
        )
    indices = np.nan_to_num(labels.reshape(-1), nan=-1).astype(np.int64)
    valid = (indices == labels.reshape(-1)) & (indices >= 0) & (indices < shape[-1])
    if not (valid | (indices == IGNORED)).all():
        raise DataError(
            f"The labels must be class indices from 0 to {shape[-1] - 1}, but one is "
            f"{labels.reshape(-1)[~valid & (indices != IGNORED)][0]}. Renumber or remove them."
        )
    return indices
