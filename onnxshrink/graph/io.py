"""Loading and saving models. Protobuf stays at this edge."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxshrink.arrays import Array
from onnxshrink.errors import ModelError
from onnxshrink.files import staged
from onnxshrink.graph.edit import is_constant

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto

#: Protobuf holds 2 GiB. Models with more tensor bytes than this use external data.
INLINE_LIMIT = 1_900_000_000
_LARGE = 1 << 16
_NATIVE = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)
_LFS_POINTER = b"version https://git-lfs"


def load_model(source: ModelSource) -> ir.Model:
    """Read a model. A ``ModelProto`` is never written to."""
    if isinstance(source, onnx.ModelProto):
        # Tensors write a change of name through to their proto.
        return _deserialize(copy.deepcopy(source), "The model", None)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a path or an onnx.ModelProto, not a {type(source).__name__}.")
    path = Path(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not content:
        raise ModelError(f"{path} is empty. Export or download the model again.")
    if content.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run 'git lfs pull'.")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(
            f"{path} is truncated or is no ONNX model. Export or download it again."
        ) from error
    del content
    return _deserialize(proto, str(path), path.absolute().parent)


def _deserialize(proto: onnx.ModelProto, label: str, folder: Path | None) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{label} is truncated or holds no graph. Export or download it again.")
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()  # onnxruntime takes nodes in any order.
    except (ir.serde.SerdeError, ValueError) as error:
        if isinstance(_root_cause(error), NotImplementedError):
            raise ModelError(
                f"{label} uses a type that onnxshrink does not read: {_root_cause(error)}. Export "
                "it with dense tensors only; for scikit-learn, with zipmap=False."
            ) from error
        raise ModelError(
            f"{label} is no valid ONNX model: {_root_cause(error)}. Export it again."
        ) from error
    if "ai.onnx" in model.opset_imports:  # Another spelling of the standard domain.
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _attach(tensor, label, folder)
    return model


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _attach(tensor: ir.ExternalTensor, label: str, folder: Path | None) -> None:
    """Point an external tensor at its file and map it, so that a bad file is found now."""
    if folder is None:
        raise ModelError(f"{label} refers to external data that is not loaded. Pass its path.")
    tensor.base_dir = folder
    try:
        tensor.numpy()
    except FileNotFoundError as error:
        raise ModelError(
            f"{label} keeps its weights in the external data file {tensor.location}, which is "
            "missing. Put that file beside the model."
        ) from error
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot read the external data file {tensor.location} of {label}: {error}. "
            "Put a whole copy of that file beside the model."
        ) from error


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def tensor_bytes(model: ir.Model) -> int:
    """The bytes of all stored tensors, which is nearly all of a file."""
    return sum(tensor.nbytes for tensor in _tensors(model))


def stored_size(source: ModelSource, model: ir.Model) -> int:
    """The bytes that a loaded model takes where it came from, external data included."""
    if isinstance(source, onnx.ModelProto):
        return tensor_bytes(model) if tensor_bytes(model) > INLINE_LIMIT else source.ByteSize()
    external = {t.path for t in _tensors(model) if isinstance(t, ir.ExternalTensor)}
    return sum(os.path.getsize(path) for path in (source, *external))


def file_size(model: ir.Model) -> int:
    """The bytes that saving the model writes. Past 2 GB the graph is not worth counting."""
    weights = tensor_bytes(model)
    return weights if weights > INLINE_LIMIT else to_proto(model).ByteSize()


def _inlined(model: ir.Model) -> ir.Model:
    """The model with every external tensor viewed as an ordinary one."""
    if not any(isinstance(tensor, ir.ExternalTensor) for tensor in _tensors(model)):
        return model

    def view(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    model = model.clone()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = view(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, view(attribute.as_tensor()))
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """A self-contained ``ModelProto``."""
    return ir.serde.serialize_model(_inlined(model))


def without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]] | None:
    """A proto that calls its large weights external, and their arrays; None if still too large."""
    hollow, weights = _inlined(model).clone(), {}
    for name, value in hollow.graph.initializers.items():
        tensor = value.const_value
        if tensor and tensor.nbytes >= _LARGE and tensor.dtype in _NATIVE and is_constant(value):
            weights[name] = np.ascontiguousarray(tensor.numpy())
            shape = ir.Shape(weights[name].shape)
            value.const_value = ir.ExternalTensor(
                "memory", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
    if tensor_bytes(model) - sum(array.nbytes for array in weights.values()) > INLINE_LIMIT:
        return None
    return ir.serde.serialize_model(hollow), weights


def write_model(model: ir.Model, path: Path) -> None:
    """Write one file or, past protobuf's limit, that file and ``NAME.data``."""
    if tensor_bytes(model) > INLINE_LIMIT:
        ir.save(model, path, "protobuf", f"{path.name}.data", size_threshold_bytes=1024)
    else:
        path.write_bytes(to_proto(model).SerializeToString())


def save_model(model: ir.Model, path: Path) -> None:
    """Write the model atomically."""
    with staged(path) as scratch:
        write_model(model, scratch)
