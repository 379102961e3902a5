"""A sentence encoder's own score, as `--metric` takes it. Each feed is a pair of sentences."""

from typing import Any

import numpy as np
from scipy.stats import spearmanr


def correlation(embeddings: np.ndarray, scores: np.ndarray) -> float:
    """100 x Spearman's correlation of the scores with the cosines of rows 2i and 2i + 1."""
    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return 100 * float(spearmanr((unit[0::2] * unit[1::2]).sum(axis=1), scores).statistic)


def spearman(outputs: dict[str, Any], data: dict[str, Any]) -> float:
    tokens = next(iter(outputs.values()))
    pooled = np.einsum("bt,btc->bc", data["attention_mask"].astype(tokens.dtype), tokens)
    return correlation(pooled, data["labels"][0::2])
