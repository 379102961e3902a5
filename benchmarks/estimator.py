"""How well lost accuracy is estimated without labels, for the classifier runs that are cached.

Each estimate sees 100 samples and no labels. The truth is counted on all the test samples.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks.outcome import recall
from benchmarks.runs import CLASSIFIERS, RUNS
from benchmarks.samples import single_feeds, take
from benchmarks.session import open_session
from benchmarks.tables import table
from models.workload import Arrays, Workload, load_inputs
from onnxshrink.metrics.estimate import estimate_loss, margins

SAMPLES, DRAWS, MOST = 100, 30, 1000


def logits(model: Path, inputs: Arrays) -> np.ndarray:
    session = open_session(model, threads=0)
    count = min(len(next(iter(inputs.values()))), MOST)
    feeds = single_feeds(take(inputs, count))
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def estimates(old: np.ndarray, new: np.ndarray) -> dict[str, str]:
    """The mean and the standard deviation over draws, of ours and of the plain mean."""
    chances = softmax(old, axis=1)
    plain = 100 * (chances.max(axis=1) - chances[np.arange(len(old)), new.argmax(axis=1)])
    draws = np.random.default_rng(0).integers(len(old), size=(DRAWS, SAMPLES))
    found = {
        "Estimate": [estimate_loss(*margins(old[rows], new[rows]))[0] for rows in draws],
        "Plain mean": plain[draws].mean(axis=1),
    }
    return {name: f"{np.mean(each):.2f} ± {np.std(each):.2f}" for name, each in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimator", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    parser.add_argument("labels", nargs="+", help="the runs to look at")
    args = parser.parse_args()
    rows = []
    for name in CLASSIFIERS:
        workload = Workload(args.work / name)
        runs = [run for run in RUNS if name in run.workloads and run.label in args.labels]
        outcomes = [outcome for run in runs if (outcome := recall(workload, run))]
        if not outcomes:
            continue
        inputs = load_inputs(workload.test)
        old = logits(workload.model, inputs)
        for outcome in outcomes:
            row = {"Run": f"{name}, {outcome.run.label}", "Real": f"{outcome.quality.lost:z.2f}"}
            rows.append(row | estimates(old, logits(outcome.model, inputs)))
    print(table(rows))


if __name__ == "__main__":
    main()
