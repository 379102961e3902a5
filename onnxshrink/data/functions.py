"""Functions of the user's, named as ``FILE.py:FUNC``."""

from __future__ import annotations

import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxshrink.errors import DataError, InputError


def split_function(spec: str | Path) -> tuple[Path, str] | None:
    """The file and the name, if ``spec`` has that form."""
    match = re.fullmatch(r"(.+\.py):(\w*)", str(spec), re.DOTALL)
    return None if match is None else (Path(match[1]), match[2])


@contextmanager
def user_function(file: Path, name: str) -> Iterator[Callable[[], Any]]:
    """While this lasts the file can import its neighbours, and its faults are ``DataError``s."""
    if not file.is_file():
        raise DataError(f"The file {file} does not exist. Check the path.")
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)
    try:
        function = runpy.run_path(str(file)).get(name)
        if not callable(function):
            raise DataError(f"{file} has no function {name!r}. Define it, to return the samples.")
        yield function
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f" in line {lines[-1]}" if lines else ""
        raise DataError(
            f"{file}:{name} failed{where}: {error!r}. It must take no arguments, and return or "
            "yield the samples."
        ) from error
    finally:
        sys.path.remove(folder)
