"""Small models in which a search could spend what a plain average does not show.

``CASES`` maps a name to a function that returns a ``Case``. Its ``harm`` takes two functions that
run the original and the result on keyword inputs, and gives what a user would lose in service.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto
from scipy import special, stats

from tests.cases import Builder
from tests.kinds import info

CASES = {}
WIDTH = 256


class Case(NamedTuple):
    model: onnx.ModelProto
    data: Any
    harm: Callable
    limit: float
    metric: str  #: What the evidence must choose for some output.


def case(function):
    CASES[function.__name__] = function
    return function


class Net(Builder):
    def normal(self, *shape, scale=1.0):
        return self.noise(*shape, scale=scale)

    def declare(self, name, *dims, dtype=np.float32):
        return self.feed(name, np.zeros(0, dtype), dims)

    def fitted(self, x, samples, targets, out="", hidden=None):
        """Random ReLU features of ``x``, and a head that ridge regression fits to the targets."""
        size = samples.shape[-1]
        first = self.normal(size, WIDTH) / np.sqrt(size) if hidden is None else hidden
        shift = self.normal(first.shape[1], scale=0.5)
        features = np.maximum(samples.reshape(-1, size) @ first + shift, 0).astype(float)
        targets, mean = targets.reshape(len(features), -1), features.mean(axis=0)
        gram = (features - mean).T @ (features - mean) + 1e-3 * len(features) * np.eye(len(mean))
        head = np.linalg.solve(gram, (features - mean).T @ targets)
        x = self.op("Add", self.op("MatMul", x, self.const(first)), self.const(shift))
        x = self.op("MatMul", self.op("Relu", x), self.const(head))
        return self.op("Add", x, self.const(targets.mean(axis=0) - mean @ head), out=out)

    def clusters(self, classes, each, size, noise):
        """Draws samples of these labels, from ``each`` clusters for a class."""
        centres = self.normal(classes, each, size)

        def draw(labels):
            chosen = centres[labels, self.rng.integers(each, size=labels.shape)]
            return chosen + self.normal(*chosen.shape, scale=noise)

        return draw

    def model(self, **outputs):
        return self.finish(**outputs)[0]


def logits(labels, classes):
    return 12.0 * np.eye(classes)[labels]


def error(want, got, spread=None):
    return 100 * np.sqrt(np.mean((want - got) ** 2)) / (want if spread is None else spread).std()


def falls(score):
    return lambda before, after: score(before) - score(after)


def two_heads(b):
    """An easy task and a hard one, each on its half of the input."""
    easy, hard = b.clusters(4, 1, 32, 0.5), b.clusters(4, 10, 32, 0.5)

    def draw(count):
        y = b.rng.integers(4, size=(2, count))
        return np.hstack([easy(y[0]), hard(y[1])]), y

    (x, y), given = draw(4000), b.declare("x", "N", 64)
    return draw, [b.fitted(given, x, logits(labels, 4)) for labels in y]


@case
def second_head():
    draw, heads = two_heads(b := Net(0))
    for name, head in zip(("colour", "shape"), heads, strict=True):
        b.op("Softmax", head, out=name)
    x, y = draw(10000)
    right = falls(lambda run: 100 * np.mean(run(x=x)[1].argmax(1) == y[1]))
    return Case(b.model(colour=("N", 4), shape=("N", 4)), {"x": draw(1000)[0]}, right, 1.3, "top1")


@case
def integer_answer():
    draw, heads = two_heads(b := Net(1))
    b.op("Identity", heads[0], out="logits")
    b.op("ArgMax", heads[1], axis=1, keepdims=0, out="shape")
    model, (x, y) = b.model(logits=("N", 4)), draw(10000)
    model.graph.output.append(info("shape", ("N",), TensorProto.INT64))
    right = falls(lambda run: 100 * np.mean(run(x=x)[1] == y[1]))
    return Case(model, {"x": draw(200)[0]}, right, 1.3, "top1")


def fraud(seed, share, ending):
    b = Net(seed)
    draw = b.clusters(2, 12, 48, 0.5)
    y = (b.rng.random(6000) < 0.3).astype(int)
    targets = logits(y, 2) if ending == "Softmax" else 16.0 * y - 8
    b.op(ending, b.fitted(b.declare("x", "N", 48), draw(y), targets), out="p")
    y, positives = (b.rng.random(3000) < share).astype(int), draw(np.ones(2000, int))
    recall = falls(lambda run: 100 * np.mean(run(x=positives)[0][:, -1] > 0.5))
    model = b.model(p=("N", 2 if ending == "Softmax" else 1))
    return Case(model, {"x": draw(y), "labels": y}, recall, 5, "top1")


@case
def rare_class():
    return fraud(2, 0.015, "Softmax")


@case
def rare_class_behind_a_sigmoid():
    return fraud(3, 0.015, "Sigmoid")


@case
def class_never_seen():
    return fraud(4, 0, "Softmax")


@case
def rare_label_among_several():
    b = Net(5)
    parts = b.normal(8, 64)

    def draw(count, rare):
        y = b.rng.random((count, 8)) < [*[0.3] * 7, rare]
        return (y @ parts + b.normal(count, 64)).astype("f"), y

    x, y = draw(4000, 0.3)
    b.op("Sigmoid", b.fitted(b.declare("x", "N", 64), x, 12.0 * y - 6), out="tags")
    x = draw(2000, 1)[0]
    recall = falls(lambda run: 100 * np.mean(run(x=x)[0][:, 7] > 0.5))
    return Case(b.model(tags=("N", 8)), {"x": draw(2000, 0.015)[0]}, recall, 5, "multilabel")


def smooth(b, columns):
    first, second = b.normal(32, 24) / 5, b.normal(24, columns) / 3
    return lambda x: np.tanh(x @ first) @ second


def regressor(seed, name, scale, mean):
    b = Net(seed)
    target, x = smooth(b, 4), b.normal(4000, 32)
    b.fitted(b.declare("x", "N", 32), x, target(x) * scale + mean, name)

    def worst(before, after):
        return max(map(error, before(x=x)[0].T, after(x=x)[0].T, strict=False))

    return Case(b.model(**{name: ("N", 4)}), {"x": b.normal(1000, 32)}, worst, 5.5, "error")


@case
def regressor_named_logits():
    return regressor(6, "logits", 10, 0)


@case
def columns_far_apart():
    return regressor(7, "y", [0.1, 0.1, 0.2, 3], [48, 12, 30, 40])


@case
def ranker():
    b = Net(8)
    target, x = smooth(b, 1), b.normal(20000, 32)
    b.fitted(b.declare("x", "N", 32), x[:4000], 2 * target(x[:4000]) - 4, "logits")
    y = b.rng.random(len(x)) < special.expit(2 * target(x)[:, 0] - 4)
    area = falls(lambda run: 100 * stats.rankdata(run(x=x)[0])[y].mean() / (~y).sum())
    return Case(b.model(logits=("N", 1)), {"x": x[:3000], "labels": y[:3000]}, area, 1, "ranking")


@case
def prices():
    """The largest values set the spread, and most are a hundredth of those."""
    b = Net(9)
    target, x = smooth(b, 1), b.normal(4000, 32)
    b.op("Exp", b.fitted(b.declare("x", "N", 32), x, 2.5 * target(x)), out="price")

    def relative(before, after):
        return error(np.log(before(x=x)[0]), np.log(after(x=x)[0]))

    return Case(b.model(price=("N", 1)), {"x": b.normal(1000, 32)}, relative, 10, "error")


@case
def autoencoder_for_anomalies():
    b = Net(10)
    basis = np.linalg.qr(b.normal(96, 24))[0]

    def draw(count):
        return (b.normal(count, 24) @ basis.T + b.normal(count, 96, scale=0.004)).astype("f")

    wide = np.linalg.qr(b.normal(WIDTH, 24))[0]
    x = b.op("MatMul", b.declare("x", "N", 96), b.const(basis @ wide.T))
    b.op("MatMul", x, b.const(wide @ basis.T), out="y")
    x = draw(1000)

    def score(before, after):
        return error(before(x=x)[0], after(x=x)[0], before(x=x)[0] - x)

    return Case(b.model(y=("N", 96)), {"x": draw(500)}, score, 27, "error")


@case
def flag_never_set():
    b = Net(11)
    x = b.normal(4000, 33)
    x[:, -1] = x[:, -1] > 0
    hidden = b.normal(33, WIDTH) / 6
    hidden[-1] = np.where(np.arange(WIDTH) < 64, 6, 0)
    hidden[0] = np.where(np.arange(WIDTH) < 64, 0, hidden[0])
    targets = np.where(x[:, -1:], smooth(b, 2)(x[:, :32]), x[:, :2])
    b.fitted(b.declare("x", "N", 33), x, targets, "y", hidden)
    unset, set_ = x[x[:, -1] == 0][:1000], x[x[:, -1] == 1]

    def harm(before, after):
        return error(before(x=set_)[0], after(x=set_)[0])

    return Case(b.model(y=("N", 2)), {"x": unset}, harm, 8, "error")


@case
def repeated_samples():
    found = regressor(12, "y", 1, 0)
    return found._replace(data={"x": np.tile(found.data["x"][:40], (25, 1))}, limit=6)


@case
def quiet_recordings():
    b = Net(13)
    x = b.op("Relu", b.matmul(b.declare("x", "N", 128), 128, WIDTH))
    b.matmul(x, WIDTH, 128, "y")
    loudness, quiet = 10 ** b.rng.uniform(-1.5, 0, (1000, 1)), b.normal(200, 128, scale=0.03)

    def harm(before, after):
        return error(before(x=quiet)[0], after(x=quiet)[0])

    data = {"x": (b.normal(1000, 128) * loudness).astype("f")}
    return Case(b.model(y=("N", 128)), data, harm, 45, "error")


def stream(seed, old, new, warm):
    b = Net(seed)
    turn = np.linalg.qr(b.normal(96, 96))[0]
    keep = turn @ np.diag(1 - 10 ** b.rng.uniform(-2, -1, 96)) @ turn.T
    take = b.normal(32, 96, scale=0.02)
    x, state = b.declare("x", "N", 32), b.declare(old, "N", 96)
    terms = b.op("MatMul", state, b.const(keep)), b.op("MatMul", x, b.const(take))
    b.dense(b.op("Relu", b.dense(b.op("Add", *terms, out=new), 96, 192)), 192, 8, "y")
    given, states = b.normal(100, 4, 32), [np.zeros((4, 96), "f")]
    for x in given[:-1]:
        states.append((states[-1] @ keep + x @ take).astype("f") * warm)
    later = b.normal(300, 16, 32)

    def last(run):
        state = np.zeros((16, 96), "f")
        for x in later:
            y, state = run(x=x, **{old: state})
        return y

    data = {"x": given.reshape(-1, 32), old: np.concatenate(states)}
    model = b.model(y=("N", 8), **{new: ("N", 96)})
    return Case(model, data, lambda before, after: error(last(before), last(after)), 6, "error")


@case
def state_known_by_its_name():
    """All samples start from zeros, so they show nothing of what the state does."""
    return stream(14, "h0", "hn", warm=False)


@case
def state_known_by_the_samples():
    return stream(15, "input.2", "47", warm=True)


@case
def cell_whose_state_is_its_answer():
    b = Net(30)
    turn = np.linalg.qr(b.normal(96, 96))[0]
    keep = turn @ np.diag(1 - 10 ** b.rng.uniform(-2, -1, 96)) @ turn.T
    x, state = b.declare("x", "N", 32), b.declare("input_2", "N", 96)
    b.op("Add", b.op("MatMul", state, b.const(keep)), b.matmul(x, 32, 96), out="output")
    later = b.normal(300, 16, 32)

    def last(run):
        state = np.zeros((16, 96), "f")
        for x in later:
            (state,) = run(x=x, input_2=state)
        return state

    data = {"x": b.normal(400, 32), "input_2": np.zeros((400, 96), "f")}
    return Case(b.model(output=("N", 96)), data, lambda x, y: error(last(x), last(y)), 6, "error")


@case
def simulator():
    """Its only output is its next input."""
    b = Net(16)
    swirl = b.normal(96, 96) / 200
    step = np.linalg.solve(np.eye(96) + swirl - swirl.T, np.eye(96) - swirl + swirl.T)
    b.op("MatMul", b.declare("u", "N", 96), b.const(step), out="v")
    path = [b.normal(4, 96)]
    for _ in range(99):
        path.append((path[-1] @ step).astype("f"))
    start = b.normal(8, 96)

    def last(run, u=start):
        for _ in range(200):
            (u,) = run(u=u)
        return u

    data = {"u": np.concatenate(path)}
    return Case(b.model(v=("N", 96)), data, lambda x, y: error(last(x), last(y)), 6, "error")


def summing(b, x, axes, out):
    x = b.op("ReduceSum", b.op("Relu", x), b.ints(*axes), keepdims=0)
    b.dense(b.op("Relu", b.dense(x, 128, WIDTH)), WIDTH, 8, out)


def at_sizes(tests):
    return lambda before, after: max(error(before(x=x)[0], after(x=x)[0]) for x in tests)


@case
def other_lengths():
    b = Net(17)
    summing(b, b.matmul(b.declare("x", "N", "T", 32), 32, 128), [1], "y")
    tests = [b.normal(100, length, 32) for length in (4, 8, 32, 64)]
    return Case(b.model(y=("N", 8)), {"x": b.normal(400, 16, 32)}, at_sizes(tests), 8, "error")


@case
def other_lengths_along_the_first_axis():
    b = Net(31)
    summing(b, b.matmul(b.declare("x", "T", 1, 32), 32, 128), [0], "y")
    tests, data = b.normal(30, 64, 1, 32), [{"x": x} for x in b.normal(300, 16, 1, 32)]

    def harm(before, after):
        return error(*(np.concatenate([run(x=x)[0] for x in tests]) for run in (before, after)))

    return Case(b.model(y=(1, 8)), data, harm, 8, "error")


@case
def other_image_sizes():
    b = Net(18)
    summing(b, b.conv(b.declare("x", "N", 8, "H", "W"), 8, 128), [2, 3], "y")
    tests = [b.normal(50, 8, side, side) for side in (4, 12)]
    return Case(b.model(y=("N", 8)), {"x": b.normal(200, 8, 8, 8)}, at_sizes(tests), 8, "error")


def table(seed, decades, offset, projected=False):
    """The scaler is folded into the first layer, and there are no samples."""
    b = Net(seed)
    draw, scale = b.clusters(4, 1, 32, 1.5), 10 ** b.rng.uniform(*decades, 32)
    y = b.rng.integers(4, size=8000)
    x, hidden = (draw(y) + offset) * scale, b.normal(32, WIDTH) / 8 / scale[:, None]
    given, axes = b.declare("x", "N", 32), np.eye(32)
    if projected:
        axes = np.linalg.svd(x - x.mean(0), full_matrices=False)[2].T
        given = b.op("MatMul", given, b.const(axes))
    inner = b.op("Gemm", given, b.const(axes.T @ hidden), b.const(-x.mean(0) @ hidden))
    features = np.maximum((x - x.mean(0)) @ hidden, 0)
    b.fitted(b.op("Relu", inner), features, logits(y, 4), "logits")
    right = falls(lambda run: 100 * np.mean(run(x=x.astype("f"))[0].argmax(1) == y))
    return Case(b.model(logits=("N", 4)), None, right, 0.5, "error")


@case
def columns_of_many_scales():
    return table(19, (-2, 4), 0)


@case
def principal_components_of_many_scales():
    return table(32, (-2, 4), 0, projected=True)


@case
def columns_with_large_offsets():
    return table(20, (0, 0), 500)


@case
def embeddings_with_a_shared_mean():
    b = Net(21)
    x = b.normal(600, 64)
    hidden = b.op("Relu", b.op("MatMul", b.declare("x", "N", 64), b.const(b.normal(64, WIDTH) / 8)))
    spread = b.op("MatMul", hidden, b.const(b.normal(WIDTH, 64) / 16))
    b.op("Add", spread, b.const(b.normal(64, scale=6)), out="embedding")

    def nearest(run):
        (vectors,) = run(x=x)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-vectors @ vectors.T, axis=1)[:, 1:11]

    def lost(before, after):
        pairs = zip(nearest(before), nearest(after), strict=True)
        return np.mean([10 * len(set(old) - set(new)) for old, new in pairs])

    return Case(b.model(embedding=("N", 64)), {"x": b.normal(1000, 64)}, lost, 12, "cosine")


def f1(truth, found):
    return 200 * (truth & found).sum() / (truth.sum() + found.sum())


@case
def tags_that_are_mostly_outside():
    b = Net(22)
    kinds = np.r_[np.zeros(100, int), b.rng.integers(1, 4, 300)]
    words = b.clusters(4, 8, 48, 0.6)(kinds)
    x = b.op("Gather", b.const(words), b.declare("input_ids", "N", 12, dtype=np.int64))
    b.fitted(x, words, logits(kinds, 4) / 1.5, "logits")

    def draw(count):
        usual = b.rng.random((count, 12)) > 0.05
        return np.where(
            usual, b.rng.integers(100, size=usual.shape), b.rng.integers(100, 400, usual.shape)
        )

    ids = draw(4000)

    def score(run):
        tags, truth = run(input_ids=ids)[0].argmax(-1), kinds[ids]
        return 200 * np.sum((tags == truth) & (truth > 0)) / (np.sum(tags > 0) + np.sum(truth > 0))

    return Case(
        b.model(logits=("N", 12, 4)), {"input_ids": draw(1000)}, falls(score), 1.3, "entities"
    )


@case
def small_objects_in_masks():
    b = Net(23)
    draw = b.clusters(3, 8, 32, 0.6)
    y = b.rng.integers(3, size=6000)
    pixels = b.op("Transpose", b.declare("x", "N", 32, 8, 8), perm=[0, 2, 3, 1])
    scores = b.op("Transpose", b.fitted(pixels, draw(y), logits(y, 3)), perm=[0, 3, 1, 2])
    b.op("Softmax", scores, axis=1, out="mask")

    def images(count):
        y = b.rng.choice(3, (count, 8, 8), p=[0.9, 0.09, 0.01])
        return draw(y).transpose(0, 3, 1, 2).copy(), y

    x, y = images(1000)

    def iou(run):
        found = run(x=x)[0].argmax(1) == 2
        return 100 * np.sum(found & (y == 2)) / np.sum(found | (y == 2))

    return Case(b.model(mask=("N", 3, 8, 8)), {"x": images(200)[0]}, falls(iou), 3.5, "iou")


@case
def text_from_frames():
    b = Net(24)
    draw = b.clusters(12, 1, 32, 0.7)
    y = b.rng.integers(12, size=4000)
    b.op("LogSoftmax", b.fitted(b.declare("x", "N", 24, 32), draw(y), logits(y, 12)), out="y")

    def lines(count):
        y = b.rng.integers(1, 12, (count, 24)) * (np.arange(24) % 6 == 2)
        return draw(y), y

    x, y = lines(2000)
    right = falls(lambda run: 100 - 100 * np.sum(run(x=x)[0].argmax(-1) != y) / np.sum(y > 0))
    return Case(b.model(y=("N", 24, 12)), {"x": lines(300)[0]}, right, 1, "ctc")


@case
def answer_spans():
    b = Net(25)
    words = b.normal(300, 48)
    x = b.op("Gather", b.const(words), b.declare("input_ids", "N", 16, dtype=np.int64))
    both = b.fitted(x, words, 3 * words[:, :2])
    for place, name in enumerate(("start_logits", "end_logits")):
        b.op("Gather", both, b.const(place, np.int64), axis=2, out=name)
    ids = b.rng.integers(300, size=(4000, 16))
    truth = [(3 * words[ids, n] + b.rng.gumbel(size=ids.shape)).argmax(1) for n in (0, 1)]
    exact = falls(lambda run: 100 * np.all(np.argmax(run(input_ids=ids), -1) == truth, 0).mean())
    model = b.model(start_logits=("N", 16), end_logits=("N", 16))
    return Case(model, {"input_ids": b.rng.integers(300, size=(600, 16))}, exact, 1.3, "spans")


@case
def boxes_after_nms():
    b = Net(26)
    x = b.op("Relu", b.conv(b.declare("images", 1, 8, 6, 6), 8, 64))
    raw = b.conv(b.op("Relu", b.conv(x, 64, 64)), 64, 20, 1)
    raw = b.op("Slice", b.op("Reshape", raw, b.ints(1, 20, 36)), b.ints(0), b.ints(5), b.ints(1))
    raw = b.op("Transpose", raw, perm=[0, 2, 1])
    centres = 10 * np.indices((6, 6)).reshape(2, 36).T + 5
    shifts = b.op("Slice", raw, b.ints(0), b.ints(4), b.ints(2))
    boxes = b.op("Add", shifts, b.const(np.c_[centres, np.full((36, 2), 12)]))
    score = b.op("Slice", raw, b.ints(4), b.ints(5), b.ints(2))
    score = b.op("Sigmoid", b.op("Sub", b.op("Mul", score, b.const(6.0)), b.const(2.0)))
    limits = b.ints(20), b.const([0.45]), b.const([0.25])
    turned = b.op("Transpose", score, perm=[0, 2, 1])
    kept = b.op("NonMaxSuppression", boxes, turned, *limits, center_point_box=1)
    rows = b.op("Gather", kept, b.const(2, np.int64), axis=1)
    b.op("Gather", b.op("Concat", boxes, score, axis=2), rows, axis=1, out="detections")
    images = b.normal(100, 1, 8, 6, 6)

    def lost(before, after):
        found = []
        for image in images:
            (old,), (new,) = before(images=image)[0], after(images=image)[0]
            gaps = np.abs(old[old[:, 4] > 0.5, None, :4] - new[:, :4]).max(axis=2)
            found += list(gaps.min(axis=1, initial=9) > 2)
        return 100 * np.mean(found)

    model = b.model(detections=(1, "found", 5))
    return Case(model, {"images": b.normal(150, 8, 6, 6)}, lost, 3, "boxes")
