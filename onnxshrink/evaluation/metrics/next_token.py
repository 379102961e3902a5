"""``divergence`` and ``perplexity``: per cent more perplexity, for the scores of a vocabulary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import IGNORED, class_labels, sums_to_one
from onnxshrink.evaluation.evidence import Evidence
from onnxshrink.evaluation.metrics.base import AS_ASKED, Metric, joined
from onnxshrink.evaluation.metrics.class_evidence import LOGITS
from onnxshrink.evaluation.metrics.decisions import ClassScores
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError

_HEADS = "ForCausalLM|ForMaskedLM|LMHeadModel|ForConditionalGeneration"
_LEAST_VOCABULARY = 64


def _increase(nats: float) -> float:
    return 100 * math.expm1(min(nats, 100))


@dataclass(frozen=True)
class Divergence(ClassScores):
    """The Kullback-Leibler divergence, which is the log of the factor by which perplexity would
    rise on text that the original wrote."""

    name = "divergence"
    unit = "% more perplexity"
    default_limit = 3.0

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if not output.is_float or len(output.shape) not in (2, 3) or not output.is_fixed(-1):
            return None
        size, probabilities = output.shape[-1], sums_to_one(output.values[0])
        scores = probabilities or output.is_named(LOGITS)
        if asked:
            reason = AS_ASKED
        elif seen.states(_HEADS) and seen.config.get("vocab_size") == size:
            reason = "config.json says so"
        elif size >= _LEAST_VOCABULARY and (scores or seen.has_cache) and seen.has_table_of(size):
            reason = "it scores each entry of the model's vocabulary"
        elif size >= _LEAST_VOCABULARY and scores and seen.has_cache:
            reason = "it holds the logits of a model with a KV cache"
        else:
            return None
        return cls(output.name, reason, probabilities=probabilities)

    def for_probes(self) -> Metric:
        return Divergence(self.output, probabilities=self.probabilities)

    def classes_in(self, pair: Pair) -> Array | None:
        return None

    def fitted(self, reference: Any) -> Self:
        return self

    def extract(self, pair: Pair) -> Any:
        old, new = map(self.logits, pair.arrays(self.output))
        at = self.places(pair, old, new)
        old, new = (special.log_softmax(np.nan_to_num(each[at]), axis=1) for each in (old, new))
        nats = np.vecdot(np.exp(old), old - new).clip(0)
        return pair.first + at[0], nats, old.argmax(axis=1) == new.argmax(axis=1)

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, nats, same = joined(parts)
        agreement = 100 * float(same.mean()) if len(same) else None
        yield Evidence(samples, nats, to_drop=_increase, estimated=True, agreement=agreement)


@dataclass(frozen=True)
class Perplexity(Divergence):
    """Perplexity on the samples' own next tokens, which are ``input_ids`` or the labels."""

    name = "perplexity"

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        return super().recognize(output, seen, True) if asked and len(output.shape) == 3 else None

    def as_divergence(self) -> Divergence:
        return Divergence(self.output, self.reason, probabilities=self.probabilities)

    def extract(self, pair: Pair) -> Any:
        old, new = map(self.logits, pair.arrays(self.output))
        targets = _next_tokens(pair, old.shape)
        sample, place = np.nonzero(targets != IGNORED)
        chosen = np.arange(len(sample)), targets[sample, place]
        rows = (logits[sample, place] for logits in (old, new))
        return pair.first + sample, *(-special.log_softmax(z, axis=1)[chosen] for z in rows)

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, old, new = joined(parts)
        if not len(samples):
            raise DataError("Perplexity needs samples of at least two tokens. Give longer ones.")
        before, after = (math.exp(min(each.mean(dtype=np.float64), 100)) for each in (old, new))
        evidence = Evidence(samples, new - old, to_drop=_increase)
        yield replace(evidence, before=before, after=after)


def _next_tokens(pair: Pair, shape: tuple[int, ...]) -> Array:
    feed, tokens, _ = pair.batch
    tokens = feed.get("input_ids") if tokens is None else tokens
    if tokens is None:
        fitting = (a for a in feed.values() if a.dtype.kind == "i" and a.shape == shape[:2])
        tokens = next(fitting, None)
    if tokens is None:
        raise DataError(
            "Perplexity needs the tokens as an input or as labels. Use the metric divergence."
        )
    targets = class_labels(tokens, shape).reshape(shape[:2])[:, 1:]
    real = np.broadcast_to(pair.real(shape)[..., 0], shape[:2])
    return np.where(real[:, 1:] & real[:, :-1], targets, IGNORED)
