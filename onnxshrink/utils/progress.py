"""How long work tells its caller where it stands, and learns that its time is up."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from onnxshrink.utils.torchrun import agreed

T = TypeVar("T")


class Track(Protocol):
    """Wraps the items of a long loop, as ``rich.progress.track`` does."""

    def __call__(self, items: Sequence[T], label: str, /) -> Iterable[T]: ...


class OutOfTime(Exception):
    """Unwinds a pass, or a step of its search, at the time limit."""


def silent(items: Sequence[T], label: str, /) -> Iterable[T]:
    return items


def labelled(track: Track) -> Track:
    """Keeps from the user's track the loops that have no label, which are too short to show."""
    return lambda items, label: track(items, label) if label else items


def is_past(deadline: float) -> bool:
    """On the clock of ``time.monotonic``. Processes that train together get one answer."""
    return agreed(lambda: time.monotonic() > deadline)


def until(track: Track, deadline: Callable[[], float]) -> Track:
    """Every long loop goes through a track, so this one ends any work in time."""

    def timed(items: Sequence[T], label: str, /) -> Iterator[T]:
        for item in track(items, label):
            if is_past(deadline()):
                raise OutOfTime
            yield item

    return timed
