"""Measuring latency."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import onnx_ir as ir

from onnxshrink.arrays import Feed
from onnxshrink.graph.io import is_big
from onnxshrink.runtime.session import Session

_ROUNDS = 5


def latencies(
    models: Sequence[ir.Model], feed: Feed, threads: int, seconds: float = 0.4
) -> list[float]:
    """The seconds that each model takes for one run.

    The models take turns, so that a change in the machine's load hits them alike. Each figure is
    the least of the rounds' medians. Big models are loaded and timed one after the other.
    """
    if len(models) > 1 and any(map(is_big, models)):
        return [latencies([model], feed, threads, seconds)[0] for model in models]
    sessions = [Session(model, threads).native for model in models]
    turn = seconds / _ROUNDS / len(sessions)
    best = [float("inf")] * len(sessions)
    for _ in range(_ROUNDS):
        for index, session in enumerate(sessions):
            times: list[float] = []
            end = time.perf_counter() + turn
            while (start := time.perf_counter()) < end or not times:
                session.run(None, feed)
                times.append(time.perf_counter() - start)
            best[index] = min(best[index], statistics.median(times))
    return best
