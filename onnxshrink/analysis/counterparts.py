"""Pairing tensors of two models by their values."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxshrink.runtime.excerpts import Excerpt
from onnxshrink.utils.arrays import Array

_RELATED = 0.5  # The least correlation of a tensor with its counterpart.
_TIE = 1.2  # Candidates whose residual is within this factor of the least one count as tied.
_MASKED = 1e30


class Match(NamedTuple):
    counterpart: str
    error: float  #: RMS, in per cent of the spread.
    rescaled_error: float  #: The same after the best scale for each channel.


class Pool:
    """Excerpts of one form, among which counterparts are looked for."""

    def __init__(self, excerpts: Mapping[str, Excerpt]) -> None:
        self._excerpts = excerpts
        self._directions = np.stack([_direction(each.entries) for each in excerpts.values()])

    def closest(self, name: str, excerpt: Excerpt) -> Match | None:
        """The tensor that is most alike, if any is related. Only a tie goes by ``name``."""
        correlations = self._directions @ _direction(excerpt.entries)
        left = np.sqrt(1 - correlations.clip(0, 1) ** 2)
        good = (correlations >= _RELATED) & (left <= _TIE * left.min() + 1e-4)
        names = [other for other, ok in zip(self._excerpts, good, strict=True) if ok]

        def rank(other: str) -> tuple[bool, float, bool]:
            twin = self._excerpts[other]
            return twin.coded != excerpt.coded, error(excerpt, twin), other != name

        if (best := min(names, key=rank, default=None)) is None:
            return None
        twin = self._excerpts[best]
        rescaled = min(error(excerpt, twin, channels) for channels in excerpt.channels)
        return Match(best, error(excerpt, twin), rescaled)


def _direction(entries: Array) -> Array:
    entries = entries.astype(np.float64)
    entries = np.where(np.abs(entries) < _MASKED, entries, 0)
    entries -= entries.mean()
    unit: Array = entries / (np.linalg.norm(entries) or 1)
    return unit


def error(expected: Excerpt, actual: Excerpt, channels: Array | None = None) -> float:
    """The RMS error in per cent of the spread, optionally after fitting a scale per channel."""
    a, b = expected.entries.astype(np.float64), actual.entries.astype(np.float64)
    usable = np.abs(a) < _MASKED
    if not np.array_equal(usable, np.abs(b) < _MASKED):
        return math.inf
    a, b = a[usable], b[usable]
    if np.array_equal(a, b):
        return 0.0
    if expected.coded != actual.coded:
        b = a.mean() + _direction(b) * (_direction(b) @ a)
    free = len(a)
    if channels is not None:
        channels = channels[usable]
        squares = np.bincount(channels, b * b)
        b = b * (np.bincount(channels, a * b) / np.where(squares, squares, 1))[channels]
        # A scale explains one entry by itself, and an entry that is zero in both says nothing.
        telling = int(np.count_nonzero((a != 0) | (b != 0)))
        free = len(a) * (telling - int(np.count_nonzero(squares))) // max(telling, 1)
    if 2 * free < len(a):
        return math.inf
    spread = max(a.var(), 1e-6 * np.mean(a * a), 1e-24)
    return 100 * math.sqrt(np.sum(np.square(a - b)) / free / spread)
