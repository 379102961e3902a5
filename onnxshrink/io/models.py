"""Loading and saving models. Protobuf stays at this edge."""

import copy
import os
import shutil
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxshrink.graph import paging, protos
from onnxshrink.graph.edit import is_constant
from onnxshrink.graph.interface import free_dimensions
from onnxshrink.graph.meta import MetaKey
from onnxshrink.graph.randomness import name_random_nodes
from onnxshrink.graph.tensors import elsewhere, replace_tensors, tensors, tensors_restored
from onnxshrink.io import external, limits, wire
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import ModelError, UsageError
from onnxshrink.utils.files import check_writable, commit, scratch_beside

type ModelSource = str | os.PathLike[str] | onnx.ModelProto

#: Protobuf holds 2 GiB. Models with more tensor bytes than this use external data.
INLINE_LIMIT = 1_900_000_000
_NATIVE = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)
_LFS_POINTER = b"version https://git-lfs"
#: The file from which a main graph was loaded, and the external data files that it names.
_SOURCE_FILES = MetaKey[tuple[Path | None, set[Path]]]("files", (None, set()))


def load_model(source: ModelSource) -> ir.Model:
    """Read a model. A ``ModelProto`` is never written to."""
    if isinstance(source, onnx.ModelProto):
        limits.check_limits(source, "The model")
        # Tensors write a change of name through to their proto.
        model = _deserialize(copy.deepcopy(source), "The model")
        if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors(model)):
            raise ModelError("The model refers to external data that is not loaded. Pass its path.")
    elif isinstance(source, str | os.PathLike):
        model = _read(Path(source))
    else:
        raise ModelError(f"A model is a path or an onnx.ModelProto, not a {type(source).__name__}.")
    name_random_nodes(model)
    if is_big(model):
        for graph in model.graphs():
            paging.IN_BIG_MODEL.set(graph, True)
    return model


def _read(path: Path) -> ir.Model:
    weights: dict[str, ir.TensorProtocol] = {}
    try:
        with path.open("rb") as stream:
            proto = _parse(stream, path, weights)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise limits.too_deep(str(path)) from error
        raise ModelError(
            f"{path} is truncated or is no ONNX model. Export or download it again."
        ) from error
    limits.check_limits(proto, str(path))
    model = _deserialize(proto, str(path))
    for name, tensor in weights.items():
        value = model.graph.initializers[name]
        value.const_value = tensor
        if is_constant(value):  # An input keeps the shape that it declares.
            value.shape = ir.Shape(tensor.shape.numpy())
    reader = external.Reader(path)
    replace_tensors(model, reader.attach)
    _SOURCE_FILES.set(model.graph, (_place(path), set(reader.files.values())))
    return model


def _parse(stream: BinaryIO, path: Path, weights: dict[str, ir.TensorProtocol]) -> onnx.ModelProto:
    """Parse a model. A big file's large weights go to ``weights``, and are empty in the proto."""

    def keep(tensor: onnx.TensorProto, raw: bytes | None) -> None:
        limits.check_stored(tensor, str(path), raw)
        weight = ir.serde.deserialize_tensor(tensor)
        if raw is not None:
            shape = ir.Shape(tensor.dims, frozen=True)
            weight = paging.viewed(np.frombuffer(raw, np.uint8), weight.dtype, shape)
            weight.name = tensor.name
        weights[tensor.name] = paging.paged(weight)

    if (size := path.stat().st_size) > paging.BIG:
        return wire.read_hollow(stream, size, keep)
    content = stream.read(paging.BIG)
    if not content:
        raise ModelError(f"{path} is empty. Export or download the model again.")
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run 'git lfs pull'.")
    return onnx.ModelProto.FromString(content)


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{label} is truncated or holds no graph. Export or download it again.")
    try:
        model = protos.deserialize(proto)
        model.graph.sort()  # onnxruntime takes nodes in any order.
    except (ir.serde.SerdeError, ValueError) as error:
        raise ModelError(
            f"{label} is no valid ONNX model: {_root_cause(error)}. Export it again."
        ) from error
    if "ai.onnx" in model.opset_imports:  # Another spelling of the standard domain.
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    free_dimensions(model)
    return model


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _place(path: Path) -> Path:
    """What writing to ``path`` replaces: a link, not its target."""
    return path.parent.resolve() / path.name


