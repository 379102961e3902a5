"""Time several models in interleaved rounds, so that a drifting machine affects all alike."""

import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import onnxruntime as ort

from benchmarks.samples import take
from benchmarks.session import open_session
from models.workload import Arrays

MIN_ROUNDS = 3
TURN_SECONDS, TURN_FEEDS = 0.05, 32
SETTLE_SECONDS = 0.05


class Setting(NamedTuple):
    batch: int
    threads: int


HEADLINE = Setting(batch=1, threads=1)

#: Each model's seconds for each feed.
Timings = dict[Path, list[float]]


def time_models(
    models: list[Path], inputs: Arrays, setting: Setting, seconds: float
) -> dict[Path, float]:
    """Each model's median seconds per call on one batch of the inputs."""
    timings = time_feeds(models, [take(inputs, setting.batch)], setting, seconds)
    return {model: only for model, (only,) in timings.items()}


def time_feeds(
    models: list[Path], feeds: list[Arrays], setting: Setting, seconds: float
) -> Timings:
    """A feed's time is its median over the rounds that fit in `seconds`.

    In its turn a model runs several feeds, so that its weights are as warm as in service.
    """
    sessions = {model: open_session(model, setting.threads) for model in models}
    turns: dict[Path, list[list[float]]] = {model: [[] for _ in feeds] for model in models}
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for start in range(0, len(feeds), TURN_FEEDS):
            for model, session in sessions.items():
                found = _turn(session, feeds[start : start + TURN_FEEDS], setting)
                for own, each in zip(turns[model][start:], found, strict=False):
                    own.append(each)
        rounds += 1
    return {model: [median(own) for own in turns[model]] for model in models}


def _turn(session: ort.InferenceSession, feeds: list[Arrays], setting: Setting) -> list[float]:
    if setting.threads > 1:
        time.sleep(SETTLE_SECONDS)  # The previous session's workers spin for a while.
    clock = time.perf_counter if setting.threads > 1 else time.thread_time
    session.run(None, feeds[0])
    calls: list[list[float]] = [[] for _ in feeds]
    deadline = time.perf_counter() + TURN_SECONDS
    while not calls[0] or time.perf_counter() < deadline:
        for own, feed in zip(calls, feeds, strict=True):
            start = clock()
            session.run(None, feed)
            own.append(clock() - start)
    return [median(own) for own in calls]
