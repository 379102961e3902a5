"""The files that make up a built workload."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

SEED = 0
LABELS = "labels"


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
    def calib(self) -> Path:
        """One array per model input, shuffled, so that any prefix is a fair sample."""
        return self.folder / "calib.npz"

    @property
    def test(self) -> Path:
        """One array per model input and, for a classifier, `labels`."""
        return self.folder / "test.npz"

    @property
    def pairs(self) -> Path:
        """For a sentence encoder: a folder of training pairs, each a feed with its score."""
        return self.folder / "pairs"

    @property
    def scores(self) -> Path:
        """For a sentence encoder: entry i is the similarity of test rows 2i and 2i + 1."""
        return self.folder / "scores.npy"


def shuffled(total: int) -> np.ndarray:
    """The indices below `total` in a random order that is the same on every run."""
    return np.random.default_rng(SEED).permutation(total)


def load_inputs(path: Path) -> Arrays:
    """The model inputs in a sample file, without its labels."""
    with np.load(path) as arrays:
        return {name: arrays[name] for name in arrays.files if name != LABELS}
