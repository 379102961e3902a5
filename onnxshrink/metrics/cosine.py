"""``cosine``: 100 x (1 - mean cosine) between the two embeddings. The worst output counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.errors import UsageError
from onnxshrink.metrics.base import BROKEN, Metric, Pair, Score, guided, standard_error


class Cosine(Metric):
    name = "cosine"
    unit = "points of cosine"
    default_limit = 1.0

    def judge(self, pairs: Iterable[Pair]) -> Score:
        cosines: defaultdict[str, list[Array]] = defaultdict(list)
        for pair in pairs:
            mask = pair.batch.mask
            for name, expected, actual in pair.tensors():
                if expected.shape != actual.shape:
                    return BROKEN
                if expected.dtype.kind == "f":
                    cosines[name].append(_cosines(_embed(expected, mask), _embed(actual, mask)))
        if not cosines:
            raise UsageError("The metric cosine needs a float output. Use the metric error.")
        worst = min(map(np.concatenate, cosines.values()), key=lambda c: np.nan_to_num(c.mean()))
        if not np.isfinite(worst).all():
            return BROKEN
        mean = float(worst.mean())
        score = Score(100 * (1 - mean), 100 * standard_error(worst), before=1.0, after=mean)
        return guided(score, len(worst))


def _embed(output: Array, mask: Array | None) -> Array:
    """One vector per sample: per-token outputs are summed over the real tokens."""
    output = np.atleast_2d(output).astype(np.float64)
    if output.ndim == 3:
        real = mask[..., None] if mask is not None and mask.shape == output.shape[:2] else True
        output = output.sum(axis=1, where=real)
    return output.reshape(len(output), -1)


def _cosines(a: Array, b: Array) -> Array:
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where((a == b).all(axis=1), 1.0, np.vecdot(a, b) / np.maximum(norms, 1e-300))
