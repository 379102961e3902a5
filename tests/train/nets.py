"""Small classifiers, and samples with enough structure to learn from."""

import numpy as np

from tests.cases import Builder

WIDTH, CLASSES = 32, 8


def classifier(hidden=(64, 64), seed=0, names=("x", "logits"), softmax=False, classes=CLASSES):
    b = Builder(seed)
    x, fan_in = b.feed(names[0], np.zeros((1, WIDTH), np.float32)), WIDTH
    for width in hidden:
        weight = b.const(b.noise(fan_in, width, scale=(2 / fan_in) ** 0.5))
        x, fan_in = b.op("Relu", b.op("Gemm", x, weight, b.const(np.zeros(width)))), width
    last = b.const(b.noise(fan_in, classes, scale=3 / fan_in**0.5))
    scores = b.op("Gemm", x, last, b.const(np.zeros(classes)), out="" if softmax else names[1])
    if softmax:
        b.op("Softmax", scores, out=names[1])
    return b.finish(**{names[1]: ("N", classes)})[0]


def samples(count=600, seed=0):
    """Points of a subspace of four dimensions, the same for every seed."""
    basis = np.random.default_rng(99).standard_normal((4, WIDTH)) / 2
    return {"x": (np.random.default_rng(seed).standard_normal((count, 4)) @ basis).astype("f")}


def notes(result):
    return " ".join(note for record in result.report.passes for note in record.notes)
