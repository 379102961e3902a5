"""Sharing the samples out: the calibration, validation and test splits."""

import hashlib

import numpy as np

from onnxshrink.data.samples import Samples
from onnxshrink.utils.errors import DataError

TEST_SHARE, VALIDATION_SHARE = 0.2, 0.2
# Work is counted in multiplies, not seconds, so that the same seed gives the same file.
_HOLD_OUT_WORK, _HOLD_OUT_LEAST, _HOLD_OUT_MOST = 6e11, 64, 4096
#: Chance must not decide a long search. Its held-out splits get their usual work once for each
#: span of its time limit, in seconds. The test split, which runs least often, gets most.
_TEST_SPAN, _VALIDATION_SPAN = 225, 450
_READ_WORK, _READ_LEAST, _READ_MOST, _LEAST_SAMPLES = 3e12, 256, 24576, 3
_BATCH_WORK, _BATCH_MOST, _LEAST_BATCHES = 1.6e10, 256, 16


def spread(samples: Samples, count: int) -> Samples:
    """Up to ``count`` samples from all over the data, which may be sorted."""
    return samples.pick(np.linspace(0, len(samples) - 1, min(count, len(samples)), dtype=int))


def in_batches(samples: Samples, work: float) -> Samples:
    """In batches of a good size, for a model of ``work`` multiplies a sample."""
    size = min(int(_BATCH_WORK / (work * samples.fill())), _BATCH_MOST)
    return samples.sorted_by_length().batched(min(size, len(samples) // _LEAST_BATCHES))


def _distinct(samples: Samples, work: float) -> Samples:
    """The samples without repeats among the first, which are all that is held out or fitted on.

    A held-out copy of a calibration sample would vouch for a result that has learnt it by heart.
    """
    count = int(np.clip(_READ_WORK / (work * samples.fill()), _READ_LEAST, _READ_MOST))
    places: dict[bytes, int] = {}
    for place, index in enumerate(samples.indices[:count]):
        arrays = samples.records[index].feed.values()
        parts = (repr(a.tolist()).encode() if a.dtype.hasobject else a.tobytes() for a in arrays)
        places.setdefault(hashlib.blake2b(b"".join(parts)).digest(), place)
    enough = len(places) >= _LEAST_SAMPLES
    return samples.pick([*places.values(), *range(count, len(samples))]) if enough else samples


def share_out(
    given: Samples | None, held: Samples | None, work: float, seed: int, seconds: float, gated: bool
) -> tuple[Samples | None, Samples, Samples]:
    """The calibration, validation and test splits. A search may take ``seconds``."""
    rng = np.random.default_rng(seed)

    def split(
        samples: Samples, count: int, span: float, fill: float = 1.0
    ) -> tuple[Samples, Samples]:
        if len(samples) < 2:
            raise DataError(
                "There are too few samples to hold some out. Give at least 3, and better a "
                "hundred. Where the model's batch is fixed, each full batch counts as one."
            )
        afforded = max(seconds / span, 1) * _HOLD_OUT_WORK / (work * fill)
        most = int(np.clip(afforded, _HOLD_OUT_LEAST, _HOLD_OUT_MOST))
        count = min(max(count, 1), most)
        return samples.head(count), samples.pick(range(count, len(samples)))

    if given is None:  # Nothing to fit on, but searches must not see the test samples.
        assert held is not None
        shuffled = held.pick(rng.permutation(len(held)))
        return None, *split(shuffled, len(held) // 3, _VALIDATION_SPAN)
    rest = given.pick(rng.permutation(len(given)))
    rest = _distinct(rest, work) if gated else rest
    total = len(rest)
    if held is None:
        held, rest = split(rest, round(TEST_SHARE * total), _TEST_SPAN)
    validation, rest = split(rest, round(VALIDATION_SHARE * total), _VALIDATION_SPAN, rest.fill())
    return rest, validation, held
