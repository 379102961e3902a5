"""Reading a class list. A table may have several readings, and the model's answers pick one.

A file does not say whether its first line is a header or a class, which column holds the names,
or whether its numbers count from 0. A wrong guess would shift every label, so none is made here.
"""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from onnxshrink.data.listing import lines_of, read_json
from onnxshrink.utils.errors import DataError

#: A file, the names in the model's order, or the index of each name.
type ClassList = str | os.PathLike[str] | Sequence[str] | Mapping[str, int]
_MOST_HEADER_LINES = 5
_INDEX = re.compile(r"\s*(\d{1,9})(?:\.0*)?\s*")
#: Lines such as ``7: cat`` and ``cat 7``.
_NUMBERED = re.compile(r"\W*(\d+)\W+(.+)"), re.compile(r"(.+)[\s=:](\d+)\W*")


class Reading(NamedTuple):
    entries: list[tuple[str, int]]  #: Each name with its number.
    #: The numbers that may stand for class 0, each with the words that tell of that choice.
    starts: dict[int, str]


def readings_of(stated: ClassList) -> list[Reading]:
    """All the ways to read a class list, the plainest first."""
    if not isinstance(stated, str | os.PathLike):
        return [_structured(stated)]
    if (path := Path(stated)).suffix.lower() == ".json":
        return [_structured(read_json(path))]
    if not any(map(str.strip, lines := list(lines_of(path)))):
        raise DataError(f"The class list {path} is empty. Give one name per line.")
    return [reading for rows in _tables(lines) for reading in _readings(rows)]


def _index(cell: Any) -> int | None:
    match = _INDEX.fullmatch(str(cell))
    return int(match[1]) if match else None


def _structured(content: Any) -> Reading:
    """A list of names, names with their indices, or indices with their names."""
    try:
        pairs: Iterable[tuple[Any, Any]]
        if not isinstance(content, Mapping):
            pairs = enumerate(content)
        elif "label_names" in content:  # timm's configuration.
            return _structured(content["label_names"])
        elif "id2label" in content:
            pairs = content["id2label"].items()
        elif None in map(_index, content.values()):
            pairs = content.items()
        else:
            pairs = ((index, name) for name, index in content.items())
        entries = [
            (str(name), int(index))
            for index, names in pairs
            for name in (names if isinstance(names, list | tuple) else [names])
        ]
        if any(_index(index) is None for _, index in entries):
            raise ValueError("an index is out of range")
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot read the class list: {error}. Give one name per line, a table, or a "
            "config.json with id2label."
        ) from error
    return Reading(entries, {0: ""})


def _tables(lines: list[str]) -> Iterator[Sequence[Sequence[str]]]:
    """The rows of cells, for each way of dividing the lines."""
    yield [[line] for line in lines]
    for delimiter in ",;\t|":
        if any(delimiter in line or '"' in line for line in lines):
            with suppress(csv.Error):  # Another delimiter's quotes can make one endless field.
                ended = (f"{line}\n" for line in lines)
                rows = list(csv.reader(ended, delimiter=delimiter, skipinitialspace=True))
                yield rows
                if len(filled := [row for row in rows if any(row)]) == 1:
                    yield [[cell] for cell in filled[0]]
    for pattern in _NUMBERED:
        yield [match.groups() if (match := pattern.fullmatch(line)) else () for line in lines]


def _readings(rows: Sequence[Sequence[str]]) -> Iterator[Reading]:
    """Each column as the names, numbered by each other column and by the order of the rows."""
    columns = list(zip_longest(*rows, fillvalue=""))
    numbers = [list(map(_index, column)) for column in columns]
    headers = {0: ""} | {n: f" after line {n}" for n in range(1, _MOST_HEADER_LINES + 1)}
    for place, names in enumerate(columns):
        for indices in numbers[:place] + numbers[place + 1 :]:
            entries = [(n, i) for n, i in zip(names, indices, strict=True) if i is not None]
            if entries:
                yield Reading(entries, {0: "", 1: ", counting from 1"})
        yield Reading([(name, index) for index, name in enumerate(names)], headers)
        if len(filled := [name for name in names if name.strip()]) < len(names):
            starts = {n: f"{words}, without empty lines" for n, words in headers.items()}
            yield Reading([(name, index) for index, name in enumerate(filled)], starts)
