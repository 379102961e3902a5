"""Finding the outputs that callers feed back as inputs: recurrent state, and KV caches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from onnxshrink.arrays import Array, Feed
from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import Input

#: Words that tell the old state from the new, and nothing else.
_WHEN = r"past|present|key_values|new|next|prev(ious)?|old|init(ial)?|final|last|updated|cur(rent)?"
_WHERE = r"in(put)?s?|out(put)?s?"
_STATE = r"state|cache|hidden|memory|mems?\b|past|carry|^[hc](_?\d+|x)?$"
_CHAINED, _SEARCHED = 3, 256  # Samples whose outputs are looked for, and among whose inputs.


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
    """``run`` runs the original."""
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
    # By shape alone, one input must be left to drive the model and one output to be its answer.
    for link in reversed([x for x in open_ if x.grows is None and feed[x.input].dtype.kind == "f"]):
        spare = min(len(feed), len(outputs)) - len(links) > 1
        if spare and _alike(feed[link.input], outputs[link.output]):
            take(
                [next(x for x in reversed(open_) if x.input == link.input)] if link in open_ else []
            )
    return tuple(link._replace(certain=place < certain) for place, link in enumerate(links))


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
    name = re.sub(r"(?<=[a-z])N$|:0$", "", name).lower()
    name = re.sub(rf"(?<![a-z])({_WHEN}|{_WHERE})(?![a-z])", "", name)
    return re.sub(r"^([hc])[0n]$", r"\1", re.sub(r"[^a-z\d]", "", name))


def _chained(
    links: list[Link], samples: Samples, run: Callable[[Feed], dict[str, Any]]
) -> list[Link]:
    """The links whose output for one sample is the input of a later one."""
    links = [link for link in links if samples.first.feed[link.input].dtype.kind == "f"]
    made = [run(batch.feed) for batch in samples.head(_CHAINED)] if links else []
    found = []
    for place, (feed, _, _) in enumerate(samples.head(_SEARCHED if links else 0)):
        for link in links:
            given = feed[link.input]
            earlier = (outputs[link.output] for outputs in made[:place])
            if given.size and np.ptp(given) and any(_equal(given, each) for each in earlier):
                found.append(link)
    return found


def _equal(given: Array, made: Array) -> bool:
    return given.shape == made.shape and bool(np.abs(given - made).max() < 1e-3 * np.ptp(given))


def _alike(given: Array, made: Array) -> bool:
    """A state starts as zeros, or has about the spread of the next one."""
    return made.size > 1 and (not given.any() or 0.5 * given.std() < made.std() < 2 * given.std())
