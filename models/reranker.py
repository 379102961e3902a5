"""A MiniLM cross-encoder that scores a sentence as the answer to a question, with WikiQA.

The truth has one entry per test pair: the number of its `question`, and whether it is `right`.
"""

from pathlib import Path

import numpy as np
from transformers import AutoModelForSequenceClassification

from models.export import export_classifier
from models.hub import copy_config
from models.text import BERT_INPUTS, read_table, tokenize
from models.workload import Workload, shuffled

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
CALIB_SAMPLES = 2048


def build(data: Path, out: Workload) -> None:
    copy_config(REPOSITORY, out)
    train, _ = _read_pairs(data / "wikiqa" / "calib.tsv")
    chosen = [train[index] for index in shuffled(len(train))[:CALIB_SAMPLES]]
    calib = tokenize(REPOSITORY, chosen, BERT_INPUTS)
    network = AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
    export_classifier(network, calib, out.model, axes=("batch", "sequence"))
    np.savez(out.calib, **calib)
    test, right = _read_pairs(data / "wikiqa" / "test.tsv")
    np.savez(out.test, **tokenize(REPOSITORY, test, BERT_INPUTS, tokens=None))
    _, numbers = np.unique([question for question, _ in test], return_inverse=True)
    np.savez(out.truth, question=numbers, right=right)


def _read_pairs(path: Path) -> tuple[list[tuple[str, str]], np.ndarray]:
    rows = read_table(path)
    pairs = [(question, sentence) for question, sentence, _ in rows]
    return pairs, np.array([label == "1" for *_, label in rows])
