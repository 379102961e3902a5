"""Measuring latency."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Sequence

import onnx_ir as ir

from onnxshrink.arrays import Feed
from onnxshrink.graph.io import is_big
from onnxshrink.runtime.session import Session

_ROUNDS = 5
_FINE_THREAD_CLOCK = sys.platform != "win32"  # There it ticks every 16 ms.


def latencies(
    models: Sequence[ir.Model], feed: Feed, threads: int, seconds: float = 0.4
) -> list[float]:
    """The seconds that each model takes for one run.

    The models take turns, so that a change in the machine's load hits them alike. Each figure is
    the least of the rounds' medians. On one thread, time that went to other processes is left
    out. Big models are loaded and timed one after the other.
    """
    if len(models) > 1 and any(map(is_big, models)):
        return [latencies([model], feed, threads, seconds)[0] for model in models]
    sessions = [Session(model, threads).native for model in models]
    turn = seconds / _ROUNDS / len(sessions)
    best = [float("inf")] * len(sessions)
    for _ in range(_ROUNDS):
        for index, session in enumerate(sessions):
            times: list[float] = []
            end, used = time.perf_counter() + turn, time.thread_time()
            while (start := time.perf_counter()) < end or not times:
                session.run(None, feed)
                times.append(time.perf_counter() - start)
            best[index] = min(best[index], statistics.median(times))
            if threads == 1 and _FINE_THREAD_CLOCK:
                best[index] = min(best[index], (time.thread_time() - used) / len(times))
    return best
