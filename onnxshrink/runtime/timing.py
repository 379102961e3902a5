"""Measuring latency."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.io.models import is_big
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Feed

_ROUNDS, _SECONDS = 5, 0.4
_SLOWER, _SLOWER_BY = 1.05, 3e-7  # Within this ratio plus these seconds, a change is noise.
_FINE_THREAD_CLOCK = sys.platform != "win32"  # On Windows, thread time ticks every 16 ms.


def latencies(
    models: Sequence[ir.Model], feeds: Sequence[Feed], threads: int, seconds: float = _SECONDS
) -> list[float]:
    """The seconds that each model takes for one run, as the mean over the feeds.

    The models take turns, so that a change in the machine's load hits them alike. Each feed's
    figure is the least of its rounds. Big models are loaded and timed one after the other.
    """
    if len(models) > 1 and any(map(is_big, models)):
        return [latencies([model], feeds, threads, seconds)[0] for model in models]
    sessions = [Session(model, threads) for model in models]
    turn = seconds / _ROUNDS / len(sessions) / len(feeds)
    rounds = [
        [[_median_time(session, feed, turn, threads) for feed in feeds] for session in sessions]
        for _ in range(_ROUNDS)
    ]
    return [float(each) for each in np.min(rounds, axis=0).mean(axis=1)]


def _median_time(session: Session, feed: Feed, seconds: float, threads: int) -> float:
    """The median time of a run. On one thread, time that other processes took is left out."""
    times: list[float] = []
    end, used = time.perf_counter() + seconds, time.thread_time()
    while (start := time.perf_counter()) < end or not times:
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
