"""``cosine``: 100 x (1 - mean cosine) between the embeddings, which must keep their neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.metrics.base import Metric, joined
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

#: Embeddings often share a large mean, behind which their differences could be lost unseen.
_CENTRED = Scale("centred cosine", "points of cosine", 2.0)
_NEIGHBOURS = Scale("neighbours", "% of the ten nearest", 10.0)
_LENGTHS = Scale("lengths", "% error", 10.0, 2.0)
_TOKENS = Scale("token cosine", "points of cosine", 5.0)
_FIRST_TOKEN = Scale("first token", "points of cosine", 3.0)
_NEAREST, _LEAST_SAMPLES, _MOST_SAMPLES = 10, 40, 2048
_LEAST_WIDTH = 16
_POOLED_NAMES = r"embed|pooler_output|^pooled"
_TOKEN_NAMES = r"^(last_hidden_state|token_embeddings)$"


@dataclass(frozen=True)
class Cosine(Metric):
    """An output with a vector for each token is first pooled over the real tokens."""

    name = "cosine"
    unit = "points of cosine"
    default_limit = 1.0

    #: ``mean``, ``first``, or None where it is not known how the tokens' vectors are used.
    pooling: str | None = "mean"
    neighbours: bool = True

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if not output.is_float:
            return None
        stated = {"pooling_mode_cls_token": "first", "pooling_mode_mean_tokens": "mean"}
        pooling = next((how for key, how in stated.items() if seen.config.get(key)), None)
        if asked:
            return cls(output.name, pooling=pooling or "mean")
        if len(output.shape) < 2 or output.shape[-1] < _LEAST_WIDTH or not output.is_fixed(-1):
            return None
        if len(output.shape) == 2:
            if all(np.allclose(np.linalg.norm(x, axis=1), 1, atol=0.01) for x in output.values):
                return cls(output.name, "its vectors have length 1")
            if output.is_named(_POOLED_NAMES):
                return cls(output.name, "it is named as an embedding")
        feeds_a_decoder = seen.has_cache or seen.config.get("is_encoder_decoder")
        encodes_text = len(output.shape) == 3 and seen.runs_over_tokens(output)
        if encodes_text and output.is_named(_TOKEN_NAMES) and not feeds_a_decoder:
            return cls(output.name, "it is the hidden state of a text encoder", pooling)
        return None

    def for_probes(self) -> Metric:
        return replace(self, neighbours=False)

    def extract(self, pair: Pair) -> Any:
        old, new = (np.atleast_2d(each.T).T.astype(np.float32) for each in pair.arrays(self.output))
        samples, tokens = pair.first + np.arange(len(old)), np.zeros((len(old), 2))
        if old.ndim == 3 and old.shape[1]:
            real = np.broadcast_to(pair.real(old.shape)[..., 0], old.shape[:2])
            share = (real / real.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)
            first = np.arange(len(old)), real.argmax(axis=1)
            each = _distances(old, new)
            tokens = np.stack([(each * share).sum(axis=1), each[first]], axis=1)
            if self.pooling == "first":
                old, new = old[first], new[first]
            else:
                old, new = (np.einsum("bt,btc->bc", share, x) for x in (old, new))
        old, new = old.reshape(len(old), -1), new.reshape(len(new), -1)
        sizes = np.linalg.norm(old, axis=1), np.linalg.norm(new, axis=1)
        kept = (old, new) if pair.first < _MOST_SAMPLES else (old[:0], new[:0])
        return (samples, _distances(old, new), *sizes, tokens), kept

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, losses, old_size, new_size, tokens = joined([part for part, _ in parts])
        yield Evidence(samples, losses, before=1.0, after=1 - float(losses.mean()) / 100)
        yield Evidence(samples, 1e4 * np.square(new_size - old_size), old_size**2, guard=_LENGTHS)
        if self.pooling is None:
            yield Evidence(samples, tokens[:, 0], guard=_TOKENS)
            yield Evidence(samples, tokens[:, 1], guard=_FIRST_TOKEN)
        if len({old.shape[1] for _, (old, _) in parts}) > 1:
            return
        old, new = (_unit(each) for each in joined([vectors for _, vectors in parts]))
        samples, spread = samples[: len(old)], old - old.mean(axis=0)
        if len(old) > 1 and spread.any():
            # To second order, this is the distance between the vectors about their means.
            error = new - new.mean(axis=0) - spread
            sizes = np.square(error).sum(axis=1), np.square(spread).sum(axis=1)
            yield Evidence(samples, 50 * sizes[0], sizes[1], guard=_CENTRED)
        if self.neighbours and len(old) >= _LEAST_SAMPLES:
            yield Evidence(samples, _neighbours_lost(old, new), guard=_NEIGHBOURS)


def _unit(vectors: Array) -> Array:
    found: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)
    return found


def _distances(old: Array, new: Array) -> Array:
    """100 x (1 - cosine), in a form that keeps its digits near zero."""
    old, new = _unit(np.nan_to_num(old)), _unit(np.nan_to_num(new))
    vanished = old.any(axis=-1) != new.any(axis=-1)
    distances = 50 * np.square(new - old).sum(axis=-1, dtype=np.float64)
    return np.asarray(np.where(vanished, 100.0, distances))


def _neighbours_lost(old: Array, new: Array) -> Array:
    """For each sample, the per cent of its new nearest neighbours that were not as near before."""
    before, after = old @ old.T, new @ new.T
    for similarity in (before, after):
        np.fill_diagonal(similarity, -np.inf)
    least = np.partition(before, -_NEAREST, axis=1)[:, [-_NEAREST]] - 1e-6  # Ties are no loss.
    nearest = np.argpartition(after, -_NEAREST, axis=1)[:, -_NEAREST:]
    lost: Array = 100 * (np.take_along_axis(before, nearest, axis=1) < least).mean(axis=1)
    return lost
