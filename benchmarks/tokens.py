"""Token merging on a vision transformer: `python -m benchmarks.tokens --data FOLDER`."""

from benchmarks.alone import results
from benchmarks.latency import HEADLINE, time_models
from benchmarks.quality import evaluate
from benchmarks.runs import Ours
from models.workload import load_inputs

NAME = "vit"
RUNS = (
    Ours("quant", (NAME,), "quant", 300),
    Ours("merged", (NAME,), "tokens,quant", 300),
    Ours("merged-0.7", (NAME,), "tokens:keep=0.7,quant", 300, "--max-drop off"),
    Ours("auto", (NAME,), "auto", 300),
)


def main() -> None:
    workload, models = results(RUNS, __doc__)
    seconds = time_models([*models.values()], load_inputs(workload.test), HEADLINE, 8)
    print("| Run | ms | Accuracy | Points lost | Same answer |\n|---|---:|---:|---:|---:|")
    for label, model in models.items():
        found = evaluate(workload, model)
        print(
            f"| {label} | {1e3 * seconds[model]:.2f} | {found.score:.2f}% "
            f"| {found.lost:.2f} | {found.closeness:.1%} |"
        )


if __name__ == "__main__":
    main()
