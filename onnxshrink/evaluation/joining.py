"""Joining the steps of a model that takes one small sample at a time, which metrics are slow on."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from onnxshrink.data.samples import Batch
from onnxshrink.evaluation.conditions import Step
from onnxshrink.evaluation.pairs import row_count, samples_first
from onnxshrink.utils.arrays import Array

_ENTRIES, _STEPS = 1 << 16, 256  # The most that a group holds.


def groups(steps: Iterator[Step], names: Collection[str], joins: bool) -> Iterator[list[Step]]:
    """Runs of steps of one sample each, in which the inputs and these outputs have one shape."""

    def form(step: Step) -> list[Any] | None:
        feed, labels, _ = step.batch
        arrays = [*feed.values(), *(step.outputs[name] for name in names), np.asarray(labels)]
        plain = joins and row_count(feed) == 1 and all(isinstance(a, np.ndarray) for a in arrays)
        return [array.shape for array in arrays] if plain else None

    for shapes, alike in itertools.groupby(steps, form):
        entries = _ENTRIES if shapes is None else sum(int(np.prod(shape)) for shape in shapes)
        while group := list(itertools.islice(alike, min(_ENTRIES // max(entries, 1), _STEPS) or 1)):
            yield group


def joined_batch(group: Sequence[Step]) -> Batch:
    if len(group) == 1:
        return group[0].batch
    feeds, labels, masks = zip(*(step.batch for step in group), strict=True)
    feed = {name: _rows([each[name] for each in feeds]) for name in feeds[0]}
    return Batch(feed, *(None if each[0] is None else _rows(each) for each in (labels, masks)))


def joined_outputs(group: Sequence[Step], names: Collection[str]) -> dict[str, Any]:
    """An output whose shape varies within the group stays a list, which matches no array."""
    found = {}
    for name in (name for name in names if name in group[0].outputs):
        values = [step.outputs[name] for step in group]
        if len(group) == 1:
            found[name] = values[0]
        else:
            found[name] = _rows(values) if len({x.shape for x in values}) == 1 else values
    return found


def _rows(arrays: Sequence[Array]) -> Array:
    return np.concatenate([samples_first(array, 1) for array in arrays])
