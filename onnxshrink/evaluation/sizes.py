"""Shorter and longer, smaller and larger inputs, cut from the samples or pieced together of them.

Static ranges and fits see only the sizes of the samples, but a free axis promises every size.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import Input
from onnxshrink.data.spool import Spool
from onnxshrink.data.text_input import role_of
from onnxshrink.evaluation.conditions import OnDerivedInputs, Run
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.splits import spread
from onnxshrink.runtime.session import RunError, as_array
from onnxshrink.utils.arrays import Array, Feed, Shapes

#: For each input, its axes that change size together: one for a sequence, more for an image.
type Axes = dict[str, tuple[int, ...]]

#: The factors to try on the usual size, down and up. The first that the original takes counts.
_SEQUENCE, _IMAGE = ((1 / 4, 1 / 2), (4, 2, 1.5)), ((1 / 2, 3 / 4), (1.5, 2, 1.25))
_STRIDE = 32  # Sides that are multiples of this stay so, since skip connections need it.
_CHANNELS = 4  # An image's free axis of at most this size holds its channels.
_SHORTEST_TEXT = 4  # Tokens, two of which may only open and close it.
_MOST_FAMILIES = 3
_GLANCE = 256
_WORK, _LEAST, _MOST = 1e11, 6, 256  # Multiplies for one size, and its samples.


def free_axes(inputs: Sequence[Input], samples: Samples) -> tuple[Axes, ...]:
    """Axes belong together if they have one name or one size, or are the sides of an image."""
    feed, sets = samples.first.feed, DisjointSet()
    for spec in (each for each in inputs if each.name in feed):
        shape = feed[spec.name].shape
        dims = spec.dims or ("?",) * len(shape)
        names = {axis: dim.lower() for axis, dim in enumerate(dims) if isinstance(dim, str)}
        free = [axis for axis, name in names.items() if "batch" not in name]
        # Axis 0 may be a length too, as in time-major sequences and sets of points.
        free = [x for x in free if x or not (samples.stackable or shape[0] == 1)]
        if len(shape) > 3 or spec.dims is None:
            free = [x for x in free if shape[x] > _CHANNELS]
        sides = [x for x in free if x and len(shape) > 3]
        for axis in (x for x in free if shape[x]):
            twins: list[object] = [(spec.name, axis), shape[axis]]
            twins += [] if dims[axis] == "?" else [dims[axis]]
            twins += [(spec.name, sides[0])] if axis in sides else []
            for twin in twins:
                sets.add(twin)
                sets.merge(twin, (spec.name, axis))
    families = []
    for members in sets.subsets():
        pairs = sorted(member for member in members if isinstance(member, tuple))
        by_input = itertools.groupby(pairs, lambda pair: pair[0])
        families.append({name: tuple(axis for _, axis in own) for name, own in by_input})
    return tuple(sorted(families, key=str)[:_MOST_FAMILIES])


def other_sizes(
    metrics: Sequence[Metric], axes: Axes, samples: Samples, stated: Shapes, work: float, run: Run
) -> Iterator[OnDerivedInputs]:
    """The sizes outside those of the samples at which the original works.

    Where ``--input-shape`` has ``stated`` a size, that is the only other one.
    """
    lead = max(axes, key=lambda name: (len(axes[name]), role_of(name) == "ids"))
    batches = [
        _unpadded(batch, axes) for batch in spread(replace(samples, tokens=()), _GLANCE).batched(1)
    ]
    sizes = np.array([[feed[lead].shape[axis] for axis in axes[lead]] for feed in batches])
    volumes = sizes.prod(axis=1)
    usual = sizes[np.argsort(volumes)[len(sizes) // 2]]
    low, high = np.percentile(volumes, [10, 90])
    if (named := next((name for name in axes if name in stated), None)) is not None:
        tries = [[np.resize([stated[named][axis] for axis in axes[named]], len(usual))]]
    else:
        least = _SHORTEST_TEXT if role_of(lead) == "ids" else 1
        factors = _IMAGE if len(usual) > 1 else _SEQUENCE
        tries = [[_scaled(usual, x).clip(least) for x in each] for each in factors]
    whole = np.prod([samples.first.feed[lead].shape[axis] for axis in axes[lead]])
    for size in (next((x for x in each if _works(batches, axes, x, run)), None) for each in tries):
        if size is not None and not low <= size.prod() <= high:
            afforded = int(np.clip(_WORK * whole / (work * size.prod()), _LEAST, _MOST))
            starts = np.linspace(0, len(batches) - 1, min(len(batches), afforded), dtype=int)
            records = Spool(Batch(_resized(batches, start, axes, size)) for start in starts)
            derived = Samples(records, range(len(records)), samples.stackable)
            name = f"with {lead} at {'x'.join(map(str, size))}"
            yield OnDerivedInputs(name, metrics, derived.batched(samples.batch_size))


def _scaled(usual: Array, factor: float) -> Array:
    step = (
        _STRIDE if len(usual) > 1 and not (usual % _STRIDE).any() and usual.min() > _STRIDE else 1
    )
    sizes: Array = np.rint(usual * factor / step).clip(1).astype(int) * step
    return sizes


def _works(feeds: list[Feed], axes: Axes, size: Array, run: Run) -> bool:
    try:
        outputs = map(as_array, run(_resized(feeds, 0, axes, size)).values())
    except RunError, ValueError:  # The latter for samples that cannot be joined.
        return False
    return not any(each.dtype.kind == "f" and np.isnan(each).any() for each in outputs)


def _unpadded(batch: Batch, axes: Axes) -> Feed:
    feed, _, mask = batch
    if mask is None or not (real := np.asarray(mask.all(axis=0))).any():
        return feed
    padded = (
        name for name, own in axes.items() if own == (1,) and feed[name].shape[1] == len(real)
    )
    return feed | {name: feed[name][:, real] for name in padded}


def _resized(feeds: list[Feed], start: int, axes: Axes, size: Array) -> Feed:
    """One feed at another size. A larger one goes on with the feeds that follow it."""
    feed = dict(feeds[start])
    ids = next((name for name in axes if role_of(name) == "ids" and axes[name] == (1,)), None)
    # Special tokens that open and close every text stay at the ends, and nowhere else.
    framed = ids is not None and size[0] > 2 and all(x[ids].shape[1] > 2 for x in feeds)
    framed = framed and len({(x[ids or ""][0, 0], x[ids or ""][0, -1]) for x in feeds}) == 1
    for name, own in axes.items():
        order = (feeds[(start + n) % len(feeds)][name] for n in itertools.count())
        rest = np.delete(feed[name].shape, own)
        pieces = (x for x in order if np.array_equal(np.delete(x.shape, own), rest))
        if role_of(name) == "positions" and len(own) == 1:
            shape = (*feed[name].shape[:-1], size[0])
            feed[name] = np.broadcast_to(np.arange(size[0], dtype=feed[name].dtype), shape).copy()
        elif framed and own == (1,):
            inner = _tiled((x[:, 1:-1] for x in pieces), own, size - 2)
            feed[name] = np.concatenate([feed[name][:, :1], inner, feed[name][:, -1:]], axis=1)
        else:
            feed[name] = _tiled(pieces, own, size[-len(own) :])
    old = feeds[start][name].shape[own[0]]
    for name, array in feed.items():  # An input that states the length follows it.
        if array.dtype.kind in "iu" and array.ndim < 2 and name not in axes and array.size:
            states = "len" in name.lower() or (old > 1 and (array == old).all())
            feed[name] = np.full_like(array, size[0]) if states else array
    return feed


def _tiled(pieces: Iterator[Array], axes: tuple[int, ...], size: Array) -> Array:
    """As many pieces side by side as fill the size. An image is cut about its centre."""
    if not axes:
        return next(pieces)
    parts: list[Array] = []
    while sum(part.shape[axes[0]] for part in parts) < size[0]:
        parts.append(_tiled(pieces, axes[1:], size[1:]))
        if not parts[-1].shape[axes[0]]:
            raise ValueError("An empty sample fills nothing.")
    shortest = [min(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    cuts = tuple(slice(None if axis == axes[0] else n) for axis, n in enumerate(shortest))
    joined = np.concatenate([part[cuts] for part in parts], axes[0])
    start = (joined.shape[axes[0]] - size[0]) // 2 if len(parts) == 1 and joined.ndim > 3 else 0
    return joined.take(np.arange(start, start + size[0]), axes[0])
