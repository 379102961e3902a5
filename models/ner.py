"""BERT fine-tuned to tag named entities, with CoNLL-2003.

The truth is `tags`, shaped like the test inputs: a word's class at its first sub-word, and
`UNTAGGED` everywhere else.
"""

import json
from pathlib import Path

import numpy as np
from transformers import AutoModelForTokenClassification, BatchEncoding

from models.export import export_classifier
from models.hub import copy_config
from models.text import BERT_INPUTS, TOKENS, encode, read_lines
from models.workload import UNTAGGED, Workload, shuffled

REPOSITORY = "dslim/bert-base-NER"

Sentence = dict[str, list[str]]


def build(data: Path, out: Workload) -> None:
    copy_config(REPOSITORY, out)
    known, test = (_read(data / "conll" / f"{split}.jsonl") for split in ("calib", "test"))
    chosen = _encode([known[index] for index in shuffled(len(known))[: len(known) // 3]], TOKENS)
    calib = {name: chosen[name] for name in BERT_INPUTS}
    network = AutoModelForTokenClassification.from_pretrained(REPOSITORY)
    export_classifier(network, calib, out.model, axes=("batch", "sequence"))
    np.savez(out.calib, **calib)
    encoded = _encode(test, None)
    np.savez(out.test, **encoded)
    np.savez(out.truth, tags=_tags(test, encoded, out.classes()))


def _read(path: Path) -> list[Sentence]:
    return [json.loads(line) for line in read_lines(path)]


def _encode(sentences: list[Sentence], tokens: int | None) -> BatchEncoding:
    words = [sentence["tokens"] for sentence in sentences]
    return encode(REPOSITORY, words, tokens, is_split_into_words=True)


def _tags(sentences: list[Sentence], encoded: BatchEncoding, classes: dict[str, int]) -> np.ndarray:
    tags = np.full_like(encoded["input_ids"], UNTAGGED)
    for row, sentence in enumerate(sentences):
        for word, tag in enumerate(sentence["tags"]):
            tags[row, encoded.word_to_tokens(row, word).start] = classes[tag]
    return tags
