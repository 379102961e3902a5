"""ONNX's own test data: a folder with ``input_0.pb``, ``input_1.pb`` and so on."""

import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxshrink.data.listing import files_in, reading
from onnxshrink.data.records import Named
from onnxshrink.data.signature import Input, quoted, required_inputs
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError


def input_files(folder: Path) -> list[Path]:
    files = [f for f in files_in(folder, ".pb") if re.fullmatch(r"input_\d+", f.stem.lower())]
    return sorted(files, key=lambda file: int(file.stem.partition("_")[2]))


def read_test_set(folder: Path, inputs: list[Input]) -> Named:
    """One feed. Tensors go to the inputs by name or, if the names differ, by their numbers."""
    tensors = [_tensor(file) for file in input_files(folder)]
    named = dict(tensors)
    if all(spec.name in named for spec in required_inputs(inputs)):
        return {spec.name: named[spec.name] for spec in inputs if spec.name in named}, str(folder)
    if len(tensors) < len(inputs):
        inputs = required_inputs(inputs)
    if len(tensors) != len(inputs):
        raise DataError(
            f"{folder} has {len(tensors)} input_N.pb files, but the model takes {quoted(inputs)}. "
            "Give one for each input."
        )
    return {s.name: array for s, (_, array) in zip(inputs, tensors, strict=True)}, str(folder)


def _tensor(file: Path) -> tuple[str, Array]:
    with reading(file):
        content = file.read_bytes()
    try:
        tensor = onnx.load_tensor_from_string(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values lie in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{file} is no readable ONNX tensor: {error}. Write it with onnx.save_tensor."
        ) from error
