"""Padding is cut only where the model in hand allows it."""

import numpy as np
import pytest

import onnxshrink
from tests.cases import SAMPLES, Builder
from tests.helpers import error, shrink


def pooled(masked, kernel=1):
    """A sum over tokens. The shortest sample has two real ones, and is not the first."""
    b = Builder(0)
    x = b.feed("x", b.noise(SAMPLES, 16, 32, scale=1.0), ("N", "T", 32))
    lengths = np.r_[np.full(SAMPLES - 8, 8), np.full(8, 2)]
    if masked:
        mask = b.feed("attention_mask", np.arange(16) < lengths[:, None], ("N", "T"))
        x = b.op("Where", b.op("Unsqueeze", mask, b.ints(2)), x, b.const(0.0))
    weight = b.const(Builder(1).noise(32, 32, kernel))
    hidden = b.op("Conv", b.op("Transpose", x, perm=[0, 2, 1]), weight)
    b.op("ReduceSum", hidden, b.ints(2), keepdims=0, out="y")
    return b.finish(y=("N", 32))


def test_samples_are_not_cut_below_what_the_model_takes():
    model, feeds = pooled(masked=True, kernel=5)
    assert error(model, shrink(model, "quant", feeds).model, feeds) < 0.05


def test_a_student_without_the_mask_learns_from_whole_samples():
    pytest.importorskip("torch")
    (teacher, feeds), (student, _) = pooled(masked=True), pooled(masked=False)
    feeds["x"] = np.where(feeds["attention_mask"][..., None], feeds["x"], 1).astype(np.float32)
    result = onnxshrink.distill(teacher, student, data=feeds, max_drop="off", epochs=30, lr=0.02)
    untrained = onnxshrink.distill(
        teacher, student, data=feeds, max_drop="off", lr=1e-12, epochs=1
    ).model
    # On trimmed samples it would be perfect from the start, and learn nothing.
    assert error(teacher, result.model, feeds) < 0.7 * error(teacher, untrained, feeds)


def test_an_empty_mask_is_no_padding():
    b = Builder(0)
    mask = b.feed("cache_mask", np.zeros((SAMPLES, 0), np.float32), ("N", "past"))
    b.op("Add", b.mlp(b.input(128), "hidden"), b.op("ReduceSum", mask, b.ints(1)), out="y")
    model, feeds = b.finish(y=("N", 64))
    assert error(model, shrink(model, "clean", feeds).model, feeds) < 1e-5


def test_gaps_are_refused_only_in_the_input_that_passes_them_on():
    b = Builder(0)
    x, other = b.input(128), b.feed("other", b.noise(SAMPLES, 128))
    x = b.op("Clip", b.op("Where", b.op("IsNaN", x), b.const(0), x), b.const(-3), b.const(3))
    b.op("Tanh", b.matmul(b.op("Add", x, other), 128, 64), out="y")
    model, feeds = b.finish(y=("N", 64))
    feeds["x"][:, :2] = np.nan, np.inf
    assert error(model, shrink(model, "svd:rank=16,quant", feeds).model, feeds) < 0.05
    feeds["other"][-1, 5] = np.nan
    with pytest.raises(onnxshrink.DataError, match="NaN or infinite values in 'other', and"):
        shrink(model, "quant", feeds)
