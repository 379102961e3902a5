"""The torch bridge against onnxruntime (agreement) and against native torch (training speed).

python -m benchmarks.bridge --work FOLDER, where FOLDER holds the built workloads.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification

from benchmarks.samples import take
from benchmarks.session import open_session
from models import distilbert
from models.workload import Workload, load_inputs
from onnxshrink.train.bridge import to_torch

NATIVE = {
    "resnet18": (AutoModelForImageClassification, "microsoft/resnet-18"),
    "distilbert": (AutoModelForSequenceClassification, distilbert.REPOSITORY),
}


def training_step(
    module: torch.nn.Module, logits: Callable[[], torch.Tensor]
) -> Callable[[], float]:
    """A function that takes one AdamW step and returns its seconds."""
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        scores = logits()
        torch.nn.functional.cross_entropy(scores, scores.argmin(1)).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(workload: Workload, batch: int, rounds: int) -> list[str]:
    """One row of the table."""
    feed = take(load_inputs(workload.calib), batch)
    tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
    expected = open_session(workload.model, torch.get_num_threads()).run(None, feed)
    module = to_torch(workload.model)
    with torch.no_grad():
        actual = module.run(tensors).values()
    error = max(np.abs(a.numpy() - e).max() for a, e in zip(actual, expected, strict=True))
    row = [workload.name, f"{error:.1e}", f"{sum(p.numel() for p in module.parameters()):,}"]
    if workload.name not in NATIVE:
        return [*row, "", "", ""]

    loader, repository = NATIVE[workload.name]
    # Evaluation mode has no dropout and fixed batch statistics, like the exported graph.
    native = loader.from_pretrained(repository).eval()
    steps = [
        training_step(module, lambda: module(**tensors)),
        training_step(native, lambda: native(**tensors).logits),
    ]
    _warm_up, *timings = ([step() for step in steps] for _ in range(1 + rounds))
    ratio = median(ours / theirs for ours, theirs in timings)
    seconds = [f"{1000 * median(column):.0f} ms" for column in zip(*timings, strict=True)]
    return [*row, *seconds, f"{ratio:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="the built workloads")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5, help="interleaved steps of each model")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    models = sorted(options.work.glob("*/model.onnx"))
    if not models:
        parser.error(f"{options.work} holds no workloads. Build them with python -m models.")
    torch.set_num_threads(options.threads)
    print("| Workload | Largest difference | Parameters | Step | Native step | Ratio |")
    print("|---" * 6 + "|")
    for model in models:
        row = measure(Workload(model.parent), options.batch, options.rounds)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
