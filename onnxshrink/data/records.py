"""From named arrays to checked records, in the batches that the model takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxshrink.data.npz import Column
from onnxshrink.data.samples import Batch, Caption, Captions, OnDemand, Samples
from onnxshrink.data.signature import (
    LABELS,
    Input,
    check_names,
    conform,
    fixed_batch,
    required_inputs,
)
from onnxshrink.data.spool import Spool
from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import DataError

#: Arrays by name, and where they are from.
type Named = tuple[dict[str, Array], str]


def wanted(arrays: Mapping[str, Any], inputs: list[Input], source: str) -> dict[str, Any]:
    """The entries for the inputs, and the labels."""
    needed = required_inputs(inputs)
    if len(needed) == 1 and set(arrays) - {LABELS} == {"arr_0"}:  # From numpy.savez(path, array).
        arrays = {name if name == LABELS else needed[0].name: arrays[name] for name in arrays}
    check_names(inputs, arrays, source)
    return {name: arrays[name] for name in (*(s.name for s in inputs), LABELS) if name in arrays}


def from_stacked(
    columns: Mapping[str, Column | Array], inputs: list[Input], source: str
) -> Samples:
    """One record per sample or, for a model with a fixed batch, per batch."""
    inputs = required_inputs(inputs, columns)
    if common := _common_overrides(columns, inputs, source):
        rest = {name: column for name, column in columns.items() if name not in common}
        return _completed(from_stacked(rest, inputs, source), common)
    if len({column.shape[:1] for column in columns.values()}) != 1 or not all(
        column.shape for column in columns.values()
    ):
        shapes = ", ".join(f"{name!r} {list(column.shape)}" for name, column in columns.items())
        raise DataError(
            f"The arrays in {source} differ in their number of samples: {shapes}. Put samples "
            "along axis 0, or give a folder with one .npz per complete feed."
        )
    count, step = next(iter(columns.values())).shape[0], fixed_batch(inputs) or 1
    if all(_stacks_feeds(spec, columns[spec.name].shape) for spec in inputs):
        feeds = (_rows(columns, row, 1) for row in range(count))
        return from_feeds((({n: a[0, ...] for n, a in f.items()}, source) for f in feeds), inputs)
    starts = range(0, count - count % step if count >= step else count, step)
    records = Spool(_record(_rows(columns, start, step), inputs, source) for start in starts)
    return Samples(records, range(len(records)), stackable=fixed_batch(inputs) is None)


def from_feeds(feeds: Iterable[Named], inputs: list[Input]) -> Samples:
    """One record per feed. Where the model's batch is fixed, the feeds' rows are regrouped."""
    records: Spool[Batch] = Spool()
    names: set[frozenset[str]] = set()
    sources = []
    batches = ((_with_batch_axis(arrays, inputs), source) for arrays, source in feeds)
    for arrays, source in _regrouped(batches, inputs):
        records.append(_record(arrays, required_inputs(inputs, arrays), source))
        names.add(frozenset(arrays))
        sources.append(os.path.basename(source))
    if len({LABELS in each for each in names}) > 1:
        raise DataError("Only some of the feeds have labels. Give labels for all or for none.")
    own = len(set(sources)) == len(sources) > 1  # Otherwise feeds were cut or joined.
    samples = Samples(records, range(len(records)), captions=_named(sources) if own else None)
    if len(names) < 2:
        return samples
    fed = required_inputs(inputs, frozenset().union(*names))
    return _completed(samples, {s.name: s.default.numpy() for s in fed if s.default is not None})


def _named(sources: list[str]) -> Captions:
    return lambda record, row, _: Caption(sources[record] + ("" if row is None else f", row {row}"))


def _common_overrides(
    columns: Mapping[str, Column | Array], inputs: list[Input], source: str
) -> Feed:
    """The arrays that override a default once for all samples, and so have no row for each."""
    counts = {columns[spec.name].shape[:1] for spec in required_inputs(inputs)}
    common = [
        spec
        for spec in inputs
        if counts and (shape := columns[spec.name].shape)[:1] not in counts and spec.fits(shape)
    ]
    arrays = {spec.name: columns[spec.name] for spec in common}
    whole = {name: a.whole() if isinstance(a, Column) else a for name, a in arrays.items()}
    return conform(common, whole, source)


def _completed(samples: Samples, arrays: Feed) -> Samples:
    """The samples, with these arrays in each feed that lacks them."""
    records = Spool(Batch(arrays | feed, labels) for feed, labels, _ in samples)
    return replace(samples, records=records)


def taken_apart(samples: Samples) -> Samples | None:
    """The rows of complete feeds as samples, if the feeds differ only in their number of rows."""
    if isinstance(samples.records, OnDemand):  # These feeds are smallest already, and slow to read.
        return None
    singles: Spool[Batch] = Spool()
    layouts, origins = set(), list[tuple[int, int | None]]()
    for record, (feed, labels, _) in zip(samples.indices, samples, strict=True):
        arrays = [*feed.values(), *([] if labels is None else [labels])]
        layouts.add(tuple(array.shape[1:] for array in arrays))
        counts = {array.shape[:1] for array in arrays}
        if len(layouts) > 1 or len(counts) != 1 or () in counts:
            return None
        for rows in (slice(row, row + 1) for row in range(len(arrays[0]))):
            part = {name: array[rows] for name, array in feed.items()}
            singles.append(Batch(part, None if labels is None else labels[rows]))
            origins.append((record, rows.start if len(arrays[0]) > 1 else None))
    describe = replace(samples, records=singles).describe  # This lets the whole feeds go.
    return Samples(
        singles, range(len(singles)), True, captions=lambda n, _, x: describe(*origins[n], x)
    )


def too_few_for_a_batch(count: int, size: int) -> DataError:
    return DataError(
        f"The model takes batches of exactly {size}, but the data has only {count} samples of one "
        "shape. Give enough for at least 3 batches."
    )


def _stacks_feeds(spec: Input, shape: tuple[int, ...]) -> bool:
    """Whether each row is a complete input, with a batch of one where that is free."""
    if spec.dims is None or not spec.fits(shape[1:]):
        return False
    return not spec.dims or isinstance(spec.dims[0], int) or shape[1] == 1


def _rows(columns: Mapping[str, Column | Array], start: int, count: int) -> dict[str, Array]:
    return {name: column[start : start + count] for name, column in columns.items()}


def _record(arrays: Mapping[str, Array], inputs: list[Input], source: str) -> Batch:
    feed = conform(inputs, arrays, source)
    if feed and not any(array.size for array in feed.values()):
        raise DataError(f"The arrays in {source} are empty. Remove it or fill it.")
    return Batch(feed, np.array(arrays[LABELS]) if LABELS in arrays else None)


def _fit_as(batch: int, shapes: Mapping[str, tuple[int, ...]], inputs: list[Input]) -> bool:
    """Whether a batch of samples of these shapes fits every input."""
    fed = required_inputs(inputs, shapes)
    return all(s.dims is not None and s.fits((batch, *shapes[s.name])) for s in fed)


def _with_batch_axis(arrays: dict[str, Array], inputs: list[Input]) -> dict[str, Array]:
    shapes = {name: array.shape for name, array in arrays.items()}
    if _fit_as(fixed_batch(required_inputs(inputs)) or 1, shapes, inputs):
        return {name: array[None] for name, array in arrays.items()}
    return arrays


def _regrouped(feeds: Iterable[Named], inputs: list[Input]) -> Iterator[Named]:
    size, full = fixed_batch(required_inputs(inputs)), False
    waiting: dict[tuple[Any, ...], list[dict[str, Array]]] = {}
    for arrays, source in feeds:
        counts = {len(array) if array.ndim else 0 for array in arrays.values()}
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        if (
            not size
            or len(counts) != 1
            or counts & {0, size}
            or not any(shapes.values())  # The only axis of a vector holds no samples.
            or not _fit_as(size, shapes, inputs)
        ):
            full = True
            yield arrays, source
            continue
        rows = waiting.setdefault(tuple(shapes.items()), [])
        for row in range(counts.pop()):
            # A copy, since a loader may fill the same buffer again.
            rows.append({name: part.copy() for name, part in _rows(arrays, row, 1).items()})
            if len(rows) == size:
                full = True
                yield {name: np.concatenate([r[name] for r in rows]) for name in arrays}, source
                rows.clear()
    if size and waiting and not full:
        raise too_few_for_a_batch(max(map(len, waiting.values())), size)
