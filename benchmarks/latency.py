"""Time several models in interleaved rounds, so that a drifting machine affects all alike."""

import time
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import onnxruntime as ort

from benchmarks.samples import take
from benchmarks.session import open_session
from models.workload import Arrays

MIN_ROUNDS = 3
TURN_SECONDS = 0.05
SETTLE_SECONDS = 0.05


class Setting(NamedTuple):
    batch: int
    threads: int


HEADLINE = Setting(batch=1, threads=1)
SETTINGS = (HEADLINE, Setting(1, 2), Setting(32, 1), Setting(32, 2))

Timings = dict[Path, float]


def time_models(models: list[Path], inputs: Arrays, setting: Setting, seconds: float) -> Timings:
    """Each model's median seconds per call on one batch of the inputs."""
    return time_feeds(models, [take(inputs, setting.batch)], setting, seconds)


def time_feeds(
    models: list[Path], feeds: list[Arrays], setting: Setting, seconds: float
) -> Timings:
    """Each model's mean seconds per feed.

    A feed's time is its median over the rounds that fit in `seconds`.
    """
    sessions = {model: open_session(model, setting.threads) for model in models}
    for session in sessions.values():
        session.run(None, feeds[0])
    turns: dict[Path, list[list[float]]] = {model: [[] for _ in feeds] for model in models}
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for index, feed in enumerate(feeds):
            for model, session in sessions.items():
                turns[model][index].append(_turn(session, feed, setting))
        rounds += 1
    return {model: fmean(map(median, turns[model])) for model in models}


def _turn(session: ort.InferenceSession, feed: Arrays, setting: Setting) -> float:
    if setting.threads > 1:
        time.sleep(SETTLE_SECONDS)  # The previous session's workers spin for a while.
    calls: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while not calls or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(None, feed)
        calls.append(time.perf_counter() - start)
    return median(calls)
