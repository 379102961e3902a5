"""Every way to give the same samples gives the same model, and bad ones a clear error."""

import numpy as np
import pytest

import onnxshrink
from tests.cases import CASES, Builder
from tests.helpers import error, shrink

MODEL, FEEDS = CASES["odd_sizes"]()
X = FEEDS["x"]


def saved(tmp_path, save=np.savez, **arrays):
    save(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def folder(tmp_path, parts):
    for index, part in enumerate(parts):
        np.savez(tmp_path / f"{index:03}.npz", x=part)
    (tmp_path / "notes.txt").write_text("not a feed")
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        lambda path: saved(path, x=X),
        lambda path: str(saved(path, np.savez_compressed, x=X, unrelated=np.arange(3))),
        lambda path: saved(path, x=np.asfortranarray(X)),
        lambda path: saved(path, x=X.astype(">f8")),
        lambda path: folder(path, np.split(X, 32)),
        lambda path: X,
        lambda path: [{"x": X}],
        lambda path: ({"x": part} for part in np.split(X, 4)),
    ],
)
def test_same_samples_same_file(source, tmp_path):
    expected = shrink(MODEL, "svd:rank=32,quant", FEEDS).model
    assert shrink(MODEL, "svd:rank=32,quant", source(tmp_path)).model == expected


def test_feeds_of_varying_length(tmp_path):
    model, _ = CASES["dynamic_shapes"]()
    rng = np.random.default_rng(0)
    parts = [rng.standard_normal((1, length, 128), np.float32) for length in range(1, 40)]
    result = onnxshrink.optimize(model, "svd,quant", data=folder(tmp_path, parts))
    assert error(model, result.model, {"x": parts[-1]}) < 0.05


def test_a_batch_that_is_declared_free_but_is_not():
    b = Builder(0)
    b.mlp(b.op("Reshape", b.input(128), b.ints(1, 128)))
    model, feeds = b.finish(y=("N", 64))
    result = onnxshrink.optimize(model, "svd,quant", data=feeds)
    assert error(model, result.model, {"x": feeds["x"][:1]}) < 0.05


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"y": X}, "no array named 'x'; it has 'y'"),
        ({"arr_0": X, "arr_1": X}, "no array named 'x'; it has 'arr_0', 'arr_1'"),
        ({"x": X[:, :5]}, r"shape \[1, 5\], but it takes \[N, 131\]"),
        ({"x": X[0]}, "samples go along axis 0"),
        ({"x": X.astype(np.uint8)}, "type uint8, but the model takes float32"),
        ({"x": X.astype(str)}, "but the model takes float32"),
        ({"x": np.where(X > 3, np.nan, X)}, "NaN or infinite values in 'x'"),
        ({"x": np.where(X > 3, np.inf, X)}, "NaN or infinite values in 'x'"),
        ({"x": 1e300 * X.astype(float)}, "values that float32 cannot hold"),
        ({"x": X[:0]}, "no samples"),
        ({"x": X[:2]}, "too few samples"),
        ({"x": X.astype(object)}, "never loaded"),
        ({"x": X, "labels": np.arange(5)}, "differ in their number of samples"),
    ],
)
def test_bad_data_is_named(arrays, words, tmp_path):
    with pytest.raises(onnxshrink.DataError, match=words):
        onnxshrink.optimize(MODEL, "quant", data=saved(tmp_path, **arrays))


def test_labels_that_are_no_classes_are_named():
    with pytest.raises(onnxshrink.DataError, match="from 0 to 66"):
        shrink(MODEL, "quant", {"x": X, "labels": np.full(64, 67)}, metric="top1")


def test_unreadable_files_are_named(tmp_path):
    path = saved(tmp_path, x=X)
    path.write_bytes(path.read_bytes()[:500])
    (tmp_path / "empty").mkdir()
    for source, words in [
        (path, "no readable .npz"),
        ("absent.npz", "Cannot read"),
        ("empty", "no samples"),
    ]:
        with pytest.raises(onnxshrink.DataError, match=words):
            onnxshrink.optimize(MODEL, "quant", data=tmp_path / source)


def test_a_late_sample_that_the_model_cannot_run_is_the_datas_fault():
    model, feeds = CASES["tied_embedding"]()
    feeds["tokens"][40, 0] = 9999
    with pytest.raises(onnxshrink.DataError, match="does not run on the data"):
        onnxshrink.optimize(model, "svd,quant", data=feeds)
