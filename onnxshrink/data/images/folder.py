"""A folder of images as samples. An image is decoded when it is first used, and only then."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxshrink.data.images.class_lists import ClassList
from onnxshrink.data.images.classes import classes_of
from onnxshrink.data.images.image_input import ImageInput, image_input
from onnxshrink.data.images.pixels import Steps, opened, thumbnail
from onnxshrink.data.images.preprocessor import FILE_NAMES, read_preprocessor
from onnxshrink.data.listing import file_or_member, files_in, files_under
from onnxshrink.data.records import too_few_for_a_batch
from onnxshrink.data.samples import Batch, Caption, OnDemand, Samples
from onnxshrink.data.signature import Input
from onnxshrink.data.spool import Spool
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError, UsageError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
)
_HEADERS_CHECKED = 4096

type _Numbers = str | float | Sequence[float] | None


def holds_images(path: Path) -> bool:
    return os.path.isdir(path) and not files_in(path, ".npz") and any(files_under(path, SUFFIXES))


class Images:
    """The images in a folder and its subfolders, and how the model takes them.

    The arguments are the options of the command line. Those that are given replace what
    ``preprocessor`` says. ``classes`` may also be the names in the model's order, or a dict of
    the index of each.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        preprocessor: str | os.PathLike[str] | None = None,
        resize: str | int | Sequence[int] | None = None,
        crop: str | int | Sequence[int] | None = None,
        interpolation: str | None = None,
        scale: str | float | None = None,
        mean: _Numbers = None,
        std: _Numbers = None,
        layout: str | None = None,
        channels: str | None = None,
        classes: ClassList | None = None,
    ) -> None:
        self._folder, self._classes = Path(folder), classes
        geometry = {"resize": resize, "crop": crop, "interpolation": interpolation}
        values = {"scale": scale, "mean": mean, "std": std}
        self._steps = Steps.checked({**geometry, **values, "layout": layout, "channels": channels})
        self._normalised = [name for name, value in values.items() if value is not None]
        self._usual_layout = None
        #: The files and folders that this source reads.
        self.files = [Path(p) for p in (folder, classes) if isinstance(p, str | os.PathLike)]
        if preprocessor is not None:
            config = file_or_member(preprocessor, *FILE_NAMES)
            stated = self._steps.model_dump(exclude_unset=True)
            self._steps = read_preprocessor(config).model_copy(update=stated)
            self._usual_layout = "nchw"
            self.files.append(config)

    def __str__(self) -> str:
        return str(self._folder)

    def load(self, inputs: list[Input]) -> Samples:
        files = list(files_under(self._folder, SUFFIXES))
        if not files:
            raise DataError(f"There are no images in {self}. Give {', '.join(SUFFIXES)} files.")
        target = image_input(inputs, self._steps, self._usual_layout)
        if self._normalised and target.spec.dtype.kind != "f":
            raise UsageError(
                f"{target.spec.name!r} takes pixels as they are, as {target.spec.dtype}. Leave out "
                f"--{self._normalised[0]}."
            )
        batch = target.batch or 1
        if len(files) < batch:
            raise too_few_for_a_batch(len(files), batch)
        if batch > 1:  # In their own order, a batch would hold one class.
            order = np.random.default_rng(0).permutation(len(files))
            files = [files[index] for index in order[: len(files) - len(files) % batch]]
        for file in files[:: -(-len(files) // _HEADERS_CHECKED)]:
            with opened(file):
                pass
        records = OnDemand(_Decoder(files, target))
        records[0]  # Steps that do not fit the model are found now.
        return Samples(
            records,
            range(len(files) // batch),
            stackable=target.batch is None and target.uniform,
            classes=classes_of(self._folder, files, batch, self._classes),
            captions=lambda record, row, picture: self._caption(
                files[record * batch + (row or 0)], picture
            ),
        )

    def _caption(self, file: str, picture: bool) -> Caption:
        """An image's caption. Reports are shared, so its name leaves out the data folder."""
        name = Path(file).relative_to(self._folder).as_posix()
        return Caption(name, picture=thumbnail(file) if picture else "")


class _Decoder:
    """Makes records. Pixels are kept as bytes, at a quarter of the scratch space of floats."""

    def __init__(self, files: list[str], target: ImageInput) -> None:
        self._files, self._target = files, target
        self._pixels: Spool[Array] = Spool()
        self._places: dict[int, int] = {}

    def __call__(self, index: int) -> Batch:
        size = self._target.batch or 1
        files = self._files[index * size : (index + 1) * size]
        if index not in self._places:
            images = [self._target.steps.decode(file) for file in files]
            if len({image.shape for image in images}) > 1:
                raise DataError(
                    f"The model takes {size} images at once, but their sizes differ. Give "
                    "--crop, or --resize with a height and a width."
                )
            self._pixels.append(np.stack(images))
            self._places[index] = len(self._pixels) - 1
        return Batch(self._target.feed(self._pixels[self._places[index]], files[0]))
