"""The MiniLM sentence encoder as a search engine for the Cranfield collection.

The test samples are the queries, followed by the documents. The truth is `relevant`, with a row for
each query and a column for each document.
"""

from pathlib import Path

import numpy as np

from models.hub import copy_config, copy_onnx
from models.minilm import REPOSITORY
from models.text import BERT_INPUTS, read_lines, read_table, tokenize
from models.workload import Workload, shuffled

TOKENS = 128


def build(data: Path, out: Workload) -> None:
    copy_onnx(REPOSITORY, out)
    copy_config(REPOSITORY, out)
    folder = data / "cranfield"
    queries, documents = read_lines(folder / "queries.txt"), read_lines(folder / "documents.txt")
    chosen = [documents[index] for index in shuffled(len(documents))]
    np.savez(out.calib, **tokenize(REPOSITORY, chosen, BERT_INPUTS, TOKENS))
    np.savez(out.test, **tokenize(REPOSITORY, queries + documents, BERT_INPUTS, TOKENS))
    relevant = np.zeros((len(queries), len(documents)), bool)
    for query, document in read_table(folder / "relevant.tsv"):
        relevant[int(query) - 1, int(document) - 1] = True  # The file counts from 1.
    np.savez(out.truth, relevant=relevant)
