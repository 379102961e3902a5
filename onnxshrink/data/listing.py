"""Finding the files that count in a folder, and reading those that hold text."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxshrink.utils.errors import DataError

_HIDDEN = (".", "__MACOSX")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read ``path`` into a ``DataError``."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with reading(folder), os.scandir(folder) as entries:
        return sorted((e for e in entries if not e.name.startswith(_HIDDEN)), key=lambda e: e.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether the entry is a folder. ``is_dir`` is quicker, but raises for a broken link."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def files_in(folder: Path, suffix: str) -> list[Path]:
    named = (entry for entry in _visible(folder) if entry.name.lower().endswith(suffix))
    return [Path(entry) for entry in named if not _is_folder(entry)]


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible(folder) if _is_folder(entry)]


def files_under(folder: Path, suffixes: Collection[str], *above: Path) -> Iterator[str]:
    """The files at any depth, through links, sorted. They are strings, as there may be millions."""
    if (real := folder.resolve()) in above:
        return
    for entry in _visible(folder):
        if _is_folder(entry):
            yield from files_under(Path(entry), suffixes, *above, real)
        elif os.path.splitext(entry.name)[1].lower() in suffixes:
            yield entry.path


def lines_of(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        yield from (line.removesuffix("\n") for line in stream)


def read_json(path: Path) -> Any:
    with reading(path):
        content = path.read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON in UTF-8: {error}. Check the file.") from error


def file_or_member(path: str | os.PathLike[str], *names: str) -> Path:
    """A file, which may also be given by the model's folder that holds it under such a name."""
    if not os.path.isdir(path):
        return Path(path)
    return Path(path, next((name for name in names if Path(path, name).is_file()), names[0]))
