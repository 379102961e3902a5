"""Resampling. Resize is separable: each axis is a selection, or a product with a small matrix."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.train.ops.table import Floats, Ints, op
from onnxshrink.utils.arrays import Array

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _sources(old: int, new: int, scale: float, coordinates: Coordinates) -> Array:
    """Where on the input's axis each output element lies. float32 breaks ties as onnxruntime."""
    at = np.arange(new, dtype=np.float32)
    if coordinates == "asymmetric":
        return at / scale
    if coordinates == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if new == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
        return at
    if coordinates == "align_corners":
        return at * (old - 1) / (new - 1)
    shift = (old - new / scale) / 2 if coordinates == "half_pixel_symmetric" else 0
    return (at + 0.5) / scale - 0.5 + shift


def _nearest(sources: Array, old: int, rounding: Rounding) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    up = rounding in ("ceil", "round_prefer_floor")
    nearest: Array = (np.ceil if up else np.floor)(sources + shift)
    return nearest.clip(0, old - 1).astype(np.int64)


def _blend(sources: Array, old: int, cubic: float | None, width: float, inside: bool) -> Array:
    """The [old, new] matrix of a linear or cubic filter, stretched by `width`."""
    reach = math.ceil(2 * width)
    taps = np.floor(sources).astype(np.int64) + np.arange(-reach, reach + 1)[:, None]
    d = np.abs(taps - sources) / width
    if cubic is None:
        weights = np.maximum(1 - d, 0)
    else:
        near = ((cubic + 2) * d - (cubic + 3)) * d * d + 1
        weights = np.where(d <= 1, near, cubic * (((d - 5) * d + 8) * d - 4) * (d < 2))
    if inside:
        weights *= (taps >= 0) & (taps < old)
    matrix = np.zeros((old, len(sources)))
    np.add.at(matrix, (taps.clip(0, old - 1), np.arange(len(sources))), weights / weights.sum(0))
    return matrix


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    axes = axes or range(x.ndim)
    olds = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / old for new, old in zip(sizes, olds, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scale = min(scales) if keep_aspect_ratio_policy == "not_larger" else max(scales)
            scales, sizes = [scale] * len(olds), [int(old * scale + 0.5) for old in olds]
    else:
        scales = scales or []
        # In float32, as onnxruntime has it: 10 x 0.7 must give 7.
        sizes = [int(np.float32(old * scale)) for old, scale in zip(olds, scales, strict=True)]

    if list(sizes) == olds:
        return x

    y = x if x.is_floating_point() or mode == "nearest" else x.float()
    for axis, old, new, scale in zip(axes, olds, sizes, scales, strict=True):
        if scale == 1:
            continue
        sources = _sources(old, new, scale, coordinate_transformation_mode)
        if mode == "nearest":
            picks = _nearest(sources, old, nearest_mode)
            y = y.index_select(axis, torch.from_numpy(picks).to(y.device))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            width = max(1 / scale, 1) if antialias else 1
            matrix = torch.from_numpy(_blend(sources, old, cubic, width, bool(exclude_outside)))
            y = (y.movedim(axis, -1) @ matrix.to(y)).movedim(-1, axis)
    return y.to(x.dtype)


@op("Resize", since=10)
@op("Upsample", since=7)
def upsample(
    x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="floor" if scale >= 1 else "ceil",
        )
    return x


@op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    method = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), method, padding_mode, bool(align_corners))
