"""How well lost accuracy is estimated and bounded without labels, for cached classifier runs.

Each draw has 100 samples and no labels. The truth is counted on all the test samples.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.outcome import recall
from benchmarks.runs import CLASSIFIERS, RUNS
from benchmarks.samples import single_feeds, take
from benchmarks.session import open_session
from benchmarks.tables import table
from models.workload import Arrays, Workload, load_inputs
from onnxshrink.evaluation.bounds import interval, risk_of_look
from onnxshrink.evaluation.margins import margins, risks

SAMPLES, DRAWS, MOST = 100, 100, 1000


def logits(model: Path, inputs: Arrays) -> np.ndarray:
    session = open_session(model, threads=0)
    count = min(len(next(iter(inputs.values()))), MOST)
    feeds = single_feeds(take(inputs, count))
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def estimates(old: np.ndarray, new: np.ndarray, counted: float) -> dict[str, str]:
    """The mean and the standard deviation over draws, and how often the bound holds."""
    draws = np.random.default_rng(0).integers(len(old), size=(DRAWS, SAMPLES))
    found = [risks(margins(old[rows], new[rows]).rescaled()) for rows in draws]
    expected = [100 * each.expected.mean() for each in found]
    bounds = np.array([interval(100 * x.pessimistic, risk=risk_of_look(0)).bound for x in found])
    return {
        "Estimate": f"{np.mean(expected):.2f} ± {np.std(expected):.2f}",
        "Bound": f"{bounds.mean():.2f} ± {bounds.std():.2f}",
        "Bound holds": f"{np.mean(bounds >= counted):.0%}",
    }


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
            lost, new = outcome.quality.lost, logits(outcome.model, inputs)
            noise = 100 * np.sqrt(
                (1 - outcome.quality.closeness) / len(next(iter(inputs.values())))
            )
            row = {"Run": f"{name}, {outcome.run.label}", "Counted": f"{lost:z.2f} ± {noise:.2f}"}
            rows.append(row | estimates(old, new, lost))
    print(table(rows))


if __name__ == "__main__":
    main()