def tensor_bytes(model: ir.Model) -> int:
    """The bytes of all stored tensors, which is nearly all of a file."""
    return sum(tensor.nbytes for tensor in tensors(model))


def is_big(model: ir.Model) -> bool:
    """Whether memory must not hold a second copy of the model, or of the one that it came from."""
    return paging.IN_BIG_MODEL.get(model.graph) or tensor_bytes(model) > paging.BIG


def stored_size(source: ModelSource, model: ir.Model) -> int:
    """The bytes that a loaded model takes where it came from, external data included."""
    if isinstance(source, onnx.ModelProto):
        return tensor_bytes(model) if tensor_bytes(model) > INLINE_LIMIT else source.ByteSize()
    return sum(map(os.path.getsize, (source, *_SOURCE_FILES.get(model.graph)[1])))


def file_size(model: ir.Model) -> int:
    """The bytes that saving the model writes. Past 2 GB the graph is not worth counting."""
    weights = tensor_bytes(model)
    return weights if weights > INLINE_LIMIT else wire.size_of(_pieces(model))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """A self-contained ``ModelProto``. It has sparse weights only if the original had some."""
    proto = protos.serialize(model)
    if protos.HAD_SPARSE.get(model.graph):
        protos.sparsify(proto)
    return proto


def _pieces(model: ir.Model) -> list[wire.Piece]:
    if is_big(model) and not protos.HAD_SPARSE.get(model.graph):
        return wire.pieces_of(model)
    return [to_proto(model).SerializeToString()]


def without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A proto that calls its large weights external, and their arrays."""
    weights = {}
    with tensors_restored(model):
        for name, value in model.graph.initializers.items():
            tensor = value.const_value if is_constant(value) else None
            if tensor and tensor.dtype in _NATIVE and tensor.nbytes >= paging.LARGE:
                weights[name] = np.ascontiguousarray(tensor.numpy())
                value.const_value = elsewhere(tensor, "memory")
        return protos.serialize(model), weights


def save_model(model: ir.Model, path: Path) -> None:
    """Write one file or, past protobuf's limit, that file and ``NAME.data``.

    Wherever this stops, ``path`` is a whole model: the old one or the new.
    """
    data = path.with_name(f"{path.name}.data")
    split = tensor_bytes(model) > INLINE_LIMIT
    _spare_the_original(model, path, [path, data] if split else [path])
    with scratch_beside(path) as folder:
        if split:
            check_writable(data)
            with tensors_restored(model):
                moves = _with_external_data(model, folder, path, data)
            paging.release(_place(data))
            commit(moves)
            return
        with (folder / path.name).open("wb") as stream:
            for piece in _pieces(model):
                stream.write(piece if isinstance(piece, bytes) else paging.raw_bytes(piece))
        commit([(folder / path.name, path)])


def _spare_the_original(model: ir.Model, path: Path, written: list[Path]) -> None:
    source, files = _SOURCE_FILES.get(model.graph)
    for file in written:
        if _place(file) in files and (file == path or _place(path) != source):
            raise UsageError(
                f"{file} holds the weights of {source}, and would be overwritten. Pick another "
                "name for the result."
            )


def _with_external_data(
    model: ir.Model, folder: Path, path: Path, data: Path
) -> list[tuple[Path, Path]]:
    """Write into ``folder``. Returns the moves that put the model in place."""
    with (folder / "data").open("wb") as stream:
        replace_tensors(model, external.Writer(stream, data.name).add)
    (folder / "model").write_bytes(protos.serialize(model).SerializeToString())
    moves = [(folder / "data", data), (folder / "model", path)]
    if not (path.exists() and data.exists()):
        return moves
    # No two files can be replaced at once. Meanwhile, a stand-in reads a copy of the new data.
    twin = shutil.copyfile(folder / "data", folder / "twin")
    spare = path.with_name(f"{folder.name.lstrip('.')}.data")

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return elsewhere(tensor, spare.name, tensor.offset or 0)

    replace_tensors(model, moved)
    (folder / "stand-in").write_bytes(protos.serialize(model).SerializeToString())
    return [(twin, spare), (folder / "stand-in", path), *moves, (spare, twin)]
