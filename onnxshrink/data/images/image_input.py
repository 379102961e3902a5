"""How a model takes images, as far as its input and the stated steps tell."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxshrink.data.images.pixels import Steps
from onnxshrink.data.signature import Input, quoted
from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import DataError, UsageError

_MASK = "pixel_mask"
_DEPTHS = {"grey": 1, "rgb": 3, "bgr": 3, "rgba": 4}


@dataclass(frozen=True)
class ImageInput:
    spec: Input
    mask: Input | None  #: The input that marks real pixels. It is fed with ones.
    steps: Steps  #: The stated steps, completed by what the input's shape tells.
    batched: bool  #: Whether the input has an axis for samples.

    @property
    def batch(self) -> int | None:
        """The images in a feed, if their number is fixed."""
        first = (self.spec.dims or "?")[0] if self.batched else 1
        return first if isinstance(first, int) else None

    @property
    def uniform(self) -> bool:
        """Whether all images come out in one size."""
        fixed = all(isinstance(dim, int) for dim in (self.spec.dims or "??")[1:])
        return fixed or self.steps.crop is not None or isinstance(self.steps.resize, tuple)

    def feed(self, pixels: Array, file: str) -> Feed:
        """The feed for bytes of the shape ``(images, height, width, channels)``."""
        count, height, width, _ = pixels.shape
        values = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        if self.spec.dtype.kind == "f":
            values = self.steps.normalised(values)
        if self.steps.layout == "nhwc":
            values = values.transpose(0, 2, 3, 1)
        rank = len(self.spec.dims or "nchw")
        if rank == 3:
            values = values.reshape(count, height, width) if self.batched else values[0]
        elif rank == 2:
            values = values.reshape(count, -1)
        if not self.spec.fits(values.shape):
            raise DataError(
                f"{file} comes out in the shape {list(values.shape)}, but {self.spec.name!r} takes "
                f"{self.spec.describe()}. Check --resize, --crop, --layout and --channels."
            )
        feed = {self.spec.name: np.ascontiguousarray(values, self.spec.dtype)}
        if self.mask is not None:
            sizes = zip(self.mask.dims or "nhw", (count, height, width), strict=False)
            shape = [dim if isinstance(dim, int) else size for dim, size in sizes]
            feed[self.mask.name] = np.ones(shape, self.mask.dtype)
        return feed


def image_input(inputs: list[Input], steps: Steps, usual_layout: str | None) -> ImageInput:
    """How the model takes images. ``usual_layout`` holds if neither steps nor input give one."""
    others = [spec for spec in inputs if spec.name != _MASK]
    dims = others[0].dims or ("?",) * 4 if len(others) == 1 else ()
    if len(dims) not in (2, 3, 4) or others[0].dtype.kind not in "fiu":
        raise DataError(
            f"Images cannot fill the model's inputs {quoted(inputs)}. Give arrays, or make the "
            "feeds in a function, given as --data FILE.py:FUNC."
        )
    spec, batched = others[0], True
    if len(dims) == 2:  # The model takes each image flattened.
        square = isinstance(dims[1], int) and math.isqrt(dims[1]) ** 2 == dims[1]
        depth = _DEPTHS[steps.channels or ("grey" if square else "rgb")]
        dims, layout = ("?", depth, "?", "?"), "nchw"
        if dims[1] != 1:
            layout = _layout(spec, ("?",) * 4, steps.layout, usual_layout)
    elif len(dims) == 3 and not ({dims[0], dims[2]} & {3, 4} or dims[2] == 1):
        dims, layout = (dims[0], 1, *dims[1:]), "nchw"
    else:
        dims, batched = (1, *dims)[-4:], len(dims) == 4
        layout = _layout(spec, dims, steps.layout, usual_layout)
        dims = dims if layout == "nchw" else (dims[0], dims[3], dims[1], dims[2])
    channels = steps.channels or ("grey" if dims[1] == 1 else "rgba" if dims[1] == 4 else "rgb")
    settled: dict[str, Any] = {"layout": layout, "channels": channels}
    if steps.crop is None and all(isinstance(dim, int) for dim in dims[2:]):
        if steps.resize is None:
            settled["resize"] = dims[2:]
        elif isinstance(steps.resize, int):
            settled["crop"] = dims[2:]
    if spec.dtype.kind == "f":
        _check_normalisation(spec, steps, _DEPTHS[channels])
    elif np.iinfo(spec.dtype).max < 255:
        raise DataError(f"{spec.name!r} takes {spec.dtype}, which holds no pixels. Give arrays.")
    mask = next((spec for spec in inputs if spec.name == _MASK), None)
    return ImageInput(spec, mask, steps.model_copy(update=settled), batched)


def _layout(spec: Input, dims: tuple[int | str, ...], stated: str | None, usual: str | None) -> str:
    def holds_channels(dim: int | str) -> bool:
        return dim in (1, 3, 4) or str(dim).lower() == "c" or "channel" in str(dim).lower()

    first, last = holds_channels(dims[1]), holds_channels(dims[3])
    layout = stated or (usual if first == last else "nchw" if first else "nhwc")
    if layout is None:
        raise UsageError(
            f"{spec.name!r} is {spec.describe()}, which does not tell where the channels go. "
            "Give --layout nchw or --layout nhwc."
        )
    return layout


def _check_normalisation(spec: Input, steps: Steps, depth: int) -> None:
    if steps.scale is None and steps.mean is None and steps.std is None:
        raise UsageError(
            f"{spec.name!r} takes floats, and the model does not say how pixels become those. Give "
            "--preprocessor, or --mean and --std, or --scale 1/255 for values from 0 to 1, or "
            "--scale 1 for 0 to 255. In Python, use onnxshrink.Images."
        )
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        if values is not None and len(values) not in (1, depth):
            raise UsageError(
                f"--{name} has {len(values)} values for {depth} channels. Give one for each, or "
                "one for all."
            )
        if values is not None and steps.scale is None and max(values) > 1:
            raise UsageError(
                f"--{name} is over 1, but pixels are first scaled to run from 0 to 1. Add "
                "--scale 1 if it is meant for 0 to 255, or else --scale 1/255."
            )
