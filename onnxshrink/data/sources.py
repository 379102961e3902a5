"""Turning what users pass as data into checked samples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.data.npz import Column, open_npz
from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import LABELS, Input, check_names, conform
from onnxshrink.data.spool import Spool
from onnxshrink.errors import DataError

#: A path; arrays by input name, or one array, with samples along axis 0; or an iterable of feeds.
DataSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]


def load_samples(source: DataSource, inputs: list[Input]) -> Samples:
    """Read and check all of ``source`` once."""
    label = "the data"
    if isinstance(source, str | os.PathLike):
        label, path = str(source), Path(source)
        if path.is_dir():
            samples = _from_feeds(_folder(path, inputs))
        else:
            with open_npz(path) as columns:
                samples = _from_stacked(columns, inputs, label)
    elif isinstance(source, Mapping | np.ndarray):
        samples = _from_stacked(_named(source, inputs), inputs, label)
    elif isinstance(source, Iterable):
        feeds = (
            _record(_named(item, inputs), inputs, f"batch {index} of the data")
            for index, item in enumerate(source)
        )
        samples = _from_feeds(feeds)
    else:
        raise DataError(f"Data is a path, arrays or batches, not a {type(source).__name__}.")
    if not len(samples):
        raise DataError(f"There are no samples in {label}. Give some real inputs of the model.")
    return samples


def _named(item: Any, inputs: list[Input]) -> dict[str, Array]:
    if not isinstance(item, Mapping):
        if len(inputs) != 1 or not hasattr(item, "__array__"):
            raise DataError(
                f"Got a {type(item).__name__} as data. Give a dict with one array per model "
                f"input: {', '.join(repr(spec.name) for spec in inputs)}."
            )
        item = {inputs[0].name: item}
    try:
        return {name: np.asarray(array) for name, array in item.items()}
    except ValueError as error:
        raise DataError(f"The data is ragged: {error} Give one feed per length.") from error


def _record(arrays: Mapping[str, Array], inputs: list[Input], source: str) -> Batch:
    check_names(inputs, arrays, source)
    feed = conform(inputs, arrays, source)
    if feed and not any(array.size for array in feed.values()):
        raise DataError(f"The arrays in {source} are empty. Remove it or fill it.")
    return Batch(feed, np.array(arrays[LABELS]) if LABELS in arrays else None)


def _folder(path: Path, inputs: list[Input]) -> Iterator[Batch]:
    for file in sorted(path.iterdir()):
        if file.suffix.lower() == ".npz" and not file.name.startswith("."):
            with open_npz(file) as columns:
                arrays = {name: columns[name].whole() for name in _wanted(columns, inputs, file)}
            yield _record(arrays, inputs, str(file))


def _wanted(columns: Mapping[str, Any], inputs: list[Input], source: str | Path) -> list[str]:
    check_names(inputs, columns, str(source))
    names = [spec.name for spec in inputs]
    return [*names, LABELS] if LABELS in columns and LABELS not in names else names


def _fixed_batch(inputs: list[Input]) -> int | None:
    return next((s.dims[0] for s in inputs if s.dims and isinstance(s.dims[0], int)), None)


def _slices(
    columns: Mapping[str, Column | Array], inputs: list[Input], source: str
) -> Iterator[Batch]:
    """One record per sample or, for a model with a fixed batch, per batch."""
    names = _wanted(columns, inputs, source)
    lengths = {name: columns[name].shape[:1] for name in names}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        shapes = ", ".join(f"{name!r} {list(columns[name].shape)}" for name in names)
        raise DataError(
            f"The arrays in {source} differ in their number of samples: {shapes}. Put samples "
            "along axis 0, or give a folder with one .npz per complete feed."
        )
    (count,), step = lengths[names[0]], _fixed_batch(inputs) or 1
    for start in range(0, count - count % step if count >= step else count, step):
        rows = slice(start, start + step)
        yield _record({name: columns[name][rows] for name in names}, inputs, source)


def _from_stacked(
    columns: Mapping[str, Column | Array], inputs: list[Input], source: str
) -> Samples:
    records = Spool(_slices(columns, inputs, source))
    return Samples(records, range(len(records)), stackable=_fixed_batch(inputs) is None)


def _from_feeds(feeds: Iterable[Batch]) -> Samples:
    records: Spool[Batch] = Spool()
    labelled = set()
    for record in feeds:
        records.append(record)
        labelled.add(record.labels is not None)
    if len(labelled) > 1:
        raise DataError("Only some of the feeds have labels. Give labels for all or for none.")
    return Samples(records, range(len(records)))


def taken_apart(samples: Samples) -> Samples | None:
    """The rows of complete feeds as samples, if the feeds differ only in their number of rows."""
    singles: Spool[Batch] = Spool()
    layouts = set()
    for feed, labels, _ in samples:
        arrays = [*feed.values(), *([] if labels is None else [labels])]
        layouts.add(tuple(array.shape[1:] for array in arrays))
        counts = {array.shape[:1] for array in arrays}
        if len(layouts) > 1 or len(counts) != 1 or () in counts:
            return None
        for rows in (slice(row, row + 1) for row in range(len(arrays[0]))):
            part = {name: array[rows] for name, array in feed.items()}
            singles.append(Batch(part, None if labels is None else labels[rows]))
    return Samples(singles, range(len(singles)), stackable=True)
