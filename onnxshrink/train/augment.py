"""Data augmentation. The teacher labels the new inputs, so they need only be plausible."""

import numpy as np
import torch
from torch.nn import functional

from onnxshrink.data.padding import mask_names
from onnxshrink.utils.arrays import Array, Feed

_LEAST_SIDE, _MOST_COLOURS = 16, 4
_SMALLEST_CROP = 0.6  # A crop keeps at least this share of each side.
_MIXING = 0.4  # Both parameters of the beta distribution: most mixtures stay near one sample.


def augmentable(feed: Feed) -> list[str]:
    """The inputs that hold measurements. Tokens, masks and scalars are left alone."""
    if mask_names(feed):
        return []
    return [
        name
        for name, array in feed.items()
        if array.ndim > 1
        and "mask" not in name.lower()
        and (array.dtype.kind == "f" or (array.dtype == np.uint8 and array.ndim == 4))
        and np.isfinite(array).all()
    ]


def augmented(feed: Feed, other: Feed, rng: np.random.Generator) -> Feed:
    """``feed`` mixed with ``other`` (mixup). An image that is the only input is also cropped."""
    result, names = dict(feed), augmentable(feed)
    shares = rng.beta(_MIXING, _MIXING, max((len(feed[name]) for name in names), default=0))
    shares = np.minimum(shares, 1 - shares).astype(np.float32)
    for name in names:
        mixed, partner = feed[name].astype(np.float32), other[name]
        if partner.shape[1:] == mixed.shape[1:] and len(partner) and np.isfinite(partner).all():
            share = shares[: len(mixed)].reshape(-1, *[1] * (mixed.ndim - 1))
            mixed += share * (partner[rng.integers(len(partner), size=len(mixed))] - mixed)
        if len(feed) == 1 and (axis := _colour_axis(mixed.shape)):
            mixed = np.moveaxis(_cropped(np.moveaxis(mixed, axis, 1), rng), 1, axis)
        result[name] = np.ascontiguousarray(mixed, feed[name].dtype)
    return result


def _colour_axis(shape: tuple[int, ...]) -> int | None:
    """The axis of the channels, if the shape is that of images."""
    if len(shape) == 4 and min(shape[1:]) <= _MOST_COLOURS and sorted(shape[1:])[1] >= _LEAST_SIDE:
        return {0: 1, 2: 3}.get(int(np.argmin(shape[1:])))
    return None


def _cropped(images: Array, rng: np.random.Generator) -> Array:
    """A random window of each image, at the full size, mirrored half of the time."""
    sides = rng.uniform(_SMALLEST_CROP, 1, (len(images), 2))
    affine = np.zeros((len(images), 2, 3), np.float32)
    affine[:, :, 2] = rng.uniform(sides - 1, 1 - sides)
    affine[:, 0, 0], affine[:, 1, 1] = sides[:, 0] * rng.choice((-1, 1), len(images)), sides[:, 1]
    grid = functional.affine_grid(torch.from_numpy(affine), list(images.shape), align_corners=False)
    source = torch.from_numpy(images)
    return functional.grid_sample(source, grid, padding_mode="border", align_corners=False).numpy()
