"""Token merging on a vision transformer: `python -m benchmarks.tokens --data FOLDER`."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.cost import measure
from benchmarks.latency import HEADLINE, time_models
from benchmarks.quality import evaluate
from benchmarks.runs import Ours
from models.workload import Workload, load_inputs

NAME = "vit"
RUNS = (
    Ours("quant", (NAME,), "quant", 300),
    Ours("merged", (NAME,), "tokens,quant", 300),
    Ours("merged-0.7", (NAME,), "tokens:keep=0.7,quant", 300, "--max-drop off"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokens", description=__doc__)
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
        models[f"{run.passes} {run.extra}"] = target = workload.folder / f"{run.label}.onnx"
        command = [*run.command(workload.model, target), "--data", str(workload.calib)]
        if not target.exists() and measure(command, target.with_suffix(".txt")).exit_code:
            sys.exit(f"{run.label} failed: see {target.with_suffix('.txt')}")
    seconds = time_models([*models.values()], load_inputs(workload.test), HEADLINE, 8)
    print("| Run | ms | Accuracy | Points lost | Same answer |\n|---|---:|---:|---:|---:|")
    for label, model in models.items():
        found = evaluate(workload, model)
        print(
            f"| {label.strip()} | {1e3 * seconds[model]:.2f} | {found.score:.2f}% "
            f"| {found.lost:.2f} | {found.closeness:.1%} |"
        )


if __name__ == "__main__":
    main()
