"""Four-bit weights on a decoder: `python -m benchmarks.decoder --data FOLDER`.

Perplexity is over windows of WikiText-2's test split. Speed is that of generating one token after a
window, on one thread.
"""

import argparse
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

from benchmarks.cost import measure
from benchmarks.latency import HEADLINE, time_models
from benchmarks.runs import Ours, Peer
from benchmarks.samples import single_feeds
from benchmarks.session import open_session
from models.workload import Arrays, Workload, load_inputs

NAME = "decoder"
RUNS = (
    Peer("ort-4bit", (NAME,), None),
    Ours("ours-4bit", (NAME,), "quant:bits=4", 96, "--metric perplexity --max-drop off"),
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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoder", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of the public data")
    parser.add_argument("--work", type=Path, default="build/bench", help="cache")
    args = parser.parse_args()
    workload = Workload(args.work.resolve() / NAME)
    if not workload.folder.exists():
        subprocess.check_call(
            [sys.executable, "-m", "models", "--data", args.data, args.work, NAME]
        )
    models = {"float": workload.model}
    for run in RUNS:
        models[run.label] = target = workload.folder / f"{run.label}.onnx"
        command = run.command(workload.model, target)
        command += ["--data", str(workload.calib)] if run.samples else []
        if not target.exists() and measure(command, target.with_suffix(".txt")).exit_code:
            sys.exit(f"{run.label} failed: see {target.with_suffix('.txt')}")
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
