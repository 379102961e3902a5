"""Arrays in files, folders and Python objects give exactly the samples that they hold."""

import itertools
import pickle
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from onnxshrink import DataError
from onnxshrink.data.sources import load_samples
from tests.data.feeds import joined, spec

RNG = np.random.default_rng(0)
X, IDS, Y = RNG.random((12, 3, 5), np.float32), RNG.integers(99, size=(12, 7)), np.arange(12) % 3
ONE = [spec("x", "N", 3, 5)]
TWO = [*ONE, spec("ids", "N", "T", dtype=np.int64)]


def npys(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        with (folder / (name if "." in name else f"{name}.npy")).open("wb") as stream:
            np.save(stream, array)
    (folder / "._junk.npy").write_bytes(b"junk")
    (folder / "README.txt").write_text("junk")
    return folder


def protos(folder, names):
    for index in range(12):
        (part := folder / f"test_data_set_{index}").mkdir()
        for number, (name, array) in enumerate(names):
            onnx.save_tensor(from_array(array[index][None], name), part / f"input_{number}.pb")
        (part / "output_0.pb").write_bytes(b"junk")
    return folder


def nested(folder):
    for index in range(12):
        npys(folder / f"{index:02}", {"x": X[index], "ids": IDS[index]})
    return npys(folder, {})


def unnamed(folder):
    np.savez(folder / "a.npz", X)
    return folder / "a.npz"


def function(folder, body):
    sys.modules.pop("neighbour_of_make", None)
    np.save(folder / "x.npy", X)
    (folder / "neighbour_of_make.py").write_text(f"PATH = {str(folder / 'x.npy')!r}")
    head = "import numpy\ndef samples():\n    from neighbour_of_make import PATH\n"
    (folder / "make.py").write_text(f"{head}    {body}\n")
    return f"{folder}/make.py:samples"


def one_buffer():
    buffer = np.empty_like(X[:1])
    for row in X:
        buffer[:] = row
        yield buffer


def reader(feeds):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    return Reader()


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize(
    "source",
    [
        lambda path: npys(path, {"a": X.astype(np.float64)}) / "a.npy",
        lambda path: npys(path, {"a": np.asfortranarray(X)}) / "a.npy",
        lambda path: npys(path, {f"{i:02}.NPY": row for i, row in enumerate(X)}),
        lambda path: npys(path, {"a": X[:5], "b": X[5:]}),
        lambda path: npys(path, {"pictures": X, "labels": Y}),
        lambda path: protos(path, [("", X)]),
        unnamed,
        lambda path: function(path, "return numpy.load(PATH)"),
        lambda path: function(path, "yield from numpy.load(PATH)"),
        lambda path: list(X),
        lambda path: X.tolist(),
        lambda path: lambda: {"x": X},
        lambda path: one_buffer(),
        lambda path: reader({"x": part} for part in np.split(X, 4)),
        lambda path: [{"x": X, "file": [[1], [1, 2]]}],
        lambda path: [(X, ["a.jpg"] * 12)],
    ],
)
def test_one_input(source, batch, tmp_path):
    samples = load_samples(source(tmp_path), [spec("x", batch, 3, 5)])
    np.testing.assert_array_equal(joined(samples, "x"), X, strict=True)
    assert batch == "N" or {len(feed["x"]) for feed, _, _ in samples} == {batch}


@pytest.mark.parametrize(
    "source",
    [
        lambda path: npys(path, {"x": X, "ids": IDS.astype(np.int32), "other": Y}),
        lambda path: protos(path, [("ids", IDS), ("x", X)]),
        lambda path: protos(path, [("input_0", X), ("input_1", IDS)]),
        nested,
        lambda path: {"x": X[:, None], "ids": IDS[:, None].astype(float)},
        lambda path: zip(X, IDS, strict=True),
        lambda path: [({"ids": IDS, "x": X}, Y)],
        lambda path: [((X, IDS), Y)],
    ],
)
def test_two_inputs(source, tmp_path):
    samples = load_samples(source(tmp_path), TWO)
    np.testing.assert_array_equal(joined(samples, "x"), X, strict=True)
    np.testing.assert_array_equal(joined(samples, "ids"), IDS, strict=True)


def test_torch_loaders_datasets_and_tensors():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, (X, IDS, Y)))
    fixed = [spec("x", 4, 3, 5), spec("ids", 4, 7, dtype=np.int64)]
    for source, inputs in itertools.product(
        (dataset, torch.utils.data.DataLoader(dataset, batch_size=5)), (TWO, fixed)
    ):
        samples = load_samples(source, inputs)
        for name, array in (("x", X), ("ids", IDS), ("labels", Y)):
            np.testing.assert_array_equal(joined(samples, name), array)
    tensor = torch.from_numpy(X).bfloat16().requires_grad_()
    np.testing.assert_allclose(joined(load_samples(tensor, ONE), "x"), X, rtol=0.01)


