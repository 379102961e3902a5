"""A model's quality on a workload's test samples, and how close it stays to the original."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.samples import single_feeds
from benchmarks.session import open_session
from benchmarks.similarity import correlation
from models.workload import LABELS, Arrays, Workload, load_inputs


@dataclass(frozen=True)
class Quality:
    score: float
    """Accuracy in per cent, or 100 x Spearman's correlation for a sentence encoder."""
    lost: float
    """The original's score minus this one."""
    closeness: float
    """The share of top-1 answers equal to the original's, or the mean cosine to its embeddings."""


def is_encoder(workload: Workload) -> bool:
    return workload.scores.exists()


def evaluate(workload: Workload, model: Path) -> Quality:
    original = _original_predictions(workload)
    predictions = original if model == workload.model else _predict(workload, model)
    if is_encoder(workload):
        closeness = (predictions * original).sum(axis=1).mean()
    else:
        closeness = (predictions == original).mean()
    score = _score(workload, predictions)
    return Quality(score, _score(workload, original) - score, float(closeness))


def _original_predictions(workload: Workload) -> np.ndarray:
    cache = workload.folder / "predictions.npy"
    if not cache.exists():
        np.save(cache, _predict(workload, workload.model))
    return np.load(cache)


def _predict(workload: Workload, model: Path) -> np.ndarray:
    """Classes or unit embeddings.

    Samples run alone: under dynamic quantization, those of one batch affect each other.
    """
    session = open_session(model, threads=1)
    read = _embedding if is_encoder(workload) else _top1
    feeds = single_feeds(load_inputs(workload.test))
    return np.array([read(session.run(None, feed)[0][0], feed) for feed in feeds])


def _top1(logits: np.ndarray, feed: Arrays) -> np.ndarray:
    return np.asarray(logits.argmax())


def _embedding(tokens: np.ndarray, feed: Arrays) -> np.ndarray:
    pooled = tokens[feed["attention_mask"][0] == 1].mean(axis=0)
    return pooled / np.linalg.norm(pooled)


def _score(workload: Workload, predictions: np.ndarray) -> float:
    if is_encoder(workload):
        return correlation(predictions, np.load(workload.scores))
    with np.load(workload.test) as test:
        return 100 * float((predictions == test[LABELS]).mean())
