"""Four-bit weights, and `auto`, on a decoder: `python -m benchmarks.decoder --data FOLDER`.

Perplexity is over windows of WikiText-2's test split. Speed is that of generating one token after a
window, on one thread.
"""

import math
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

from benchmarks.alone import results
from benchmarks.latency import HEADLINE, time_models
from benchmarks.runs import Ours, Peer
from benchmarks.samples import single_feeds
from benchmarks.session import open_session
from models.workload import Arrays, load_inputs

NAME = "decoder"
RUNS = (
    Peer("ort-4bit", (NAME,), None),
    Ours("ours-4bit", (NAME,), "quant:bits=4", 96, "--metric perplexity --max-drop off"),
    Ours("ours-auto", (NAME,), "auto", 96),
)


def perplexity(model: Path, windows: Arrays) -> float:
    session, losses = open_session(model, threads=1), []
    for feed in single_feeds(windows):
        logits, tokens = session.run(["logits"], feed)[0][0, :-1], feed["input_ids"][0, 1:]
        losses.append(logsumexp(logits, axis=1) - logits[np.arange(len(tokens)), tokens])
    return math.exp(np.mean(losses))


def next_step(model: Path, windows: Arrays) -> Arrays:
    """The feed for one more token, with a window in the cache."""
    feed = single_feeds(windows)[0]
    logits, *cache = open_session(model, threads=1).run(None, feed)
    return dict(zip(feed, [logits[:, -1:].argmax(axis=2), *cache], strict=True))


def main() -> None:
    workload, models = results(RUNS, __doc__)
    test = load_inputs(workload.test)
    scores = {label: perplexity(model, test) for label, model in models.items()}
    seconds = time_models([*models.values()], next_step(workload.model, test), HEADLINE, 8)
    print("| Run | MB | Perplexity | Increase | Tokens per second |\n|---|---:|---:|---:|---:|")
    for label, model in models.items():
        more = 100 * (scores[label] / scores["float"] - 1)
        size, rate = model.stat().st_size / 1e6, 1 / seconds[model]
        print(f"| {label} | {size:.1f} | {scores[label]:.2f} | {more:.1f}% | {rate:.0f} |")


if __name__ == "__main__":
    main()
