"""A model's inputs, and checking arrays against them."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import DataError, ModelError

LABELS = "labels"


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    #: A size, or the name of a free dimension, per axis. None if the model states no rank.
    dims: tuple[int | str, ...] | None
    #: What the model takes if a feed leaves this input out. None if every feed must give it.
    default: ir.TensorProtocol | None = field(default=None, compare=False)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            isinstance(dim, str) or dim == size for dim, size in zip(self.dims, shape, strict=True)
        )

    def describe(self) -> str:
        return "any shape" if self.dims is None else f"[{', '.join(map(str, self.dims))}]"


def inputs_of(model: ir.Model, defaults: bool = False) -> list[Input]:
    """The inputs that a caller must feed and, with ``defaults``, those that a caller may."""
    defaults &= model.ir_version > onnx.IR_VERSION_2017_11_3  # Older ones cannot be fed.
    inputs = []
    for value in model.graph.inputs:
        if value.is_initializer() and not defaults:
            continue
        if not isinstance(value.type, ir.TensorType):
            raise ModelError(f"The input {value.name!r} is no tensor. Export it as tensors.")
        dims = None if value.shape is None else tuple(map(_dimension, value.shape))
        inputs.append(Input(value.name or "", value.type.dtype.numpy(), dims, value.const_value))
    return inputs


def required_inputs(inputs: list[Input], given: Container[str] = ()) -> list[Input]:
    """The inputs without a default, and those whose name is among the ``given``."""
    return [spec for spec in inputs if spec.default is None or spec.name in given]


def _dimension(dim: int | ir.SymbolicDim) -> int | str:
    return dim if isinstance(dim, int) else dim.value or "?"


def fixed_batch(inputs: list[Input]) -> int | None:
    return next((s.dims[0] for s in inputs if s.dims and isinstance(s.dims[0], int)), None)


def quoted(inputs: list[Input]) -> str:
    return ", ".join(repr(spec.name) for spec in inputs)


def check_names(inputs: list[Input], names: Collection[str], source: str) -> None:
    """Every input without a default must be there. Other arrays are ignored."""
    inputs = required_inputs(inputs)
    if missing := [spec.name for spec in inputs if spec.name not in names]:
        raise DataError(
            f"{source} has no array named {', '.join(map(repr, missing))}; it has "
            f"{', '.join(map(repr, names)) or 'none'}. Name one array after each model input: "
            f"{quoted(inputs)}."
        )


def conform(inputs: list[Input], arrays: Mapping[str, Array], source: str) -> Feed:
    """The arrays as a feed, cast where that loses nothing that the model could see."""
    return {spec.name: _conform(spec, arrays[spec.name], source) for spec in inputs}


def _conform(spec: Input, array: Array, source: str) -> Array:
    where = f"{spec.name!r} in {source}"
    if not spec.fits(array.shape):
        raise DataError(
            f"{where} gives the model the shape {list(array.shape)}, but it takes "
            f"{spec.describe()}. Reshape the data; samples go along axis 0."
        )
    if spec.dtype.kind == "O" and array.dtype.kind in "OU":
        return array.astype(object)
    if array.dtype != spec.dtype and not _means_the_same(spec, array):
        raise DataError(
            f"{where} has the type {array.dtype}, but the model takes {spec.dtype}. Apply the "
            f"model's own preprocessing and save the array as {spec.dtype}."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.array(array, spec.dtype, order="C")
    if array.dtype != spec.dtype and not _holds(cast, array):
        raise DataError(f"{where} has values that {spec.dtype} cannot hold. Check the data.")
    return cast


def _means_the_same(spec: Input, array: Array) -> bool:
    """Whether a cast keeps the meaning. Integers for a float input may still need scaling."""
    kind = array.dtype.kind
    if spec.dtype.kind in "iub":
        return kind in "iub" or (kind == "f" and bool((array == np.trunc(array)).all()))
    if spec.dtype.kind == "f" and kind in "iu":
        return "mask" in spec.name.lower() and bool(((array == 0) | (array == 1)).all())
    return spec.dtype.kind == "f" and kind in "fb"


def _holds(cast: Array, array: Array) -> bool:
    """Whether a cast kept the values. Floats may round, and a mask's lowest may overflow."""
    if cast.dtype.kind != "f":
        return np.array_equal(cast, array)
    is_mask = ((cast == 0) | np.isneginf(cast)).all()
    return bool(is_mask) or np.array_equal(np.isinf(cast), np.isinf(array))
