"""Build the workloads, run the peers and onnxshrink on them, and print Markdown tables.

Models, tool costs and quality are cached in the work folder. Latency is measured afresh.
"""

import argparse
import logging
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.alone import folder_parser, prepare
from benchmarks.latency import HEADLINE, SETTINGS, Setting, Timings, time_feeds, time_models
from benchmarks.outcome import Outcome, RunFailed, execute, recall
from benchmarks.runs import ALL, RUNS, Peer, Run
from benchmarks.samples import spread_by_size
from benchmarks.tables import render
from benchmarks.tasks import task_of
from models.workload import Workload, load_inputs


def parse_arguments() -> argparse.Namespace:
    parser = folder_parser(__doc__, prog="python -m benchmarks")
    add = parser.add_argument
    add("--workloads", nargs="+", choices=ALL, default=ALL)
    add("--runs", default="*", metavar="GLOB", help="labels to run; cached peers always show")
    add(
        "--redo",
        nargs="?",
        const="ours-*",
        default="",
        metavar="GLOB",
        help="ignore the cache for these of the chosen runs (without GLOB: %(const)s)",
    )
    add("--quick", action="store_true", help="time batch 1 on one thread only")
    add("--seconds", type=float, default=8, help="time per latency column (default: %(default)s)")
    args = parser.parse_args()
    runs = [run for name in args.workloads for run in runs_on(name)]
    if not any(fnmatchcase(run.label, args.runs) for run in runs):
        labels = ", ".join(dict.fromkeys(run.label for run in runs))
        parser.error(f"--runs matches none of: {labels}")
    return args


def runs_on(name: str) -> list[Run]:
    return [run for run in RUNS if name in run.workloads]


def collect(workload: Workload, chosen: str, redo: str) -> tuple[list[Outcome], list[str]]:
    """The outcomes of the chosen runs and of cached peers, and a note for each failed run."""
    outcomes, failures = [], []
    for run in runs_on(workload.name):
        cached = recall(workload, run)
        if not fnmatchcase(run.label, chosen):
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
    workload: Workload, models: list[Path], quick: bool, seconds: float
) -> dict[Setting, Timings]:
    """The models' times on test feeds or on batches of samples, whichever the task asks for."""
    task = task_of(workload)
    if task.timed_feeds is not None:
        feeds = spread_by_size(task.feeds(), task.timed_feeds)
        return {HEADLINE: time_feeds(models, feeds, HEADLINE, seconds)}
    inputs = load_inputs(workload.calib)
    settings = (HEADLINE,) if quick else SETTINGS
    return {each: time_models(models, inputs, each, seconds) for each in settings}


def main() -> int:
    args = parse_arguments()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    failed = False
    for name in args.workloads:
        workload = prepare(name, args.data, args.work.resolve())
        outcomes, failures = collect(workload, args.runs, args.redo)
        logging.info("%s: timing", name)
        models = [workload.model, *(outcome.model for outcome in outcomes)]
        latency = latencies(workload, models, args.quick, args.seconds)
        print(render(workload, outcomes, latency), *failures, sep="\n\n", end="\n\n", flush=True)
        failed = failed or bool(failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
