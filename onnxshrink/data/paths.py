"""Samples from a file or a folder, by what it holds."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from onnxshrink.data import text
from onnxshrink.data.images.folder import SUFFIXES, Images, holds_images
from onnxshrink.data.listing import files_in, subfolders
from onnxshrink.data.npz import open_npy, open_npz
from onnxshrink.data.protos import input_files, read_test_set
from onnxshrink.data.records import Named, from_feeds, from_stacked, wanted
from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import LABELS, Input, quoted, required_inputs
from onnxshrink.utils.errors import DataError

_NEEDS_TOKENIZER = "holds text. Give its tokenizer.json with --tokenizer, or use onnxshrink.Text."
_REFUSED = {
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth", ".joblib"),
        "is a pickle, and those are never loaded. Save the arrays with numpy.savez.",
    ),
    **dict.fromkeys(SUFFIXES, "is a single image. Give a folder of images."),
    **dict.fromkeys(text.TABLES, text.IS_A_TABLE),
    ".txt": _NEEDS_TOKENIZER,
    ".pb": "is a single tensor. Give the folder that holds the test_data_set_N folders.",
    ".py": "is a program. Name the function that gives the samples, as in FILE.py:FUNC.",
}


def from_path(path: Path, inputs: list[Input]) -> Samples:
    if os.path.isdir(path):
        return _from_folder(path, inputs)
    if path.suffix.lower() in _REFUSED and os.path.exists(path):
        raise DataError(f"{path} {_REFUSED[path.suffix.lower()]}")
    if path.suffix.lower() == ".npy":
        return _from_columns({_only_input(inputs, path): path}, inputs, path)
    with open_npz(path) as columns:
        return from_stacked(wanted(columns, inputs, str(path)), inputs, str(path))


def _from_folder(folder: Path, inputs: list[Input]) -> Samples:
    if files := files_in(folder, ".npz"):
        return from_feeds((_npz_feed(file, inputs) for file in files), inputs)
    if files := files_in(folder, ".npy"):
        if columns := _by_input(files, inputs):
            return _from_columns(columns, inputs, folder)
        name = _only_input(inputs, folder)
        if any(file.stem == LABELS for file in files):
            raise DataError(
                f"It is unclear which samples the labels in {folder} belong to. Put the samples "
                "in one .npy, or each with its labels in an .npz."
            )
        return from_feeds((_npy_feed({name: file}, file) for file in files), inputs)
    if feeds := [part for part in (folder, *subfolders(folder)) if input_files(part)]:
        feeds.sort(key=lambda part: (len(part.name), part.name))
        return from_feeds((read_test_set(part, inputs) for part in feeds), inputs)
    if holds_images(folder):
        return Images(folder).load(required_inputs(inputs))
    samples = from_feeds(_subfolder_feeds(folder, inputs), inputs)
    if not samples and text.holds_text(folder) and any(s.dtype.kind == "i" for s in inputs):
        raise DataError(f"{folder} {_NEEDS_TOKENIZER}")
    return samples


def _only_input(inputs: list[Input], path: Path) -> str:
    if len(inputs := required_inputs(inputs)) != 1:
        raise DataError(
            f"{path} does not say which array is which of {quoted(inputs)}. Give an .npz, or a "
            "folder with one .npy named after each input."
        )
    return inputs[0].name


def _by_input(files: list[Path], inputs: list[Input]) -> dict[str, Path] | None:
    """The files by the input that each is for, if there is one for each."""
    named = {file.stem: file for file in files}
    others = [name for name in named if name != LABELS]
    if len(needed := required_inputs(inputs)) == len(others) == 1:
        named[needed[0].name] = named.pop(others[0])
    return wanted(named, inputs, "") if all(spec.name in named for spec in needed) else None


def _from_columns(files: dict[str, Path], inputs: list[Input], source: Path) -> Samples:
    with ExitStack() as stack:
        columns = {name: stack.enter_context(open_npy(file)) for name, file in files.items()}
        return from_stacked(columns, inputs, str(source))


def _npz_feed(file: Path, inputs: list[Input]) -> Named:
    with open_npz(file) as columns:
        return {n: c.whole() for n, c in wanted(columns, inputs, str(file)).items()}, str(file)


def _npy_feed(files: dict[str, Path], source: Path) -> Named:
    arrays = {}
    for name, file in files.items():
        with open_npy(file) as column:
            arrays[name] = column.whole()
    return arrays, str(source)


def _subfolder_feeds(folder: Path, inputs: list[Input]) -> Iterator[Named]:
    """One feed per subfolder, with an ``.npy`` for each input."""
    for part in subfolders(folder):
        if files := files_in(part, ".npy"):
            named = {file.stem: file for file in files}
            yield _npy_feed(_by_input(files, inputs) or wanted(named, inputs, str(part)), part)
