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
    train, _ = _read_pairs(data / "stsb" / "train.csv")
    unseen = sorted(set(train) - set(test))  # The two splits share some sentences.
    chosen = [unseen[index] for index in shuffled(len(unseen))[:CALIB_SAMPLES]]
    np.savez(out.calib, **tokenize(REPOSITORY, chosen, BERT_INPUTS))


def _read_pairs(path: Path) -> tuple[list[str], np.ndarray]:
    """The sentences, those of a pair next to each other, and one score per pair."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    sentences = [sentence for row in rows for sentence in row[:2]]
    return sentences, np.array([float(row[2]) for row in rows])
