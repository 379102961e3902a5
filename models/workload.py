"""The files that make up a built workload."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

SEED = 0
LABELS = "labels"
#: In place of a class, at a token that carries no tag.
UNTAGGED = -1


@dataclass(frozen=True)
class Workload:
    """A folder with a float model, unlabelled calibration samples and test samples."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def config(self) -> Path:
        """For some models from Hugging Face: their configuration."""
        return self.folder / "config.json"

    @property
    def calib(self) -> Path:
        """One array per model input, shuffled, so that any prefix is a fair sample."""
        return self.folder / "calib.npz"

    @property
    def test(self) -> Path:
        """One array per model input and, for a classifier, `labels`."""
        return self.folder / "test.npz"

    @property
    def calib_feeds(self) -> Path:
        """In place of `calib`, where samples do not stack: a folder with one feed per file."""
        return self.folder / "calib"

    @property
    def test_feeds(self) -> Path:
        """In place of `test`, where samples do not stack: a folder with one sample per file."""
        return self.folder / "test"

    @property
    def truth(self) -> Path:
        """The right answers, where they are more than a label. The recipe describes the arrays."""
        return self.folder / "truth.npz"

    @property
    def scores(self) -> Path:
        """For a sentence encoder: entry i is the similarity of test rows 2i and 2i + 1."""
        return self.folder / "scores.npy"

    def classes(self) -> dict[str, int]:
        """The index of each class, by its name in `config`."""
        return json.loads(self.config.read_text("utf-8"))["label2id"]


def shuffled(total: int) -> np.ndarray:
    """The indices below `total` in a random order that is the same on every run."""
    return np.random.default_rng(SEED).permutation(total)


def load_inputs(path: Path) -> Arrays:
    """The model inputs in a sample file, without its labels."""
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays.files if name != LABELS}


def save_feeds(folder: Path, feeds: Iterable[Arrays]) -> None:
    """Write one file per feed into a new folder, under names that sort in the feeds' order."""
    folder.mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:05}.npz", **feed)


def load_feeds(folder: Path) -> list[Arrays]:
    """The feeds that `save_feeds` wrote, in their order."""
    return [load_inputs(file) for file in sorted(folder.iterdir())]
