"""Which positions of a tensor hold real tokens."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from onnxshrink.utils.arrays import Array, Feed


class Padding(NamedTuple):
    """The input that marks padded tokens, and its value at the real ones."""

    name: str
    real: bool

    def mask(self, feed: Feed) -> Array:
        """``(batch, tokens)``: True at real tokens."""
        found: Array = (feed[self.name] != 0) == self.real
        return found


def mask_names(feed: Feed) -> list[str]:
    """The inputs that look like padding masks: matrices of ones and zeros, named as masks."""
    return [
        name
        for name, array in feed.items()
        if "mask" in name.lower()
        and array.ndim == 2
        and array.size
        and ((array == 0) | (array == 1)).all()
    ]


def real_rows(mask: Array | None, shape: tuple[int, ...]) -> Array | None:
    """One flag per vector along the last axis, if a tensor of this shape runs over the tokens."""
    if mask is None or len(shape) < 2:
        return None
    if len(shape) == 2:
        return mask.reshape(-1) if shape[0] == mask.size else None
    if shape[0] == len(mask) and shape[1] == mask.shape[1]:
        return mask.reshape(-1).repeat(math.prod(shape[2:-1]))
    if shape[:-1] == mask.shape[::-1]:
        return mask.T.reshape(-1)
    return None


def without_padding[ArrayOrTensor: Any](tensor: ArrayOrTensor, mask: Array | None) -> ArrayOrTensor:
    """The vectors at real tokens; or all of a tensor that does not run over the tokens."""
    real = real_rows(mask, tuple(tensor.shape))
    return tensor if real is None else cast(ArrayOrTensor, tensor.reshape(len(real), -1)[real])


def draw_positions(
    shape: tuple[int, ...], axis: int, mask: Array | None, most: int, rng: np.random.Generator
) -> tuple[Array, int]:
    """Up to ``most`` of the real positions of a tensor, and how many there are in all."""
    real = real_rows(mask, shape) if axis == -1 else None
    count = math.prod(shape) // max(shape[axis], 1)
    positions = np.arange(count) if real is None else np.flatnonzero(real)
    if len(positions) <= most:
        return positions, len(positions)
    return np.sort(rng.choice(positions, most, replace=False)), len(positions)
