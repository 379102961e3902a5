"""Reading an ``.npz`` or ``.npy`` a few samples at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np

from onnxshrink.data.listing import reading
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError, InputError


class Column:
    """One array of the file. Slices along axis 0 must be asked for in order."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        npy = np.lib.format
        first = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(stream)
        self._stream, self._size = stream, size - stream.tell()
        self._whole: Array | None = None

    def check(self) -> None:
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects, which are never loaded")
        if math.prod(self.shape) * self.dtype.itemsize > self._size:
            raise ValueError(f"it ends before its array of the shape {list(self.shape)} does")

    def _read(self, shape: tuple[int, ...]) -> Array:
        self.check()
        content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        order: Literal["C", "F"] = "F" if self._fortran else "C"
        return np.frombuffer(content, self.dtype).reshape(shape, order=order)

    def whole(self) -> Array:
        if self._whole is None:
            self._whole = self._read(self.shape)
        return self._whole

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran:
            return self.whole()[rows]
        return self._read((len(range(self.shape[0])[rows]), *self.shape[1:]))


@contextmanager
def _parsing(path: Path, kind: str, remedy: str) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise DataError(
            f"{path} is no readable {kind} file: {error}. Write it with numpy.{remedy}."
        ) from error


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, Column]]:
    """The arrays of a file by name. A fault while reading them becomes a ``DataError``."""
    with (
        _parsing(path, ".npz", "savez(path, input_name=array)"),
        zipfile.ZipFile(path) as archive,
        ExitStack() as streams,
    ):
        yield {
            member.filename.removesuffix(".npy"): Column(
                streams.enter_context(archive.open(member)), member.file_size
            )
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }


@contextmanager
def open_npy(path: Path) -> Iterator[Column]:
    with _parsing(path, ".npy", "save(path, array)"), path.open("rb") as stream:
        column = Column(stream, path.stat().st_size)
        column.check()
        yield column
