"""Does training from a teacher beat training alone? On Fashion-MNIST, over three seeds.

python -m benchmarks.training

For each seed a large network is trained with labels. Every smaller network then gets the same
images and the same number of steps, from onnxshrink's one trainer with its default rates.
Accuracy is on the 10,000 test images, which decide nothing.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean, stdev

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import onnxshrink
from models.fashion import CLASSES, INPUT, PIXELS, load_split

import onnxruntime as ort  # isort: skip  # After onnxshrink, which switches its telemetry off.

LARGE, SMALL, RANK = (512, 256), (32,), 16
LARGE_EPOCHS, BATCH = 8, 128
OUTPUT = "logits"


def network(hidden: tuple[int, ...], seed: int, rank: int | None = None) -> onnx.ModelProto:
    """An untrained ReLU network. With `rank`, each hidden layer is two factors, as after svd."""
    rng = np.random.default_rng(seed)
    nodes, tensors = [], []

    def add(op_type: str, *arrays: np.ndarray) -> None:
        place = len(nodes)
        names = [f"w{place}_{index}" for index in range(len(arrays))]
        tensors.extend(
            map(
                numpy_helper.from_array, [a.astype(np.float32) for a in arrays], names, strict=False
            )
        )
        source = nodes[-1].output[0] if nodes else INPUT
        nodes.append(helper.make_node(op_type, [source, *names], [f"t{place}"], f"n{place}"))

    def weight(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns)) / np.sqrt(rows)

    for fan_in, fan_out in pairwise((PIXELS, *hidden)):
        if rank:
            add("MatMul", weight(fan_in, rank))
        add("Gemm", weight(rank or fan_in, fan_out), np.zeros(fan_out))
        add("Relu")
    add("Gemm", weight(hidden[-1], CLASSES), np.zeros(CLASSES))
    nodes[-1].output[0] = OUTPUT
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]
        for name, width in ((INPUT, PIXELS), (OUTPUT, CLASSES))
    ]
    graph = helper.make_graph(nodes, "network", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def train_large(images: np.ndarray, labels: np.ndarray, seed: int) -> onnx.ModelProto:
    """With a loop of our own, through the bridge."""
    torch.manual_seed(seed)
    module = onnxshrink.to_torch(network(LARGE, seed))
    inputs, targets = torch.from_numpy(images), torch.from_numpy(labels)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, LARGE_EPOCHS)
    torch.set_flush_denormal(True)
    for _ in range(LARGE_EPOCHS):
        for rows in torch.randperm(len(inputs)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        schedule.step()
    return onnxshrink.from_torch(module)


def variants(seed: int, count: int, epochs: float) -> Iterator[tuple[str, onnx.ModelProto]]:
    images, labels = load_split("train")
    large = train_large(images, labels, seed)
    rows = np.random.default_rng(seed).permutation(len(images))[:count]
    plain = {INPUT: images[rows]}
    labelled = {**plain, "labels": labels[rows]}

    def optimize(passes: str) -> onnx.ModelProto:
        return onnxshrink.optimize(large, passes, data=plain, max_drop="off", seed=seed).model

    def distill(student: onnx.ModelProto, alone: bool) -> onnx.ModelProto:
        options = {"data": labelled, "alpha": 1} if alone else {"data": plain}
        return onnxshrink.distill(
            large, student, epochs=epochs, max_drop="off", seed=seed, **options
        ).model

    yield "Large network", large
    yield "After SVD", optimize(f"svd:rank={RANK}")
    yield "After SVD and finetune, no labels", optimize(f"svd:rank={RANK},finetune:epochs={epochs}")
    yield "The same thin shape from scratch, on labels", distill(network(LARGE, seed, RANK), True)
    yield "Small student alone, on labels", distill(network(SMALL, seed), True)
    yield "Small student distilled, no labels", distill(network(SMALL, seed), False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=20_000, help="given to the small networks")
    parser.add_argument("--epochs", type=float, default=15, help="of the small networks")
    options = parser.parse_args()
    torch.set_num_threads(1)
    images, labels = load_split("t10k")
    scores, sizes = defaultdict(list), {}
    for seed in range(options.seeds):
        for label, model in variants(seed, options.samples, options.epochs):
            (logits,) = ort.InferenceSession(model.SerializeToString()).run(None, {INPUT: images})
            scores[label].append(100 * float(np.mean(logits.argmax(axis=1) == labels)))
            sizes[label] = sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)
    print("| Network | Parameters | Accuracy | Each seed |\n" + "|---" * 4 + "|")
    for label, each in scores.items():
        spread = f" ± {stdev(each):.2f}" if len(each) > 1 else ""
        seeds = ", ".join(f"{score:.2f}" for score in each)
        print(f"| {label} | {sizes[label]:,} | {mean(each):.2f}{spread} | {seeds} |")


if __name__ == "__main__":
    main()
