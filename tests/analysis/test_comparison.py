import math

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxshrink
from onnxshrink.analysis import comparison
from onnxshrink.runtime.timing import latencies
from tests.cases import CASES
from tests.helpers import column_error, error, run, shrink
from tests.kinds import KINDS
from tests.recurrent_nets import recurrent
from tests.stacks import LAYERS, parsed, samples, stack

SCALES = np.geomspace(0.2, 5, 64)
ORDER = np.random.default_rng(0).permutation(64)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(comparison, "latencies", lambda *args: latencies(*args[:3], 0.001))


def compare(first, second, **options):
    return onnxshrink.compare(first, second, **{"data": samples(), **options})


def noisy(array):
    return array * np.random.default_rng(2).normal(1, 0.1, array.shape)


def anonymous(model):
    """The model with other names for all of its nodes and tensors."""
    return onnx.compose.add_prefix(model, "other/")


@pytest.mark.parametrize("name", [*CASES, *KINDS])
def test_a_model_does_not_diverge_from_its_cleaned_self(name):
    model, feeds = (CASES | KINDS)[name]()
    found = compare(model, shrink(model, "clean").model, data=feeds, metric="error", max_drop=0.5)
    assert found.quality.passed and found.layers and found.first_divergence is None


@pytest.mark.parametrize(
    ("changes", "layer"),
    [
        ({"w1": noisy}, "first"),
        ({"w2": noisy}, "second"),
        ({"w3": noisy}, "third"),
        ({"b2": np.negative}, "second"),
        ({"w2": np.flipud}, "second"),
        ({"w2": lambda w: 2 * w, "b2": lambda b: 2 * b}, "second"),
        ({"w2": lambda w: w * np.nan}, "second"),
        ({"w2": lambda w: w[:, :40], "b2": lambda b: b[:40], "w3": lambda w: w[:40]}, "second"),
        ({"body": LAYERS.replace("Relu(d)", "Tanh(d)")}, "second"),
    ],
)
def test_the_changed_layer_is_named_whatever_the_names(changes, layer):
    assert compare(stack(), anonymous(stack(**changes))).first_divergence == layer


@pytest.mark.parametrize(
    "changes",
    [
        {"w1": lambda w: w * SCALES, "b1": lambda b: b * SCALES, "w2": lambda w: (w.T / SCALES).T},
        {"w1": lambda w: w[:, ORDER], "b1": lambda b: b[ORDER], "w2": lambda w: w[ORDER]},
    ],
)
def test_channels_that_are_rescaled_or_reordered_without_loss_do_not_diverge(changes):
    assert compare(stack(), stack(**changes)).first_divergence is None


def test_rescaled_channels_are_not_blamed_for_the_noise_of_the_next_layer():
    def rough(array):
        return array * np.random.default_rng(3).normal(1, 0.006, array.shape)

    changes = {"w1": lambda w: rough(w) * SCALES, "b1": lambda b: b * SCALES}
    changed = stack(**changes, w2=lambda w: (w + 0.6 * (noisy(w) - w)) / SCALES[:, None])
    assert compare(stack(), changed).first_divergence == "second"


def test_the_figures_are_those_of_onnxruntime_on_all_samples():
    first, second, data = stack(), stack(w2=noisy), samples(400)
    found = compare(first, second, data=data, metric="error", max_drop=1)
    assert found.quality.drop == pytest.approx(column_error(first, second, data), rel=0.03)
    assert found.layers[-1].error == pytest.approx(100 * error(first, second, data), rel=0.2)
    assert (found.quality.samples, found.quality.passed) == (400, False)
    assert (found.after.bytes, found.after.multiplies) == (second.ByteSize(), 5600)
    assert compare(first, second, tolerance=50).first_divergence is None


def test_labels_give_the_accuracy_of_both():
    first, second, data = stack(), stack(w1=noisy), samples(300)
    labels = run(first, data)[0].argmax(axis=1)
    quality = compare(first, second, data=data | {"labels": labels}).quality
    assert (quality.before, quality.limit, quality.passed) == (100, None, True)
    assert quality.after == pytest.approx(100 * np.mean(run(second, data)[0].argmax(1) == labels))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_model_from_onnxruntimes_quantizer(tmp_path, form):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([samples()])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(stack(), tmp_path / "a.onnx")
    quantization.quantize_static(
        *(tmp_path / "a.onnx", tmp_path / "b.onnx", Reader(), quantization.QuantFormat[form]),
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    found = compare(tmp_path / "a.onnx", tmp_path / "b.onnx", tolerance=0.1)
    assert found.first_divergence == "first"
    assert all(0.1 < gap.error < 10 for gap in found.layers)
    assert found.after.multiplies == found.before.multiplies


def test_another_architecture_with_the_same_inputs():
    weights = {"w": np.ones((32, 10), np.float32)}
    other = parsed("(float[n,32] in) => (float[n,10] out)", "out = MatMul(in, w)", weights)
    found = compare(stack(), other, max_drop=1)
    assert (found.first_divergence, found.quality.passed) == ("first", False)
    assert found.after.multiplies == 320


def test_outputs_of_another_shape_fail_any_limit():
    weights = {"w": np.ones((32, 3), np.float32)}
    other = parsed("(float[n,32] x) => (float[n,3] logits)", "logits = MatMul(x, w)", weights)
    found = compare(stack(), other, max_drop=100)
    assert found.quality.drop == math.inf and not found.quality.passed
    assert found.to_dict()["quality"]["drop"] is None


@pytest.mark.parametrize(("batch", "data"), [(1, samples()), (1, samples(1)), (4, None)])
def test_the_second_model_may_fix_its_batch(batch, data):
    found = compare(stack(), stack(batch=batch), data=data, max_drop=0.01)
    assert found.quality.passed and found.input_shapes == {"x": [batch, 32]}


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("(float[n,32] x, float[n,32] more) => (float[n,32] logits)", "'more' as float32"),
        ("(double[n,32] x) => (double[n,32] logits)", "float64"),
        ("(float[n,5] x) => (float[n,5] logits)", "second model does not run"),
    ],
)
def test_models_that_take_other_inputs_are_refused(signature, words):
    with pytest.raises(onnxshrink.ModelError, match=words):
        compare(stack(), parsed(signature, "logits = Neg(x)", {}))


def test_the_samples_notes_and_subfolder_labels_reach_the_comparison(tmp_path):
    body = "mean = GlobalAveragePool(x)  y = Flatten(mean)"
    model = parsed("(float[n,3,4,4] x) => (float[n,3] y)", body, {})
    for label, colour in enumerate(("red", "lime", "blue")):
        (tmp_path / str(label)).mkdir()
        for number in range(3):
            Image.new("RGB", (4, 4), colour).save(tmp_path / f"{label}/{number}.png")
    found = onnxshrink.compare(
        model, model, data=onnxshrink.Images(tmp_path, mean=0.5, std=0.5, layout="nchw")
    )
    assert (found.quality.metric, found.quality.before) == ("top1", 100)
    assert any("serve as labels" in note for note in found.notes)


def test_a_batch_first_recurrent_model_can_stand_on_either_side():
    model, feed = recurrent("GRU", layout=1, outputs=(0,))
    assert compare(model, model, data=feed(0), max_drop=0).quality.passed


def test_a_score_of_the_users_gets_the_rows_of_a_feed_together():
    def paired(outputs, data):
        assert (data["x"][::2] == -data["x"][1::2]).all()
        return outputs["logits"].mean()

    feeds = [{"x": np.stack([row, -row])} for row in samples(5)["x"]]
    assert compare(stack(), stack(), data=feeds, metric=paired, max_drop=0).quality.passed
