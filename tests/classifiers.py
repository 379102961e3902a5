"""Classifiers whose early layers already tell most inputs apart, and samples for them."""

import numpy as np
from onnx import TensorProto, helper

from tests.cases import Builder
from tests.helpers import run

CLASSES, WORDS, LENGTH = 4, 200, 12


def _with_head(b, features, width, samples, opset, dims=("N",), ending=None, classes=CLASSES):
    """A last layer fitted to the samples' classes, as training would leave it."""
    feeds, labels = samples(400, seed=9)
    b.op("Identity", features, out="features")
    body = b.finish(opset, features=(*dims, width))[0]
    singles = ({name: x[[row]] for name, x in feeds.items()} for row in range(400))
    rows = np.concatenate([run(body, x)[0] for x in singles] if dims[0] == 1 else run(body, feeds))
    rows = np.c_[rows.reshape(-1, width), np.ones(rows.size // width)]
    wanted = 8 * np.eye(CLASSES)[labels.ravel()] - 2
    wanted = wanted[:, :2].sum(axis=1, keepdims=True) - 2 if classes == 1 else wanted
    gram = rows.T @ rows
    solved = np.linalg.solve(
        gram + 0.01 * gram.trace() / width * np.eye(width + 1), rows.T @ wanted
    )
    product = b.op("MatMul", "features", b.const(solved[:-1]))
    scores = b.op("Add", product, b.const(solved[-1]), out="" if ending else "logits")
    if not ending:
        return b.finish(opset, logits=(*dims, classes))[0]
    b.op("Sigmoid" if classes == 1 else "Softmax", scores, out="probabilities")
    model = b.finish(opset, probabilities=(*dims, classes))[0]
    if ending == "label":
        model.graph.node.append(helper.make_node("ArgMax", [scores], ["label"], axis=1, keepdims=0))
        model.graph.output.append(helper.make_tensor_value_info("label", TensorProto.INT64, dims))
    return model


def pictures(count, seed=0):
    """Each class has its colour, which shows more or less clearly."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    colours = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])[labels]
    tints = colours * rng.uniform(0.2, 1, (count, 1)) + 0.15 * rng.standard_normal((count, 3))
    images = tints[..., None, None] + 0.3 * rng.standard_normal((count, 3, 32, 32))
    return {"x": images.astype(np.float32)}, labels


def convnet(batch="N", opset=17, **head):
    b = Builder(1)
    x = b.op(
        "Relu", b.conv(b.feed("x", pictures(2)[0]["x"], (batch, 3, 32, 32)), 3, 32, strides=[2, 2])
    )
    for _ in range(4):
        branch = b.conv(b.op("Relu", b.conv(x, 32, 32)), 32, 32)
        x = b.op("Relu", b.op("Add", x, b.op("Mul", branch, b.const(0.3))))
    pooled = b.op("Flatten", b.op("GlobalAveragePool", x))
    return _with_head(b, pooled, 32, pictures, opset, (batch,), **head)


def sentences(count, seed=0, tags=False, left=False):
    """Most words of a sentence are of its class. A word's tag is its own class."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    other = rng.integers(CLASSES, size=(count, LENGTH))
    kinds = np.where(rng.random((count, LENGTH)) < 0.7, labels[:, None], other)
    mask = np.arange(LENGTH) < rng.integers(5, LENGTH + 1, (count, 1))
    mask = mask[:, ::-1] if left else mask
    ids = (CLASSES * rng.integers(WORDS // CLASSES, size=kinds.shape) + kinds) * mask
    return {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
    }, ids % CLASSES if tags else labels


def transformer(tags=False, width=256):
    b, feeds = Builder(2), sentences(2)[0]
    ids, mask = (b.feed(name, feeds[name], ("N", "T")) for name in feeds)
    table = np.tile(b.noise(CLASSES, width, scale=1), (WORDS // CLASSES, 1))
    x = b.op("Gather", b.const(table + b.noise(WORDS, width, scale=1)), ids)
    real = b.op("Unsqueeze", b.op("Cast", mask, to=TensorProto.FLOAT), b.ints(1))
    hidden = b.op("Mul", b.op("Sub", real, b.const(1)), b.const(1e4))
    heads = b.op("Concat", b.op("Shape", ids), b.ints(width), axis=0)
    for _ in range(3):
        query, key, value = (b.op("Reshape", b.matmul(x, width, width), heads) for _ in range(3))
        scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 2, 1]))
        weights = b.op("Softmax", b.op("Add", b.op("Mul", scores, b.const(0.02)), hidden))
        x = b.op("Add", x, b.op("Mul", b.op("MatMul", weights, value), b.const(0.3)))
        inner = b.matmul(b.op("Relu", b.matmul(x, width, 2 * width)), 2 * width, width)
        x = b.op("Add", x, b.op("Mul", inner, b.const(0.3)))
        x = b.op("LayerNormalization", x, b.const(np.ones(width)))
    if tags:
        return _with_head(
            b, x, width, lambda *a, **k: sentences(*a, **k, tags=True), 17, ("N", "T")
        )
    mean = b.op("Div", b.op("MatMul", real, x), b.op("ReduceSum", real, b.ints(2)))
    return _with_head(b, b.op("Flatten", mean), width, sentences, 17)
