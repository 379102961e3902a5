"""DistilBERT fine-tuned for sentiment, with SST-2."""

from pathlib import Path

import numpy as np
from transformers import AutoModelForSequenceClassification

from models.export import export_classifier
from models.text import read_table, tokenize
from models.workload import Workload, shuffled

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ("input_ids", "attention_mask")
CALIB_SAMPLES = 16_384


def build(data: Path, out: Workload) -> None:
    phrases, _ = _read_phrases(data / "sst2" / "train.tsv")
    chosen = [phrases[index] for index in shuffled(len(phrases))[:CALIB_SAMPLES]]
    calib = tokenize(REPOSITORY, chosen, INPUTS)
    network = AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
    export_classifier(network, calib, out.model, axes=("batch", "sequence"))
    np.savez(out.calib, **calib)
    sentences, labels = _read_phrases(data / "sst2" / "test.tsv")
    np.savez(out.test, **tokenize(REPOSITORY, sentences, INPUTS), labels=labels)


def _read_phrases(path: Path) -> tuple[list[str], np.ndarray]:
    rows = read_table(path)
    return [sentence for sentence, _ in rows], np.array([int(label) for _, label in rows])
