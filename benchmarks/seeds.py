"""How often few unlabelled samples mislead the gate: `python -m benchmarks.seeds --data FOLDER`.

Each seed compresses the mlp on training images of its own, and is scored on all the test images.
No result is taken from the cache.
"""

import logging
import sys
from statistics import median

import numpy as np

from benchmarks.alone import folder_parser, prepare
from benchmarks.outcome import Outcome, RunFailed, execute
from benchmarks.runs import MLP, Ours
from benchmarks.tables import Row, report_cells, table, times_smaller, title
from models.workload import Workload

PASSES = "svd,prune,quant"
SEEDS, FEWEST, MOST = 20, 100, 1000
RUNS = tuple(
    Ours(f"ours-few-seed{seed}", MLP, PASSES, round(count), f"--seed {seed}", skipped=seed * MOST)
    for seed, count in enumerate(np.linspace(FEWEST, MOST, SEEDS))
)


def row(workload: Workload, outcome: Outcome) -> Row:
    return {
        "Run": title(outcome),
        "Samples": str(outcome.run.samples),
        "Smaller": f"{times_smaller(workload, outcome.model):.2f}x",
        "Points lost": f"{outcome.quality.lost:z.2f}",
    } | report_cells(outcome)


def summary(workload: Workload, outcomes: list[Outcome]) -> str:
    losses = [round(outcome.quality.lost, 2) for outcome in outcomes]
    smaller = median(times_smaller(workload, outcome.model) for outcome in outcomes)
    return (
        f"{sum(loss > 1 for loss in losses)} of {len(outcomes)} lost over a point; "
        f"the worst lost {max(losses):z.2f}. The median is {smaller:.2f}x smaller. "
        f"The gate rejected {sum(outcome.rejected for outcome in outcomes)}."
    )


def main() -> int:
    parser = folder_parser(__doc__, prog="python -m benchmarks.seeds")
    every = range(SEEDS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, choices=every, default=every, metavar="N", help="only these"
    )
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    workload = prepare(MLP[0], args.data, args.work.resolve())
    outcomes, failures = [], []
    for seed in args.seeds:
        try:
            outcomes.append(execute(workload, RUNS[seed]))
        except RunFailed as failure:
            failures.append(f"Seed {seed} failed: {failure}")
    rows = [row(workload, outcome) for outcome in outcomes]
    results = [table(rows), summary(workload, outcomes)] if outcomes else []
    print(*results, *failures, sep="\n\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
