"""Subfolders as classes: which image is in which, and the indices that they may stand for."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.data.listing import lines_of, read_json
from onnxshrink.errors import DataError

#: A file, the names in the model's order, or the index of each name.
ClassList: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[str, int]
NO_FOLDER = -1


@dataclass(frozen=True, eq=False)
class Classes:
    names: list[str]  #: Of the subfolders, sorted.
    folders: Array  #: ``(records, batch)``: each image's place in ``names``, or ``NO_FOLDER``.
    stated: Array | None  #: The class of each subfolder, by the user's list.

    def mappings(self, count: int) -> dict[str, Array]:
        """The classes that the subfolders may stand for, in a model that has ``count``."""
        found = {}
        if self.stated is not None:
            found["the class list"] = self.stated
        else:
            if all(re.fullmatch(r"\d{1,9}", name) for name in self.names):
                found["their names"] = np.array([int(name) for name in self.names])
            if len(self.names) == count:  # One missing subfolder would shift all after it.
                found["their sorted order"] = np.arange(count)
                keys = [_natural(name) for name in self.names]
                order = sorted(range(count), key=keys.__getitem__)
                found["their natural order"] = np.argsort(order)
        return {how: classes for how, classes in found.items() if classes.max() < count}


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())


def classes_of(
    root: Path, files: list[str], batch: int, stated: ClassList | None
) -> Classes | None:
    """An image's class is the folder that holds it, as in train/cat/ or else in cat/images/."""
    folders = {f: Path(f).relative_to(root).parts for f in set(map(os.path.dirname, files))}
    level = -1 if len({parts[-1] for parts in folders.values() if parts}) > 1 else 0
    names = sorted({parts[level] for parts in folders.values() if parts})
    if stated is not None and not names:
        raise DataError(f"{root} has no subfolders to take as classes. Leave out --classes.")
    if stated is None and len(names) < 2:
        return None
    place = {name: index for index, name in enumerate(names)}
    places = {f: place[parts[level]] if parts else NO_FOLDER for f, parts in folders.items()}
    found = np.array([places[os.path.dirname(file)] for file in files]).reshape(-1, batch)
    return Classes(names, found, None if stated is None else _look_up(names, _entries(stated)))


def _entries(stated: ClassList) -> list[tuple[str, int]]:
    content: Any = stated
    if isinstance(stated, str | os.PathLike):
        path = Path(stated)
        content = read_json(path) if path.suffix.lower() == ".json" else list(lines_of(path))
    try:
        if isinstance(content, Mapping) and "id2label" in content:
            entries = [(name, int(index)) for index, name in content["id2label"].items()]
        elif isinstance(content, Mapping):
            entries = [(name, int(index)) for name, index in content.items()]
        else:
            entries = [(name, index) for index, name in enumerate(content)]
        if any(index < 0 for _, index in entries):
            raise ValueError("an index is negative")
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot read the class list: {error}. Give one name per line, or a config.json "
            "with id2label."
        ) from error
    return [(str(name), index) for name, index in entries]


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _look_up(names: list[str], entries: list[tuple[str, int]]) -> Array:
    """By the name itself; else by its words; else by a part, as in ``n0144 tench, Tinca``."""
    exact, alike, partly = (defaultdict[str, set[int]](set) for _ in range(3))
    for name, index in entries:
        exact[name.strip()].add(index)
        alike[_key(name)].add(index)
        for part in (*name.split(","), *name.split()[:1]):
            partly[_key(part)].add(index)
    classes = []
    for name in names:
        found = exact[name] or alike[_key(name)] or partly[_key(name)]
        if len(found) != 1:
            raise DataError(
                f"The subfolder {name!r} matches {len(found) or 'none'} of the names in the class "
                "list. Rename it or its entry, so that it matches one."
            )
        classes.append(min(found))
    return np.array(classes)
