"""Accuracy against latency for pruning at several amounts, beside two baselines.

The workloads must be built: `python -m benchmarks` or `python -m models` does that.
"""

import argparse
import logging
from pathlib import Path

from benchmarks.latency import HEADLINE, time_models
from benchmarks.outcome import Outcome, execute, recall
from benchmarks.runs import MINILM, PRUNING_AMOUNTS, RESNETS, Ours, Peer, Run
from benchmarks.tables import table
from models.workload import Workload, load_inputs

WORKLOADS = RESNETS + MINILM


def methods(name: str, keep: float) -> dict[str, Run]:
    """Every method that uses data gets the same samples."""
    samples, metric = (1024, "--metric cosine") if name in MINILM else (300, "")
    ungated, ours = f"--max-drop off {metric}", f"prune-{keep}"
    return {
        "L1": Ours(
            f"l1-{keep}", (name,), f"prune:keep={keep}:score=l1:scope=layer", None, "--max-drop off"
        ),
        "onnxsim Wanda": Peer(f"wanda-{keep}", (name,), samples),
        "prune": Ours(ours, (name,), f"prune:keep={keep}", samples, ungated),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pruning", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    rows = []
    for name in args.workloads:
        workload = Workload(args.work.resolve() / name)
        outcomes: dict[float, dict[str, Outcome]] = {
            keep: {
                method: recall(workload, run) or execute(workload, run)
                for method, run in methods(name, keep).items()
            }
            for keep in PRUNING_AMOUNTS
        }
        models = [each.model for found in outcomes.values() for each in found.values()]
        times = time_models([workload.model, *models], load_inputs(workload.calib), HEADLINE, 8)
        for keep, found in outcomes.items():
            row = {"Workload": name, "Keep": str(keep)}
            for method, each in found.items():
                speed = times[workload.model] / times[each.model]
                row[method] = f"{speed:.2f}x / {each.quality.lost:z.2f}"
            rows.append(row)
    print("Speed against float / points lost:", table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
