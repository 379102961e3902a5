"""For a benchmark of one workload, with a table of its own."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cost import measure
from benchmarks.runs import Run
from models.workload import Workload


def folder_parser(description: str | None, prog: str | None = None) -> argparse.ArgumentParser:
    """A command line that takes the data folder and the work folder."""
    parser = argparse.ArgumentParser(prog=prog, description=description)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="folder of the public data")
    add("--work", type=Path, default="build/bench", help="cache (default: %(default)s)")
    return parser


def prepare(name: str, data: Path, work: Path) -> Workload:
    """Build a missing workload in another process, which keeps torch out of this one."""
    workload = Workload(work / name)
    if not workload.folder.exists():
        command = [sys.executable, "-m", "models", "--data", str(data), str(work), name]
        if subprocess.call(command, stdout=sys.stderr) != 0:
            sys.exit(f"Could not build {name}.")
    return workload


def results(runs: Sequence[Run], description: str | None) -> tuple[Workload, dict[str, Path]]:
    """Read the command line, and give the float model and each run's, by label. They are cached."""
    args = folder_parser(description).parse_args()
    workload = prepare(runs[0].workloads[0], args.data, args.work.resolve())
    models = {"float": workload.model}
    for run in runs:
        models[run.label] = target = workload.folder / f"{run.label}.onnx"
        command = run.command(workload.model, target)
        command += ["--data", str(workload.calib)] if run.samples else []
        log = target.with_suffix(".txt")
        if not target.exists() and measure(command, log).exit_code:
            sys.exit(f"{run.label} failed: see {log}")
    return workload, models
