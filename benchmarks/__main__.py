"""Build the workloads, run the peers and onnxshrink on them, and print Markdown tables.

Models, tool costs and quality are cached in the work folder. Latency is measured afresh.
"""

import argparse
import logging
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.alone import folder_parser, prepare
from benchmarks.latency import Setting, Timings, time_feeds
from benchmarks.outcome import Outcome, RunFailed, execute, recall
from benchmarks.runs import ALL, RUNS, Peer, Run
from benchmarks.tables import render
from benchmarks.tasks import task_of
from models.workload import Workload


def parse_arguments() -> argparse.Namespace:
    parser = folder_parser(__doc__, prog="python -m benchmarks")
    add = parser.add_argument
    add("--workloads", nargs="+", choices=ALL, default=ALL)
    add(
        "--runs",
        nargs="+",
        default=["*"],
        metavar="GLOB",
        help="labels to run; cached peers always show",
    )
    add(
        "--redo",
        nargs="?",
        const="ours-*",
        default="",
        metavar="GLOB",
        help="ignore the cache for these of the chosen runs (without GLOB: %(const)s)",
    )
    add("--batches", nargs="+", type=int, default=[1], help="batch sizes to time (default: 1)")
    add("--threads", nargs="+", type=int, default=[1], help="thread counts to time (default: 1)")
    add("--seconds", type=float, default=8, help="time per latency column (default: %(default)s)")
    args = parser.parse_args()
    runs = [run for name in args.workloads for run in runs_on(name)]
    if not any(fnmatchcase(run.label, glob) for run in runs for glob in args.runs):
        labels = ", ".join(dict.fromkeys(run.label for run in runs))
        parser.error(f"--runs matches none of: {labels}")
    return args


def runs_on(name: str) -> list[Run]:
    return [run for run in RUNS if name in run.workloads]


def collect(workload: Workload, chosen: list[str], redo: str) -> tuple[list[Outcome], list[str]]:
    """The outcomes of the chosen runs and of cached peers, and a note for each failed run."""
    outcomes, failures = [], []
    for run in runs_on(workload.name):
        cached = recall(workload, run)
        if not any(fnmatchcase(run.label, glob) for glob in chosen):
            if cached and isinstance(run, Peer):
                outcomes.append(cached)
        elif cached and not fnmatchcase(run.label, redo):
            outcomes.append(cached)
        else:
            try:
                outcomes.append(execute(workload, run))
            except RunFailed as failure:
                failures.append(f"`{run.label}` failed: {failure}")
    return outcomes, failures


def latencies(
    workload: Workload, models: list[Path], settings: list[Setting], seconds: float
) -> dict[Setting, Timings]:
    """The models' times on test samples. Those that do not stack are timed one at a time."""
    task = task_of(workload)
    return {
        each: time_feeds(models, task.timed_feeds(each.batch), each, seconds)
        for each in settings
        if each.batch == 1 or workload.test.exists()
    }


def main() -> int:
    args = parse_arguments()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    failed = False
    settings = [Setting(batch, threads) for batch in args.batches for threads in args.threads]
    for name in args.workloads:
        workload = prepare(name, args.data, args.work.resolve())
        outcomes, failures = collect(workload, args.runs, args.redo)
        logging.info("%s: timing", name)
        models = [workload.model, *(outcome.model for outcome in outcomes)]
        latency = latencies(workload, models, settings, args.seconds)
        print(render(workload, outcomes, latency), *failures, sep="\n\n", end="\n\n", flush=True)
        failed = failed or bool(failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
