"""Subfolders as classes: which image is in which, and the indices that they may stand for."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxshrink.data.images.class_lists import ClassList, Reading, readings_of
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError

#: Ways to number the subfolders: the words for each, and the class of each subfolder.
type Numberings = list[tuple[str, Array]]
NO_FOLDER = -1


@dataclass(frozen=True, eq=False)
class Classes:
    names: list[str]  #: The names of the subfolders, sorted.
    folders: Array  #: ``(records, batch)``: each image's place in ``names``, or ``NO_FOLDER``.
    stated: Numberings | None  #: The numberings that the user's class list allows, if given.

    def mappings(self, count: int) -> Numberings:
        """The classes that the subfolders may stand for, in a model that has ``count``."""
        found = {}
        if self.stated is None:
            if all(re.fullmatch(r"\d{1,9}", name) for name in self.names):
                found["their names"] = np.array([int(name) for name in self.names])
            if len(self.names) == count:  # One missing subfolder would shift all after it.
                found["their sorted order"] = np.arange(count)
                keys = [_natural(name) for name in self.names]
                order = sorted(range(count), key=keys.__getitem__)
                found["their natural order"] = np.argsort(order)
        return [each for each in self.stated or found.items() if each[1].max() < count]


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
    numberings = None if stated is None else _numberings(names, readings_of(stated))
    return Classes(names, found, numberings)


def _key(name: str) -> str:
    """A name without case, punctuation, or the file system's way of composing accents."""
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _numberings(names: list[str], readings: list[Reading]) -> Numberings:
    """The subfolders' classes by each reading that names them all, once for each outcome."""
    found: dict[tuple[int, ...], str] = {}
    faults = []
    for reading in readings:
        matches = dict(zip(names, _look_up(names, reading.entries), strict=True))
        if unclear := [(name, len(each)) for name, each in matches.items() if len(each) != 1]:
            faults.append(unclear)
            continue
        numbers = [number for (number,) in matches.values()]
        for start, words in reading.starts.items():
            if start <= min(numbers):
                found.setdefault(tuple(number - start for number in numbers), words)
    if not found:
        name, count = min(faults, key=len)[0]
        raise DataError(
            f"The subfolder {name!r} matches {count or 'none'} of the names in the class list. "
            "Rename it or its entry, so that it matches one."
        )
    return [(f"the class list{words}", np.array(classes)) for classes, words in found.items()]


def _look_up(names: list[str], entries: list[tuple[str, int]]) -> list[set[int]]:
    """Each name's indices: by exact match, by its words, or by a part of ``n0144 tench, Tinca``."""
    exact, alike, partly = (defaultdict[str, set[int]](set) for _ in range(3))
    for name, index in entries:
        exact[name.strip()].add(index)
        alike[_key(name)].add(index)
        for part in (*name.split(","), *name.split()[:1]):
            partly[_key(part)].add(index)
    return [exact[name] or alike[_key(name)] or partly[_key(name)] for name in names]
