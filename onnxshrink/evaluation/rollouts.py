"""Running a model on its own state, as its users do. Errors that one step hides add up there."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxshrink.data.samples import Batch, OnDemand, Samples
from onnxshrink.data.spool import Spool
from onnxshrink.data.text_input import role_of
from onnxshrink.evaluation.conditions import Condition, Run, Step, Steps
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.pairs import row_count
from onnxshrink.evaluation.state import Link
from onnxshrink.runtime.session import RunError
from onnxshrink.utils.arrays import Array, Feed

_LEAST_STEPS, _MOST_STEPS = 100, 400
_JUDGED = 32  # Steps, evenly spread over the later half.
_STACKED, _SINGLE, _LEAST_STREAMS = 16, 6, 2  # Streams that run as one batch, or one by one.
_WORK = 1e11  # Multiplies for all streams, past which they get fewer and shorter.
_PROMPT = 8  # Tokens that a decoder reads at once, ahead of those that it reads one by one.
_TRIED = 3  # Steps that show whether a decoder runs at all.
_NUDGE = 1e-4  # The relative change of the state by which the original's own stability is tried.
_CHAOS = 0.3  # The relative change of the outputs at which a nudged original is no longer itself.
_WARMED = 4096  # Calibration samples that get a state.


@dataclass
class Rollout(Condition):
    links: Sequence[Link]
    #: For each batch of streams, the inputs of each step. The first has the initial state too.
    streams: Sequence[Sequence[Feed] | Spool[Feed]]
    length: int
    #: By how much an error of the state, made anew in each step, has grown at the outputs.
    gain: float = field(default=1.0, init=False)

    def steps(self, run: Run, track: Steps) -> Iterator[Step]:
        judged = set(np.linspace(self.length // 2, self.length - 1, _JUDGED, dtype=int).tolist())
        first = 0
        for index in track(range(len(self.streams))):
            for step, (feed, outputs) in enumerate(self._roll(run, index)):
                given = {k: v for k, v in feed.items() if all(k != x.input for x in self.links)}
                if step in judged:
                    yield Step(Batch(given or feed), first, outputs)
            first += row_count(given or feed)

    def _roll(
        self, run: Run, stream: int, nudge: float = 0.0
    ) -> Iterator[tuple[Feed, dict[str, Any]]]:
        state: Feed = {}
        for given in itertools.islice(self.streams[stream], self.length):
            outputs = run(feed := given | state)
            yield feed, outputs
            state = _next_state(self.links, feed, outputs)
            if nudge:
                state = {k: v * (1 + nudge) if v.dtype.kind == "f" else v for k, v in state.items()}

    def shorten_to_what_holds(self, original: Run) -> None:
        """End before the original fails, as past its last position, or turns chaotic.

        No result could follow the original there, since it does not even follow itself.
        """
        grows = any(link.grows is not None for link in self.links)
        names = [name for metric in self.metrics for name in metric.outputs]
        for stream in range(1 if grows else len(self.streams)):
            nudged = None if grows else self._roll(original, stream, _NUDGE)
            sums, length = np.zeros((2, len(names))), 0
            try:
                for _, outputs in self._roll(original, stream):
                    twin = outputs if nudged is None else next(nudged)[1]
                    sums = 0.9 * sums + np.transpose([_apart(outputs[x], twin[x]) for x in names])
                    gap = float(np.sqrt(sums[0] / sums[1].clip(1e-300)).max(initial=0))
                    if not gap < _CHAOS:
                        length //= 2
                        break
                    length, self.gain = length + 1, max(self.gain, gap / _NUDGE)
            except RunError:
                pass
            self.length = length
        self.name = f"on its own state, for {self.length} steps"


def _apart(first: Any, second: Any) -> tuple[float, float]:
    """The squared distance of two values of an output, and the squared size of the first."""
    if not isinstance(first, np.ndarray) or first.dtype.kind != "f" or first.shape != second.shape:
        return 0.0, 0.0
    usable = ~np.isinf(first) if np.isfinite(first).any() else np.ones(first.shape, bool)
    first, second = first[usable].astype(float), second[usable].astype(float)
    with np.errstate(all="ignore"):
        return float(np.square(first - second).sum()), float(np.square(first).sum())


def _next_state(links: Sequence[Link], feed: Feed, outputs: dict[str, Any]) -> Feed:
    """A merged decoder gives an empty cross-attention cache once it has been given one."""
    return {x.input: outputs[x.output] if outputs[x.output].size else feed[x.input] for x in links}


def rollout(
    metrics: Sequence[Metric], links: Sequence[Link], samples: Samples, work: float, run: Run
) -> Rollout | None:
    """Streams made of the samples in the order of the data. ``work`` is one sample's."""
    samples = replace(samples, indices=sorted(samples.indices), tokens=())
    if any(link.grows is not None for link in links):
        streams: Any = _decoding(links, samples, work, run)
        length = _LEAST_STEPS + 1
    else:
        length = int(np.clip(_WORK / work / _SINGLE, _LEAST_STEPS, _MOST_STEPS))
        streams = _recurrent(links, samples, _stream_count(samples, work * length), length)
    found = Rollout("", metrics, links, streams, length)
    found.shorten_to_what_holds(run)
    return found if found.length > 1 else None


def _stream_count(samples: Samples, work: float) -> int:
    return int(np.clip(_WORK / work, _LEAST_STREAMS, _STACKED if samples.stackable else _SINGLE))