def test_a_fixed_batch_gathers_samples_of_one_length():
    feeds = [np.full((1, 2 + index % 2), index) for index in range(5)]
    samples = load_samples(feeds, [spec("ids", 2, "T", dtype=np.int64)])
    assert [feed["ids"][:, 0].tolist() for feed, _, _ in samples] == [[0, 2], [1, 3]]


def test_a_model_without_a_batch_axis_gets_one_row_at_a_time():
    assert [f["x"].tolist() for f, _, _ in load_samples(X, [spec("x", 3, 5)])] == X.tolist()


def test_a_mask_of_integers_serves_a_float_input():
    samples = load_samples(IDS % 2, [spec("attention_mask", "N", 7)])
    np.testing.assert_array_equal(joined(samples, "attention_mask"), IDS % 2)


def written(path, content):
    path.write_bytes(content)
    return path


def declared(path, shape):
    with path.open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    return path


def external(folder):
    tensor = from_array(X, "x")
    onnx.external_data_helper.set_external_data(tensor, "values.bin")
    onnx.save_tensor(tensor, folder / "input_0.pb")
    return folder


@pytest.mark.parametrize(
    ("source", "inputs", "words"),
    [
        (lambda p: npys(p, {"a": X}) / "a.npy", TWO, "which array is which"),
        (lambda p: npys(p, {"a": X, "b": X, "labels": Y}), ONE, "which samples the labels"),
        (lambda p: npys(p, {"a": X.astype(object)}) / "a.npy", ONE, "never loaded"),
        (lambda p: written(p / "a.npy", pickle.dumps(X)), ONE, "no readable .npy"),
        (lambda p: written(p / "a.pkl", pickle.dumps(X)), ONE, "never loaded"),
        (lambda p: declared(p / "a.npy", (1, 2**40)), ONE, "ends before"),
        (lambda p: written(p / "input_0.pb", b"junk").parent, ONE, "no readable ONNX tensor"),
        (lambda p: written(p / "input_0.pb", b"").parent, ONE, "no readable ONNX tensor"),
        (external, ONE, "another file"),
        (lambda p: protos(p, [("", X)]), TWO, "1 input_N.pb"),
        (lambda p: written(p / "a.txt", b"text"), ONE, "--tokenizer"),
        (lambda p: function(p, "yield 1 / 0"), ONE, "line 4: ZeroDivisionError"),
        (lambda p: function(p, "pass"), ONE, "not a NoneType"),
        (lambda p: function(p, "pass") + "2", ONE, "no function 'samples2'"),
        (lambda p: iter(()), ONE, "read before"),
        (lambda p: [(X, X, X)], ONE, "3 parts"),
        (lambda p: ["a sentence"], ONE, "onnxshrink.Text"),
        (lambda p: list(X), [spec("x", 16, 3, 5)], "exactly 16"),
        (lambda p: np.stack([X, X], 1), ONE, "Reshape the data"),
        (lambda p: X, [spec("x", "N", 3, 5, dtype=np.uint8)], "type float32"),
        (lambda p: IDS * np.inf + 1, [spec("x", "N", 7, dtype=np.int64)], "float64|cannot hold"),
    ],
)
def test_bad_sources_are_named(source, inputs, words, tmp_path):
    with pytest.raises(DataError, match=words), np.errstate(invalid="ignore"):
        load_samples(source(tmp_path), inputs)


def test_memory_is_flat_in_the_samples(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((256, 1 << 16), np.float32))
    tracemalloc.start()
    try:
        samples = load_samples(tmp_path / "a.npy", [spec("x", "N", 1 << 16)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(samples) == 256
    assert peak < (tmp_path / "a.npy").stat().st_size / 2
