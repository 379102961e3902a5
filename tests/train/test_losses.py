"""The losses, the choice of inner features, and augmentation."""

import numpy as np
import onnx_ir as ir
import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional

from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.graph.edit import assign, content
from onnxshrink.train import teacher
from onnxshrink.train.augment import augmentable, augmented
from onnxshrink.train.batches import DistillationBatch
from onnxshrink.train.features import choose_features, shared_bottlenecks
from onnxshrink.train.losses import SoftLabels, SquaredError, cosine_error
from onnxshrink.train.student import Student
from tests.kinds import KINDS
from tests.train.nets import classifier, samples

CPU = torch.device("cpu")
LOGITS = (False, False)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_soft_labels_follow_the_formula_for_logits_and_probabilities():
    new, old, labels = noise(5, 7), noise(5, 7, seed=1), np.array([0, 6, -100, 2, 2])
    soft = functional.kl_div((new / 3).log_softmax(1), (old / 3).softmax(1), reduction="batchmean")
    wanted = 0.75 * 9 * soft + 0.25 * functional.cross_entropy(new, torch.from_numpy(labels))
    batch = DistillationBatch({}, {}, labels, None)
    assert torch.isclose(SoftLabels(3, 0.25, LOGITS)(new, old, batch), wanted)
    assert torch.isclose(SoftLabels(3, 0.25, (False, True))(new, old.softmax(1), batch), wanted)


@pytest.mark.parametrize("loss", [SoftLabels(2, 0.5, LOGITS), SquaredError(noise()), cosine_error])
def test_padded_positions_never_count(loss):
    mask = np.arange(6) < np.array([[2], [6], [4]])
    new, batch = (
        noise(3, 6, 5).requires_grad_(),
        DistillationBatch({}, {}, np.ones((3, 6), int), mask),
    )
    loss(new, noise(3, 6, 5, seed=1), batch).backward()
    assert np.array_equal(new.grad.any(dim=2), mask)


def test_large_columns_do_not_drown_small_ones():
    sizes = torch.tensor([500.0, 500, 0.1, 0.1])
    old = noise(200, 4) * sizes
    batch = DistillationBatch({"x": old}, {"y": old}, None, None)
    loss = SquaredError.fit(Error("y"), [batch])
    box, score = (loss(old + sizes * (torch.arange(4) == i), old, batch) for i in (0, 3))
    assert 0.5 < box / score < 2


def features(student, original, feed):
    student = Student(student, ())
    runs = shared_bottlenecks(student, original)
    targets = teacher.Teacher(original, [name for run in runs for name in run], CPU)(feed)
    batch = DistillationBatch(teacher.as_tensors(feed, CPU), targets, None, None)
    return choose_features(student, runs, batch)


def test_blocks_end_where_the_skip_connections_do():
    proto, feed = KINDS["residual_net"]()
    model = ir.from_proto(proto)
    ends = [node.successors()[0].outputs[0].name for node in model.graph if node.op_type == "Add"]
    assert features(model, model, feed) == ["Relu_1_out", *ends]


def test_features_in_other_units_or_of_another_model_are_not_matched():
    original, rescaled = (ir.from_proto(classifier()) for _ in range(2))
    first = rescaled.graph[0].inputs[1]
    assign(first, content(first) * np.linspace(0.8, 1.25, 64, dtype="f"))
    assert "Relu_1_out" in features(original, original, samples())
    assert "Relu_1_out" not in features(rescaled, original, samples())
    assert not features(ir.from_proto(classifier(seed=1)), original, samples())


def test_a_teacher_in_torch_answers_as_onnxruntime_does(monkeypatch):
    model, feed = ir.from_proto(classifier()), samples(8)
    expected = teacher.Teacher(model, ["Relu_1_out"], CPU)(feed)
    monkeypatch.setattr(teacher, "_runner", lambda model, _: teacher.GraphModule(model))
    actual = teacher.Teacher(model, ["Relu_1_out"], CPU)(feed)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 3, 20, 24), "f"), ((4, 20, 24, 3), "uint8"), ((4, 9), "float16")]
)
def test_augmented_inputs_keep_their_form_and_range(shape, dtype):
    rng = np.random.default_rng(0)
    feed, other = ({"x": rng.uniform(10, 200, shape).astype(dtype)} for _ in range(2))
    result = augmented(feed, other, rng)["x"]
    assert (result.shape, result.dtype) == (shape, dtype)
    assert 9 <= result.min() <= result.max() <= 200
    assert not np.array_equal(result, feed["x"])


def test_tokens_masks_and_scalars_are_not_augmented():
    feed = {"ids": np.ones((2, 5), int), "rate": np.array(1.0), "bias_mask": np.ones((2, 5, 5))}
    assert not augmentable(feed)
