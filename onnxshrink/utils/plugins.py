"""Loading the passes and metrics that installed packages offer by entry point."""

from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from onnxshrink.utils.errors import UsageError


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
