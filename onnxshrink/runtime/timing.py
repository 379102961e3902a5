"""Measuring latency."""

import math
import statistics
import sys
import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import is_op
from onnxshrink.io.models import is_big
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Array, Feed

_ROUNDS, _SECONDS = 5, 0.4
_FEW_FEEDS, _ROUNDS_ON_MANY = 8, 2
_WARM = 5e-3  # A quicker run is repeated, since the first may find its weights out of the cache.
_SLOWER, _SLOWER_BY = 1.05, 3e-7  # Within this ratio plus these seconds, a change is noise.
_FINE_THREAD_CLOCK = sys.platform != "win32"  # On Windows, thread time ticks every 16 ms.


def branches(model: ir.Model) -> bool:
    """Whether the model's time may depend on the values of its inputs, beside their shapes."""
    return any(is_op(node, "If") for node in model.graph)


def latencies(
    models: Sequence[ir.Model], feeds: Sequence[Feed], threads: int, seconds: float = _SECONDS
) -> list[float]:
    """The seconds that each model takes for one run, as the mean over the feeds."""
    return [float(each.mean()) for each in times_by_feed(models, feeds, threads, seconds)]


def times_by_feed(
    models: Sequence[ir.Model], feeds: Sequence[Feed], threads: int, seconds: float = _SECONDS
) -> list[Array]:
    """The seconds that each model takes for each feed: the least of several rounds.

    The models take turns, so that a change in the machine's load hits them alike. Big models are
    loaded and timed one after the other.
    """
    if len(models) > 1 and any(map(is_big, models)):
        return [times_by_feed([model], feeds, threads, seconds)[0] for model in models]
    shapes = [
        [(x.shape, x.dtype.kind in "biu" and np.count_nonzero(x)) for x in feed.values()]
        for feed in feeds
    ]
    # A model that does not branch is timed on only the first feed of each shape and padding.
    alike = [range(len(feeds)) if branches(x) else list(map(shapes.index, shapes)) for x in models]
    sessions = [Session(model, threads) for model in models]
    rounds = _ROUNDS if len(feeds) <= _FEW_FEEDS else _ROUNDS_ON_MANY
    least = np.full((len(models), len(feeds)), np.inf)
    for _ in range(rounds):
        for session, own, found in zip(sessions, alike, least, strict=True):
            turn = seconds / rounds / len(models) / len(set(own))
            for at in set(own):
                found[at] = min(found[at], _median_time(session, feeds[at], turn, threads))
    return [found[list(own)] for own, found in zip(alike, least, strict=True)]


def _median_time(session: Session, feed: Feed, seconds: float, threads: int) -> float:
    """The median time of a run. On one thread, time that other processes took is left out."""
    times: list[float] = []
    end, used = time.perf_counter() + seconds, time.thread_time()
    while (start := time.perf_counter()) < end or (sum(times) < _WARM and len(times) < 3):
        session.native.run(None, feed)
        times.append(time.perf_counter() - start)
    own = (time.thread_time() - used) / len(times)
    return min(statistics.median(times), own if threads == 1 and _FINE_THREAD_CLOCK else math.inf)


def is_slower(before: float, after: float) -> bool:
    """Whether ``after`` exceeds ``before`` by more than the noise of timing."""
    return after > _SLOWER * before + _SLOWER_BY


def side_by_side(
    old: ir.Model, new: ir.Model, feeds: Sequence[Feed], threads: int
) -> tuple[float, float]:
    """Both latencies. A new model that seems slower is timed again, for longer."""
    before, after = latencies([old, new], feeds, threads, _SECONDS)
    if is_slower(before, after):
        before, after = latencies([old, new], feeds, threads, 3 * _SECONDS)
    return before, after
