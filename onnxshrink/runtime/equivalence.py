"""Checking in onnxruntime that a rewrite which should be exact has kept a model's results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import inputs_of
from onnxshrink.graph.randomness import random_nodes
from onnxshrink.graph.tensors import tensors
from onnxshrink.runtime.session import RunError, Session, as_array
from onnxshrink.utils.arrays import Array, Feed

#: The RMS error that float rounding may cause, as a share of an output's spread.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LEAST_SPREAD = 1e-2  # An output's spread counts as at least this share of its size.
_MASKED = 1e8  # Entries from this size on are masks, and no part of the spread.
_COLOURS = 4  # An axis up to this size may hold an image's channels, though it is declared free.
#: New sizes to try for a free axis, from its size and its place. Odd steps show a change in
#: rounding, and unequal ones show swapped axes. A strided network may need even steps.
_RESIZES: tuple[Callable[[int, int], int], ...] = (
    lambda size, axis: size + 2 * axis - 1,
    lambda size, axis: max(size - 2 * axis + 1, 1) if size > _COLOURS else size,
    lambda size, axis: size + 32 * (axis % 2 + 1) if size > _COLOURS else size,
    lambda size, axis: size,
)


class Reference:
    """A model's outputs on one sample and, where it has free axes, on a feed of another shape.

    Models run as they are written, which loads fastest.
    """

    def __init__(self, model: ir.Model, samples: Samples) -> None:
        self._tolerance = tolerance_of(model)
        session = Session(model, as_written=True)
        self._feeds = [samples.first.feed]
        self._expected = [_outputs(session, samples.first.feed)]
        for feed in _other_shapes(model, samples):
            with suppress(RunError):
                self._expected.append(_outputs(session, feed))
                self._feeds.append(feed)
                break
        del session
        if random_nodes(model):  # A run that failed may have used up some of the draws.
            self._expected = self._run(model)

    def _run(self, model: ir.Model) -> list[list[Array]]:
        session = Session(model, as_written=True)
        return [_outputs(session, feed) for feed in self._feeds]

    def matches(self, model: ir.Model) -> bool:
        """Whether ``model`` gives the same outputs, up to float rounding."""
        try:
            actual = self._run(model)
        except RunError:
            return False
        by_output = zip(zip(*self._expected, strict=True), zip(*actual, strict=True), strict=True)
        return all(agree(old, new, self._tolerance) for old, new in by_output)


def tolerance_of(model: ir.Model) -> float:
    half = any(tensor.dtype in _HALVES for tensor in tensors(model))
    return _HALF_TOLERANCE if half else _TOLERANCE


def _outputs(session: Session, feed: Feed) -> list[Array]:
    return [as_array(output) for output in session.run(feed).values()]


def agree(expected: tuple[Array, ...], actual: tuple[Array, ...], tolerance: float) -> bool:
    """Compares one output over all feeds."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return False
    old, new = (np.concatenate(arrays, axis=None) for arrays in (expected, actual))
    if old.dtype.kind != "f":
        return np.array_equal(old, new)
    old, new = old.astype(np.float64), new.astype(np.float64)
    usual = np.abs(old) < _MASKED
    if not np.allclose(old[~usual], new[~usual], tolerance, equal_nan=True):
        return False
    old, new = old[usual], new[usual]
    spread = max(old.std(), _LEAST_SPREAD * np.abs(old).mean()) if old.size else 0.0
    return bool(np.linalg.norm(new - old) <= tolerance * spread * np.sqrt(old.size))


def _other_shapes(model: ir.Model, samples: Samples) -> Iterator[Feed]:
    """Feeds that differ from the first sample along free axes. The model may refuse any of them."""
    first, last = samples.first.feed, samples.pick([-1]).first.feed
    free = _free_axes(model, last)
    partner = first if _shapes(first) == _shapes(last) else last
    doubled = {
        name: np.concatenate([partner[name], array]) if 0 in free[name] else array
        for name, array in last.items()
    }
    seen = {_shapes(first)}
    for base, resize in product((doubled, last), _RESIZES):
        feed = {name: _resized(array, free[name], resize) for name, array in base.items()}
        if _shapes(feed) not in seen:
            seen.add(_shapes(feed))
            yield feed


def _free_axes(model: ir.Model, feed: Feed) -> dict[str, dict[int, int]]:
    """For each free axis of each input, the place that decides its new size.

    That is where its name first occurs, so that axes of the same name stay equal.
    """
    declared = {spec.name: spec.dims for spec in inputs_of(model, defaults=True)}
    places: dict[str, int] = {}
    return {
        name: {
            axis: axis if dim == "?" else places.setdefault(dim, axis)
            for axis, dim in enumerate(declared[name] or ("?",) * array.ndim)
            if isinstance(dim, str)
        }
        for name, array in feed.items()
    }


def _shapes(feed: Feed) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in feed.values())


def _resized(array: Array, free: dict[int, int], resize: Callable[[int, int], int]) -> Array:
    """Cuts each free axis but the batch, or repeats its last entry, which keeps padding valid."""
    for axis, place in free.items():
        if place and (size := array.shape[axis]):
            array = array.take(np.arange(resize(size, place)), axis, mode="clip")
    return array
