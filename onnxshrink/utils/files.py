"""Writing files so that a failure or an interrupt leaves the old ones as they were."""

import os
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxshrink.utils.errors import UsageError

_LONGEST_NAME = 240  # Of the usual 255 bytes, this leaves room for suffixes.
#: The name of a file that is written in place of another: a rejected model, a redone checkpoint.
_SUBSTITUTE = re.compile(r"(.+)\.(?:rejected\.onnx|redo)")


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
    """A private folder from which files can be moved to ``path`` in one step."""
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
    _keep_permissions([(file, place) for file, place in moves if file.exists()])
    for file, place in moves:
        file.replace(place)


def _keep_permissions(moves: Sequence[tuple[Path, Path]]) -> None:
    """Give each file the permissions of the one that it replaces.

    A new file, such as external data, is no more open than the files that are replaced with it.
    A substitute is no more open than the file that it stands for.
    """
    replaced = {place: place.stat() for _, place in moves if os.path.exists(place)}
    principals = [path.stat() for _, place in moves for path in _principals(place)]
    for file, place in moves:
        bounds = [replaced[place]] if place in replaced else [*replaced.values()]
        if not (bounds := bounds + principals):
            continue
        if hasattr(os, "chown"):
            with suppress(OSError):  # Users may choose among their groups, and only root the owner.
                os.chown(file, -1, bounds[0].st_gid)
                os.chown(file, bounds[0].st_uid, -1)
        own = file.stat()
        mode = replaced.get(place, own).st_mode & 0o777
        for bound in bounds:
            mode &= bound.st_mode if bound.st_gid == own.st_gid else bound.st_mode & ~stat.S_IRWXG
        with suppress(OSError):  # FAT and some network file systems have no permissions.
            file.chmod(mode)


def _principals(path: Path) -> list[Path]:
    """The existing files for which ``path`` is a substitute."""
    match = _SUBSTITUTE.fullmatch(path.name)
    names = [match[1], f"{match[1]}.onnx"] if match else []
    return [path.parent / name for name in names if os.path.isfile(path.parent / name)]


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
