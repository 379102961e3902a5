"""Progress reporting for long loops, and the deadlines that are checked in them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from onnxshrink.utils.torchrun import agreed


class Track(Protocol):
    """Wraps the items of a long loop, as ``rich.progress.track`` does."""

    def __call__[T](self, items: Sequence[T], label: str, /) -> Iterable[T]: ...


class OutOfTime(Exception):
    """Unwinds a pass, or a step of its search, at the time limit."""


def silent[T](items: Sequence[T], label: str, /) -> Iterable[T]:
    return items


def labelled(track: Track) -> Track:
    """A track that hides from ``track`` the loops without a label, which are too short to show."""
    return lambda items, label: track(items, label) if label else items


def is_past(deadline: float) -> bool:
    """Whether ``time.monotonic`` is past the deadline. All training processes get one answer."""
    return agreed(lambda: time.monotonic() > deadline)


def until(track: Track, deadline: Callable[[], float]) -> Track:
    """A track that raises ``OutOfTime`` at the deadline, and so ends any long loop in time."""

    def timed[T](items: Sequence[T], label: str, /) -> Iterator[T]:
        for item in track(items, label):
            if is_past(deadline()):
                raise OutOfTime
            yield item

    return timed
