"""Samples from Python objects. Tensors, loaders and readers are known by what they can do."""

from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np

from onnxshrink.data.records import Named, from_feeds, from_stacked, wanted
from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import LABELS, Input, quoted, required_inputs
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError


def from_object(source: Any, inputs: list[Input]) -> Samples:
    if isinstance(source, Mapping) or hasattr(source, "__array__"):
        arrays, label = _named(source, inputs, "the data")
        return from_stacked(arrays, inputs, label)
    items = enumerate(_items(source))
    return from_feeds((_named(i, inputs, f"batch {n} of the data") for n, i in items), inputs)


def _items(source: Any) -> Iterable[Any]:
    if hasattr(source, "get_next"):  # onnxruntime's CalibrationDataReader.
        return takewhile(bool, (source.get_next() for _ in count()))
    if isinstance(source, Iterable):
        return source
    if hasattr(source, "__getitem__") and hasattr(source, "__len__"):  # A torch Dataset.
        return (source[index] for index in range(len(source)))
    raise DataError(f"Data is a path, arrays or batches, not a {type(source).__name__}.")


def _named(item: Any, inputs: list[Input], source: str) -> Named:
    entries = wanted(_by_name(item, required_inputs(inputs)), inputs, source)
    try:
        return {name: _array(entry) for name, entry in entries.items()}, source
    except ValueError as error:
        raise DataError(f"The data is ragged: {error} Give one feed per length.") from error


def _by_name(item: Any, inputs: list[Input]) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    names = [spec.name for spec in inputs]
    if isinstance(item, tuple | list) and item:
        if len(item) == 2 and (isinstance(item[0], Mapping) or _is_tuple_of_arrays(item[0])):
            return {**_by_name(item[0], inputs), **_labels(item[1])}
        if _is_tuple_of_arrays(item):
            if len(item) - len(names) not in (0, 1):
                raise DataError(
                    f"A batch has {len(item)} parts, but the model takes {quoted(inputs)}, and "
                    "labels may follow. Give those, or a dict with one array per input."
                )
            extra = _labels(item[-1]) if len(item) > len(names) else {}
            return {**dict(zip(names, item, strict=False)), **extra}
    if len(names) == 1 and (hasattr(item, "__array__") or isinstance(item, tuple | list)):
        return {names[0]: item}
    hint = ""
    if isinstance(item, str) or hasattr(item, "getpixel"):
        hint = " Text and image files go in onnxshrink.Text and onnxshrink.Images."
    raise DataError(
        f"Got a {type(item).__name__} as data. Give a dict with one array per model input: "
        f"{quoted(inputs)}.{hint}"
    )


def _is_tuple_of_arrays(item: Any) -> bool:
    """Whether the item holds arrays, and not nested lists of numbers that spell one array."""
    return isinstance(item, tuple | list) and bool(item) and getattr(item[0], "ndim", 0) > 0


def _labels(target: Any) -> dict[str, Array]:
    """What a loader gives beside the inputs, if it is numbers and not boxes or file names."""
    try:
        labels = _array(target)
    except ValueError:
        return {}
    return {LABELS: labels} if labels.dtype.kind in "iubf" else {}


def _array(entry: Any) -> Array:
    if hasattr(entry, "detach"):  # A torch tensor may be bfloat16, which NumPy lacks.
        entry = entry.detach().cpu()
        entry = (entry.float() if "bfloat" in str(entry.dtype) else entry).numpy()
    return np.asarray(entry)
