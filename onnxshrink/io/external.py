"""External data: reading it from inside the model's folder only, and writing it."""

import mmap
import os
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxshrink.graph.paging import LARGE, mapped, raw_bytes
from onnxshrink.graph.tensors import elsewhere, is_large
from onnxshrink.utils.errors import ModelError

_INLINE = 1024  # onnxruntime reads shapes and the like from the graph's own file only.
_ALIGNMENT = 64


class Reader:
    """The data files of the model at ``path``. A bad one is found at once, not when it is used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pages: dict[Path, mmap.mmap] = {}
        #: The files that were read, with links resolved, by the location that the model names.
        self.files: dict[str, Path] = {}

    def attach(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(tensor.location)
        try:
            if location not in self.files:
                self.files[location] = self._find(location)
            return self._read(tensor, self.files[location])
        except ModelError:
            raise
        except FileNotFoundError as error:
            raise ModelError(
                f"{self._path} keeps its weights in the external data file {location}, which is "
                "missing. Put that file beside the model."
            ) from error
        except (OSError, ValueError, RuntimeError) as error:  # The last is a link loop.
            raise ModelError(
                f"Cannot read the external data file {location} of {self._path}: {error}. "
                "Put a whole copy of that file beside the model."
            ) from error

    def _find(self, location: str) -> Path:
        """The data file. It may lie beside the model's link target, as in a Hugging Face cache."""
        folder = self._path.parent.resolve()
        file = (folder / location).resolve()
        named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
        lies_inside = any(map(file.is_relative_to, (folder, self._path.resolve().parent)))
        if os.path.isabs(location) or not (named_inside and lies_inside):
            raise ModelError(
                f"{self._path} names the external data {location}, which leads outside the "
                "model's folder and is not read. Keep the data in that folder, by a relative name."
            )
        if file.exists() and not file.is_file():
            raise ValueError("it is no regular file")
        return file

    def _read(self, tensor: ir.ExternalTensor, file: Path) -> ir.TensorProtocol:
        offset, size = tensor.offset or 0, tensor.nbytes
        if tensor.length not in (None, 0, size):
            raise ValueError(f"{tensor.name!r} needs {size} bytes, but is given {tensor.length}")
        if offset + size > file.stat().st_size:
            raise ValueError(f"it ends before {tensor.name!r} of the shape {tensor.shape} does")
        with file.open("rb") as stream:
            if size < LARGE:
                stream.seek(offset)
                proto = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype.value)
                proto.dims[:], proto.raw_data = tensor.shape.numpy(), stream.read(size)
                return ir.serde.deserialize_tensor(proto)
            if file not in self._pages:
                self._pages[file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return mapped(self._pages[file], offset, tensor, file)


class Writer:
    """Appends tensors to the data file that models know as ``location``."""

    def __init__(self, stream: BinaryIO, location: str) -> None:
        self._stream, self._location = stream, location

    def add(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor that stands for this one in the model's own file."""
        if isinstance(tensor, ir.ExternalTensor) or not is_large(tensor, _INLINE):
            return tensor
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        offset = self._stream.tell()
        self._stream.write(raw_bytes(tensor))
        return elsewhere(tensor, self._location, offset)
