"""Finding out by experiment what a model allows of its samples.

Names and declared shapes only hint at which axis is the batch, and at what a mask means. A wrong
guess would blind the quality gate, so each is tried on the original before it is relied on.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxshrink.data.padding import Padding, mask_names, without_padding
from onnxshrink.data.records import taken_apart
from onnxshrink.data.samples import OnDemand, Samples
from onnxshrink.runtime.labels import with_labels
from onnxshrink.runtime.session import RunError, Session, as_array
from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import DataError

_SEARCHED = 256  # Samples in which a padded one is looked for.
_TOLERANCE = 1e-2
_GAP_BATCH = 1 << 16  # The input entries per batch, in the search for NaN and infinities.


def try_out(samples: Samples, session: Session, whole: bool = False) -> Samples:
    """The samples with batching, a padding mask and trimming, as far as each proves to hold.

    With ``whole``, the rows of each feed stay together.
    """
    samples = _with_batches(samples, session, whole)
    _check_gaps(samples, session)
    samples = with_labels(samples, session)
    for place in range(min(len(samples), _SEARCHED)):
        feed = samples.pick([place]).first.feed
        if names := [name for name in mask_names(feed) if np.ptp(feed[name].astype(np.int8))]:
            padding = samples.padding or _padding(feed, names[0], session)
            samples = replace(samples, padding=padding)
            return _with_trimming(samples, place, session)
    return samples


def _check_gaps(samples: Samples, session: Session) -> None:
    """Refuse NaN and infinities in the data, but only if the model passes them to its outputs."""
    first = samples.first.feed
    floats = [name for name, array in first.items() if array.dtype.kind == "f"]
    if not floats or isinstance(samples.records, OnDemand):  # Images and text are finite.
        return
    for feed, _, _ in samples.batched(_GAP_BATCH // max(sum(a.size for a in first.values()), 1)):
        # A mask of zeros and minus infinity has no gaps.
        suspects = (name for name in floats if not np.isfinite(feed[name]).all())
        gapped = [name for name in suspects if np.nan_to_num(feed[name], nan=1, neginf=0).any()]
        if not (gapped and _not_finite(session, feed)):
            continue
        filled = feed | {name: np.nan_to_num(feed[name], posinf=0, neginf=0) for name in gapped}
        anyway = _not_finite(session, filled)
        for name in gapped:
            if _not_finite(session, filled | {name: feed[name]}) > anyway:
                raise DataError(
                    f"The data has NaN or infinite values in {name!r}, and the model passes them "
                    "on to its outputs. Remove or repair those samples."
                )


def _not_finite(session: Session, feed: Feed) -> int:
    """How many entries of the outputs are NaN or infinite."""
    try:
        outputs = map(as_array, session.run(feed).values())
    except RunError:  # Whoever next runs this feed names that fault.
        return 0
    return sum(int((~np.isfinite(a)).sum()) for a in outputs if a.dtype.kind == "f")


def _outputs(session: Session, feed: Feed) -> list[Array] | None:
    try:
        found: dict[str, Any] = session.run(feed)
    except RunError:
        return None
    return [a for a in found.values() if isinstance(a, np.ndarray) and a.dtype.kind in "fiub"]


def _close(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    usable = np.isfinite(a)
    size = np.median(np.abs(a[usable])) + a[usable].std() * 1e-3 if usable.any() else 0
    return bool(np.allclose(a, b, _TOLERANCE, _TOLERANCE * size, equal_nan=True))


def _with_batches(samples: Samples, session: Session, whole: bool) -> Samples:
    """Allow batching, and split feeds into rows, if a row's outputs are the same in a batch."""
    singles = samples if samples.stackable else taken_apart(samples)
    if singles is None:
        return samples
    two = singles.head(2)
    joined = _outputs(session, two.batched(2).batch(0).feed)
    alone = [_outputs(session, batch.feed) or [] for batch in two]
    if joined and all(alone):
        parts = zip(joined, *alone, strict=True)
        if all(_close(both, _join(each, both)) for both, *each in parts):
            return replace(samples, stackable=True) if whole else singles
    return replace(samples, stackable=False)


def _join(parts: list[Array], like: Array) -> Array:
    """Concatenate outputs along their batch axis, which for a recurrent state is the second."""
    pairs = enumerate(zip(parts[0].shape, like.shape, strict=False))
    axis = next((axis for axis, (one, whole) in pairs if one != whole), None)
    if axis is None or len({part.shape for part in parts}) > 1:
        return parts[0]
    return np.concatenate(parts, axis)


def _padding(feed: Feed, name: str, session: Session) -> Padding | None:
    """Find which value of a mask marks padding: there, tokens can change and affect no other."""
    before = _outputs(session, feed) or []
    tokens = [n for n, a in feed.items() if n != name and a.shape[:2] == feed[name].shape]
    possible: list[Padding] = []
    for padding in (Padding(name, True), Padding(name, False)) if tokens else ():
        real = padding.mask(feed)
        changed = {n: feed[n].copy() for n in tokens}
        for array in changed.values():
            array[~real] = np.resize(array[real][::-1], array[~real].shape)
        after = _outputs(session, feed | changed) or []
        if not after or any(a.shape != b.shape for a, b in zip(before, after, strict=True)):
            continue
        if all(map(_close, before, after, strict=False)):
            return padding
        pairs = zip(before, after, strict=True)
        if all(_close(without_padding(a, real), without_padding(b, real)) for a, b in pairs):
            possible.append(padding)
    # Where positions do not affect each other, either reading passes, and only convention is left.
    return possible[0] if len(possible) == 1 or (possible and name == "attention_mask") else None


def _with_trimming(samples: Samples, place: int, session: Session) -> Samples:
    if samples.padding is None:
        return samples
    feed = samples.pick([place]).first.feed
    shape = feed[samples.padding.name].shape
    trimmed = replace(samples, tokens=tuple(n for n, a in feed.items() if a.shape[:2] == shape))
    return trimmed if allows_trimming(trimmed, session) else samples


def allows_trimming(samples: Samples, session: Session) -> bool:
    """Whether the shortest sample, of which most is cut, gives the same outputs trimmed."""
    shortest = samples.sorted_by_length().head(1)
    feed, cut = shortest.first.feed, shortest.batch(0).feed
    whole, short = _outputs(session, feed), _outputs(session, cut)
    if whole is None or short is None or all(cut[n].shape == feed[n].shape for n in feed):
        return False
    pairs = zip(whole, short, strict=True)
    return all(a.ndim == b.ndim and _close(a[tuple(map(slice, b.shape))], b) for a, b in pairs)
