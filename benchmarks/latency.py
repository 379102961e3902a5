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
TURN_SECONDS = 0.05
SETTLE_SECONDS = 0.05


class Setting(NamedTuple):
    batch: int
    threads: int


HEADLINE = Setting(batch=1, threads=1)
SETTINGS = (HEADLINE, Setting(1, 2), Setting(32, 1), Setting(32, 2))

Timings = dict[Path, float]


def time_models(models: list[Path], inputs: Arrays, setting: Setting, seconds: float) -> Timings:
    """Each model's median seconds per call, over the rounds that fit in `seconds`."""
    feed = take(inputs, setting.batch)
    sessions = {model: open_session(model, setting.threads) for model in models}
    for session in sessions.values():
        session.run(None, feed)
    rounds: list[Timings] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append({model: _turn(session, feed, setting) for model, session in sessions.items()})
    return {model: median(timings[model] for timings in rounds) for model in models}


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
