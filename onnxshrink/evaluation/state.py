"""Finding the outputs that callers feed back as inputs: recurrent state, and KV caches."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import Input
from onnxshrink.data.text_input import role_of
from onnxshrink.utils.arrays import Array, Feed

#: Words that tell the old state from the new, and nothing else.
_WHEN = r"past|present|key_values|new|next|prev(ious)?|old|init(ial)?|final|last|updated|cur(rent)?"
_WHERE = r"in(put)?s?|out(put)?s?"
_STATE = r"state|cache|hidden|memory|mems?\b|past|carry|^[hc](_?\d+|x)?$"
_CHAINED, _SEARCHED = 16, 256  # Samples whose outputs are looked for, and among whose inputs.


class Link(NamedTuple):
    """An output that is the next step's value of an input."""

    input: str
    output: str
    grows: int | None  #: The axis along which it gets longer, as a KV cache does.
    #: Whether names or the samples show it. Otherwise only its shape does.
    certain: bool


def find_links(
    inputs: list[Input], samples: Samples, run: Callable[[Feed], dict[str, Any]]
) -> tuple[Link, ...]:
    """The outputs that are fed back as inputs. ``run`` runs the original."""
    feed = samples.first.feed
    outputs = {name: a for name, a in run(feed).items() if isinstance(a, np.ndarray)}
    open_ = [
        link
        for spec in inputs
        for name, array in outputs.items()
        if spec.name in feed and (link := _fitting(spec, feed[spec.name], name, array))
    ]
    links: list[Link] = []

    def take(candidates: Iterable[Link]) -> None:
        for link in candidates:
            if link in open_:
                links.append(link)
                open_[:] = [x for x in open_ if x.input != link.input and x.output != link.output]

    if len(feed) > 1:  # With one input, equal stems only say that it is a filter.
        take([link for link in open_ if _stem(link.input) == _stem(link.output) != ""])
    if open_ and not samples.synthetic:
        take(_chained(list(open_), samples, run))
    certain = len(links)
    take([link for link in open_ if re.search(_STATE, link.input.lower()) and len(feed) > 1])
    # By shape alone, one input must be left to drive the model. Without an output left to be its
    # answer, it must look like a recurrent cell: filters of images and sound fit by shape too.
    signals = sum(x.dtype.kind == "f" or role_of(name) == "ids" for name, x in feed.items())
    cells = {x.name for x in inputs if signals > 1 and _is_small_and_fixed(x)}
    for link in reversed([x for x in open_ if x.grows is None and feed[x.input].dtype.kind == "f"]):
        answers = len(outputs) - len(links) > 1 or link.input in cells
        driven = len(feed) - len(links) > 1
        if driven and answers and _alike(feed[link.input], outputs[link.output]):
            take([link])
    return tuple(link._replace(certain=place < certain) for place, link in enumerate(links))


def _is_small_and_fixed(spec: Input) -> bool:
    """Whether the input is a vector or a matrix of one size for each sample."""
    return 0 < len(dims := spec.dims or ()) < 4 and all(isinstance(x, int) for x in dims[1:])


def _fitting(spec: Input, given: Array, name: str, made: Array) -> Link | None:
    if made.dtype != given.dtype or made.ndim != given.ndim or not spec.fits(made.shape):
        return None
    axes = [axis for axis in range(made.ndim) if made.shape[axis] != given.shape[axis]]
    if not axes:
        return (
            None if np.array_equal(made, given) and made.size else Link(spec.name, name, None, True)
        )
    longer = len(axes) == 1 and made.shape[axes[0]] > given.shape[axes[0]]
    return Link(spec.name, name, axes[0], True) if longer else None


def _stem(name: str) -> str:
    """``past_key_values.0.key`` and ``present.0.key`` have one stem, as ``h0`` and ``hn`` do."""
    name = re.sub(r"(?<=[a-z])N$|:0$|_t([mp]?1)?$", "", name).lower()
    name = re.sub(rf"(?<![a-z])({_WHEN}|{_WHERE})(?![a-z])", "", name)
    return re.sub(r"^([hc])[0n]$", r"\1", re.sub(r"[^a-z\d]", "", name))


def _chained(
    links: list[Link], samples: Samples, run: Callable[[Feed], dict[str, Any]]
) -> list[Link]:
    """The links whose output for one sample is the input of another."""
    links = [link for link in links if samples.first.feed[link.input].dtype.kind == "f"]
    runs = (run(batch.feed) for batch in samples.head(_CHAINED if links else 0))
    made = [{link.output: outputs[link.output] for link in links} for outputs in runs]
    found = []
    for place, (feed, _, _) in enumerate(samples.head(_SEARCHED if links else 0)):
        for link in links:
            given = feed[link.input]
            others = (outputs[link.output] for n, outputs in enumerate(made) if n != place)
            near = 1e-3 * np.ptp(given) if given.size else 0
            if near and any(_equal(given, each, near) for each in others):
                found.append(link)
    return found


def _equal(given: Array, made: Array, near: float) -> bool:
    if given.shape != made.shape or abs(given.flat[0] - made.flat[0]) >= near:
        return False
    return bool(np.abs(given - made).max() < near)


def _alike(given: Array, made: Array) -> bool:
    """A state starts as zeros, or has about the spread of the next one."""
    alike = not given.any() or 0.5 * given.std() < made.std() < 2 * given.std()
    return made.size > 1 and bool(alike)
