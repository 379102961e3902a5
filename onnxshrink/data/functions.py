"""Functions of the user's, named as ``FILE.py:FUNC``."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxshrink.utils.errors import InputError


def split_function(spec: str | Path) -> tuple[Path, str] | None:
    """The file and the name, if ``spec`` has that form."""
    match = re.fullmatch(r"(.+\.py):(\w*)", str(spec), re.DOTALL)
    return None if match is None else (Path(match[1]), match[2])


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


@contextmanager
def user_function(
    file: Path, name: str, contract: str, fault: type[InputError]
) -> Iterator[Callable[..., Any]]:
    """Load a function. Errors in the block become ``fault``, and quote its ``contract``.

    The file can import its neighbours meanwhile, and in any later call.
    """
    if not os.path.isfile(file):
        raise fault(f"The file {file} does not exist. Check the path.")
    folder = str(file.resolve().parent)
    try:
        with _importing_from(folder):
            function = runpy.run_path(str(file)).get(name)
            if not callable(function):
                raise fault(f"{file} has no function {name!r}. Define it, to {contract}.")
            yield _importing_from(folder)(function)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f" in line {lines[-1]}" if lines else ""
        raise fault(f"{file}:{name} failed{where}: {error!r}. It must {contract}.") from error
