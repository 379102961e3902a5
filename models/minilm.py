"""The published ONNX export of the MiniLM sentence encoder, with the STS Benchmark."""

import csv
from pathlib import Path

import numpy as np

from models.hub import copy_onnx
from models.text import BERT_INPUTS, tokenize
from models.workload import Workload, shuffled

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CALIB_SAMPLES = 1024


def build(data: Path, out: Workload) -> None:
    copy_onnx(REPOSITORY, out)
    test, scores = _read_pairs(data / "stsb" / "test.csv")
    np.savez(out.test, **tokenize(REPOSITORY, test, BERT_INPUTS))
    np.save(out.scores, scores)
    train, train_scores = _read_pairs(data / "stsb" / "train.csv")
    unseen = sorted(set(train) - set(test))  # The two splits share some sentences.
    chosen = [unseen[index] for index in shuffled(len(unseen))[:CALIB_SAMPLES]]
    np.savez(out.calib, **tokenize(REPOSITORY, chosen, BERT_INPUTS))
    _write_pairs(train, train_scores, set(unseen), out.pairs)


def _write_pairs(sentences: list[str], scores: np.ndarray, unseen: set[str], folder: Path) -> None:
    folder.mkdir()
    pairs = ((sentences[2 * i : 2 * i + 2], scores[i]) for i in shuffled(len(scores)))
    usable = [(pair, score) for pair, score in pairs if unseen.issuperset(pair)]
    feeds = tokenize(REPOSITORY, [sentence for pair, _ in usable for sentence in pair], BERT_INPUTS)
    for index, (_, score) in enumerate(usable):
        feed = {name: array[2 * index : 2 * index + 2] for name, array in feeds.items()}
        np.savez(folder / f"{index:04}.npz", **feed, labels=np.full(2, score))


def _read_pairs(path: Path) -> tuple[list[str], np.ndarray]:
    """The sentences, those of a pair next to each other, and one score per pair."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    sentences = [sentence for row in rows for sentence in row[:2]]
    return sentences, np.array([float(row[2]) for row in rows])
