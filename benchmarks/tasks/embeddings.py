"""Sentence embeddings, by the similarity of pairs or by the documents that queries find."""

import numpy as np
import onnxruntime as ort
from scipy.stats import spearmanr

from benchmarks.tasks.base import Column, Task
from models.workload import Arrays

DEPTH = 10


class _Embeddings(Task):
    """The predictions are the means of each text's tokens, at unit length."""

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        return np.array([_embedding(session.run(None, feed)[0][0], feed) for feed in self.feeds()])


def _embedding(tokens: np.ndarray, feed: Arrays) -> np.ndarray:
    pooled = tokens[feed["attention_mask"][0] == 1].mean(axis=0)
    return pooled / np.linalg.norm(pooled)


class Similarity(_Embeddings):
    score_column = Column("Spearman")
    closeness_column = Column("Cosine", "{:.4f}")

    def score(self, predictions: np.ndarray) -> float:
        cosines = (predictions[0::2] * predictions[1::2]).sum(axis=1)
        return 100 * float(spearmanr(cosines, np.load(self.workload.scores)).statistic)

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        return float((predictions * original).sum(axis=1).mean())


class Retrieval(_Embeddings):
    """One model embeds both the queries and the documents. Relevance is either 0 or 1."""

    score_column = Column(f"nDCG@{DEPTH}")
    closeness_column = Column(f"Same top {DEPTH}", "{:.2%}")

    def score(self, predictions: np.ndarray) -> float:
        relevant = self.truth["relevant"]
        discounts = 1 / np.log2(np.arange(DEPTH) + 2)
        found = np.take_along_axis(relevant, self._search(predictions), axis=1)
        ideal = np.arange(DEPTH) < relevant.sum(axis=1, keepdims=True)
        return 100 * float(np.mean((found @ discounts) / (ideal @ discounts)))

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        pairs = zip(self._search(predictions), self._search(original), strict=True)
        return float(np.mean([np.isin(new, old) for new, old in pairs]))

    def _search(self, embeddings: np.ndarray) -> np.ndarray:
        """For each query, the numbers of its nearest documents, best first."""
        queries, documents = np.split(embeddings, [len(self.truth["relevant"])])
        return np.argsort(-queries @ documents.T, axis=1)[:, :DEPTH]
