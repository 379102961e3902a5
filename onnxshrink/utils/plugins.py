"""Loading the passes and metrics that installed packages offer by entry point."""

import os
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from typing import Any

from onnxshrink.utils.errors import UsageError


def entry_points(group: str) -> metadata.EntryPoints:
    """Reading every package's metadata is slow, so it is redone only when the packages change."""
    folders = tuple((x, os.stat(x).st_mtime_ns) for x in sys.path if os.path.exists(x))
    return _scan(folders).select(group=group)


@lru_cache(maxsize=1)
def _scan(folders: tuple[tuple[str, int], ...]) -> metadata.EntryPoints:
    return metadata.entry_points()


def names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load(group: str, name: str) -> Any:
    try:
        return entry_points(group=group)[name].load()
    except Exception as error:  # Another package's import may raise anything.
        raise UsageError(
            f"{name} cannot be loaded: {error!r}. Reinstall the package that offers it."
        ) from error


def installed(group: str) -> list[Any]:
    """All that loads. What is broken is an error only where it is asked for by name."""
    found = []
    for name in names(group):
        with suppress(UsageError):
            found.append(load(group, name))
    return found