def _recurrent(
    links: Sequence[Link], samples: Samples, count: int, length: int
) -> list[Spool[Feed]]:
    def shapes(batch: Batch) -> list[tuple[int, ...]]:
        return [batch.feed[link.input].shape for link in links]

    usual = shapes(samples.first)
    places = np.array([n for n, batch in enumerate(samples.batched(1)) if shapes(batch) == usual])
    starts = np.arange(count) * len(places) // count
    states = {link.input for link in links}

    def feeds(starts: Array) -> Iterator[Feed]:
        for step in range(length):
            chosen = samples.pick(places[(starts + step) % len(places)])
            feed = chosen.batched(len(starts)).batch(0).feed
            yield {k: v for k, v in feed.items() if not step or k not in states}

    starts = np.unique(starts)
    return [Spool(feeds(each)) for each in ([starts] if samples.stackable else starts[:, None])]


def _decoding(links: Sequence[Link], samples: Samples, work: float, run: Run) -> list[list[Feed]]:
    """Each stream is fed the samples' own tokens, so that both models see the same text."""
    link = next(each for each in links if each.grows is not None)
    states, first = {each.input for each in links}, samples.first.feed
    assert link.grows is not None
    added = run(first)[link.output].shape[link.grows] - first[link.input].shape[link.grows]
    roles = {name: role_of(name) for name in first if name not in states}
    tokens = [
        name
        for name, role in roles.items()
        if role not in ("mask", "positions") and not re.match("encoder", name)
        if first[name].shape[1:2] == (added,)
    ]
    count = min(
        _stream_count(replace(samples, stackable=False), work * _LEAST_STEPS / added), len(samples)
    )
    streams = []
    for start in range(0, len(samples), -(-len(samples) // count)):
        batches = (samples.batched(1).batch(n % len(samples)) for n in itertools.count(start))
        head = next(batches)
        text = _joined_tokens(itertools.chain([head], batches), tokens)
        past = head.feed[link.input].shape[link.grows]
        ends = itertools.accumulate([min(added, _PROMPT), *[1] * _LEAST_STEPS], initial=0)
        streams.append([_step(head.feed, roles, text, past, *x) for x in itertools.pairwise(ends)])
    return streams


def _joined_tokens(batches: Iterator[Batch], names: list[str]) -> Feed:
    """The real tokens of one sample after another, until there are enough."""
    parts: list[Feed] = []
    while names and sum(part[names[0]].shape[1] for part in parts) < _PROMPT + _LEAST_STEPS:
        feed, _, mask = next(batches)
        length = feed[names[0]].shape[1]
        real = np.ones(length, bool) if mask is None else mask[:, -length:].all(axis=0)
        rows = np.arange(len((parts or [feed])[0][names[0]])) % len(feed[names[0]])
        parts.append({name: feed[name][rows][:, real if real.any() else [-1]] for name in names})
    return {name: np.concatenate([part[name] for part in parts], axis=1) for name in names}


def _step(
    first: Feed, roles: dict[str, str | None], text: Feed, past: int, start: int, end: int
) -> Feed:
    """The inputs for some tokens of the text, behind a cache that began with ``past`` entries."""
    feed = {name: array for name, array in first.items() if not start or name in roles}
    for name, role in roles.items():
        array = first[name]
        if name in text:
            feed[name] = np.ascontiguousarray(text[name][:, start:end])
        elif role == "positions" and array.ndim:
            positions = np.arange(past + start, past + end, dtype=array.dtype)
            feed[name] = np.broadcast_to(positions, (*array.shape[:-1], end - start)).copy()
        elif role == "mask" and array.ndim == 2 and not name.startswith("encoder"):
            feed[name] = np.ones((len(array), past + end), array.dtype)
        elif role == "mask" and array.ndim > 2 and not name.startswith("encoder"):
            feed[name] = _causal_like(array, past + start, past + end)
        elif role == "switch" and start:
            feed[name] = np.ones_like(array)
    return feed


def _causal_like(mask: Array, start: int, end: int) -> Array:
    """A ``(..., queries, keys)`` mask for these positions, in the values that ``mask`` uses."""
    open_ = mask[..., -1, -1].flat[0]
    others = mask[mask != open_]
    closed = (
        others[0] if others.size else -1e4 if mask.dtype.kind == "f" and not open_ else not open_
    )
    causal = np.where(np.tri(end - start, end, start, dtype=bool), open_, closed)
    return np.broadcast_to(causal, (*mask.shape[:-2], *causal.shape)).astype(mask.dtype, order="C")


def reads_back(links: Sequence[Link], samples: Samples, run: Run) -> bool:
    """Whether the original takes the steps that are made up for it, on its own KV cache."""
    try:
        streams = _decoding(links, replace(samples.head(1), tokens=()), 1.0, run)
        return len(list(Rollout("", (), links, streams, _TRIED)._roll(run, 0))) == _TRIED
    except RunError:
        return False


def with_states(samples: Samples, links: Sequence[Link], run: Run) -> Samples:
    """Samples that all start from one state get those that the original reaches from there.

    Otherwise ranges and fits would see none of the states that the model meets in service.
    """
    links = [link for link in links if link.grows is None]
    first = samples.first.feed
    glance = (batch.feed for batch in samples.head(8).batched(1))
    if not links or any(
        not np.array_equal(x[k.input], first[k.input]) for x in glance for k in links
    ):
        return samples
    states: Spool[Feed] = Spool()
    places, state, records = {}, dict[str, Array](), samples.records
    for count, index in enumerate(sorted(samples.indices[:_WARMED])):
        feed = records[index].feed
        fits = all(a.shape == feed[k].shape and np.isfinite(a).all() for k, a in state.items())
        state = state if fits and count % _LEAST_STEPS else {}
        places[index] = len(states)
        states.append(state)
        state = _next_state(links, feed | state, run(feed | state))

    def record(index: int) -> Batch:
        batch = records[index]
        return batch._replace(feed=batch.feed | states[places[index]]) if index in places else batch

    return replace(samples, records=OnDemand(record))
