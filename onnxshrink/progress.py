"""How long work tells its caller where it stands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Track(Protocol):
    """Wraps the items of a long loop, as ``rich.progress.track`` does."""

    def __call__(self, items: Sequence[T], label: str, /) -> Iterable[T]: ...


def silent(items: Sequence[T], label: str, /) -> Iterable[T]:
    return items
