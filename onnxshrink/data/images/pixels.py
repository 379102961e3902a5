"""Image preprocessing: its steps, checked, and carrying them out."""

import base64
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from onnxshrink.utils import numerals
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError, InputError, UsageError

# Pillow goes by content, and some of its other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_THUMBNAIL = 72  # The longer side of a thumbnail, in pixels.
_MOST_PIXELS, _LONGEST_SIDE = 1 << 26, 1 << 13


def _numbers(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return list(np.ravel(value).tolist())
    found = [numerals.decimal(item) for item in numerals.items(value)]
    # No image has two channels or six: those are one value or three, each with a decimal comma.
    if "," in value and "." not in value and len(found) in (2, 6):
        raise ValueError("Commas divide the channels. Write decimals with a point, as in 0.5")
    return found


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        sides = np.ravel(value).tolist()
    elif re.fullmatch(r"\d,\d{3}", value.strip()):
        raise ValueError("A comma may mark thousands or two sides. Write 1280 or 720x1280")
    else:
        sides = [numerals.integer(item) for item in numerals.items(value, "x")]
    return sides[0] if len(sides) == 1 else sides


def _square(value: Any) -> Any:
    size = _size(value)
    return size if isinstance(size, list) else [size, size]


def _fraction(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return numerals.decimal(above) / (numerals.decimal(below) if slash else 1)
    except ZeroDivisionError as error:
        raise ValueError("It divides by zero. Write it as 1/255") from error


type _Side = Annotated[int, Field(gt=0, le=_LONGEST_SIDE)]
# Within these bounds, normalised pixels stay finite in float32.
type _Factor = Annotated[float, Field(ge=1e-9, le=1e9)]
type _Offset = Annotated[float, Field(ge=-1e9, le=1e9)]
type _Share = Annotated[float, Field(gt=0, le=2)]
_Listed = BeforeValidator(_numbers)
_Word = BeforeValidator(lambda value: str(value).lower().replace("gray", "grey"))


class Steps(BaseModel):
    """What is done to an image, in this order. Sizes are height first. None is not stated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    channels: Annotated[Literal["rgb", "bgr", "grey", "rgba"], _Word] | None = None
    #: The centre that is cut out before resizing, in shares of the shorter side.
    window: tuple[_Share, _Share] | None = None
    #: The shorter side, or both.
    resize: Annotated[_Side | tuple[_Side, _Side], BeforeValidator(_size)] | None = None
    longest: _Side | None = None  #: A limit to the longer side, where the shorter is given.
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"], _Word
    ] = "bilinear"
    crop: Annotated[tuple[_Side, _Side], BeforeValidator(_square)] | None = None
    #: Whether the crop's offsets are rounded to even, as in torchvision, and not down.
    round_offsets: bool = False
    scale: Annotated[_Factor, BeforeValidator(numerals.from_text(_fraction))] | None = None
    mean: Annotated[tuple[_Offset, ...], _Listed] | None = None
    std: Annotated[tuple[_Factor, ...], _Listed] | None = None
    layout: Annotated[Literal["nchw", "nhwc"], _Word] | None = None

    @classmethod
    def checked(cls, stated: dict[str, Any], where: str = "") -> Steps:
        try:
            return cls(**{name: value for name, value in stated.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            name, why = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
            value = numerals.shown(stated[name])
            raise UsageError(f"{value} is not valid as --{name}{where}. {why}.") from None

    def decode(self, file: str) -> Array:
        """The bytes of an image, upright and at their final size, with channels last."""
        mode = {"grey": "L", "rgba": "RGBA"}.get(self.channels or "", "RGB")
        with opened(file) as stored:
            image = _converted(ImageOps.exif_transpose(stored), mode, stored.format)
        if self.window is not None:
            image = self._centre(image, *(max(int(x * min(image.size)), 1) for x in self.window))
        if self.resize is not None:
            height, width = self._resized(image.height, image.width)
            if height * width > _MOST_PIXELS:
                raise DataError(f"{file} would be resized to {height}x{width}. Remove it.")
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop is not None:
            image = self._centre(image, *self.crop)
        pixels = np.atleast_3d(np.asarray(image))
        return pixels[..., ::-1] if self.channels == "bgr" else pixels

    def _centre(self, image: Image.Image, height: int, width: int) -> Image.Image:
        spare = image.height - height, image.width - width
        top, left = (round(each / 2) if self.round_offsets else each // 2 for each in spare)
        return image.crop((left, top, left + width, top + height))

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, tuple):
            return self.resize
        assert self.resize is not None
        short, long = sorted((height, width))
        sides = self.resize, self.resize * long // short
        if self.longest is not None and self.resize * long > self.longest * short:
            exact = self.longest * short / long  # From here on, rounded as in transformers.
            side = max(round(exact), 1)
            sides = side, long if side == short else int(exact * long / short)
        return sides if height <= width else sides[::-1]

    def normalised(self, pixels: Array) -> Array:
        """Bytes as the floats that the model takes, with channels first."""
        mean, std = (
            np.array(values, np.float32)[:, None, None]
            for values in (self.mean or (0,), self.std or (1,))
        )
        values: Array = (pixels * np.float32(self.scale or 1 / 255) - mean) / std
        return values


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
    """An image of which only the header has been read."""
    try:
        Image.init()
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {file}: {error}. Repair or remove it.") from error


def thumbnail(file: str) -> str:
    """A small JPEG in base 64, which keeps none of the file's metadata."""
    with opened(file) as stored:
        image = _converted(ImageOps.exif_transpose(stored), "RGB", stored.format)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    Image.fromarray(np.asarray(image)).save(content := io.BytesIO(), "JPEG")
    return base64.b64encode(content.getvalue()).decode()


def _converted(image: Image.Image, mode: str, kind: str | None) -> Image.Image:
    """The image in 8 bits and this mode. Alpha is dropped, as the usual training loaders do."""
    # Pillow would clip 16 bits at 255. Those of a PGM file it hands out in 32.
    if image.mode.startswith("I;16") or (kind, image.mode) == ("PPM", "I"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, so their range is unknown")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert(mode)
