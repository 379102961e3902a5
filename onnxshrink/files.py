"""Writing files so that a failure or an interrupt leaves the old ones as they were."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onnxshrink.errors import UsageError

_LONGEST_NAME = 240  # Of the usual 255 bytes, this leaves room for suffixes.


def check_writable(path: Path) -> None:
    """Refuse a destination that cannot be written, before any long work."""
    if len(os.fsencode(path.name)) > _LONGEST_NAME:
        raise UsageError(f"The name of {path} is too long. Pick a shorter one.")
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Give the name of the file to write.")
    if os.path.exists(path) and not os.path.isfile(path):  # Moving a file there would destroy it.
        raise UsageError(f"{path} is no regular file. Give the name of a file to write.")
    if not os.path.isdir(path.parent):
        raise UsageError(f"The folder {path.parent} does not exist. Create it or pick another.")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"The folder {path.parent} is not writable. Pick another.")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder from which files can be moved to ``path`` in one step."""
    check_writable(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxshrink-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or pick another path."
        ) from error


def commit(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make the moves in order, once all that lies beside the first file is on disk."""
    for file in moves[0][0].parent.iterdir():
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    for file, place in moves:
        file.replace(place)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path; on success move it to ``path``."""
    with scratch_beside(path) as folder:
        yield folder / path.name
        commit([(folder / path.name, path)])


def no_scratch_space(cause: object) -> UsageError:
    return UsageError(
        f"Cannot write scratch data to {tempfile.gettempdir()}: {cause}. "
        "Free some space there or set TMPDIR to another folder."
    )
