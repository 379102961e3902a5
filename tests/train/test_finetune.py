"""The pass, from the outside."""

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")

import torch

import onnxshrink
from onnxshrink.contract import Outcome
from onnxshrink.passes.finetune import Finetune, pays
from onnxshrink.passes.svd import Svd
from tests.cases import CASES, Builder
from tests.helpers import error, interface, run, shrink, tensors
from tests.kinds import KINDS
from tests.stacks import parsed
from tests.train.nets import classifier, notes, samples

GRAPHS = CASES | KINDS
AWKWARD = (
    *("already_quantized", "attention_mask", "boxes_and_scores", "fixed_batch_one"),
    *("float16_model", "float64_model", "if_subgraph", "intermediate_outputs", "local_function"),
    *("odd_names", "recurrent", "shared_kernel_and_bias", "weight_is_also_an_output"),
)
THIN = "svd:rank=4"


@pytest.mark.parametrize(
    ("options", "metric", "softmax"),
    [
        ("", "top1", False),
        ("", "auto", True),
        ("", "error", False),
        ("", "cosine", False),
        (":augment=false:lr=0.003:weight-decay=0.01:batch=16:temperature=4", "top1", False),
        (":blocks=0.3:features=1", "top1", False),
    ],
)
def test_it_wins_quality_back_on_new_samples(options, metric, softmax):
    model, data, new = classifier(softmax=softmax), samples(), samples(seed=1)
    thin, tuned = (
        shrink(model, passes, data, eval_data=new, metric=metric)
        for passes in (THIN, f"{THIN},finetune:epochs=8{options}")
    )
    assert tuned.report.quality.drop < 0.98 * thin.report.quality.drop
    assert tuned.report.after.bytes == thin.report.after.bytes


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_graphs_train_through_their_grids(name):
    model, feeds = GRAPHS[name]()
    feeds = {key: array[:24] for key, array in feeds.items()}
    result = shrink(model, "svd:rank=16,quant:mode=static,finetune:epochs=1", feeds)
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    assert np.isfinite(result.report.quality.drop)


def test_the_seed_decides_the_file():
    def file(seed):
        passes = f"{THIN},finetune:epochs=2:time=1h"
        return shrink(classifier(), passes, samples(), seed=seed).model.SerializeToString()

    assert file(0) == file(0) != file(1)


@pytest.mark.parametrize("step", ["finetune:epochs=0", "finetune:epochs=2:lr=1e30"])
def test_the_model_comes_back_unchanged_if_training_does_not_help(step):
    thin = shrink(classifier(), THIN, samples(), max_drop=100).model
    result = shrink(classifier(), f"{THIN},{step}", samples(), max_drop=100)
    assert result.model == thin
    assert ("kept diverging" in notes(result)) == ("lr" in step)


def test_an_undamaged_model_is_left_alone():
    record = shrink(classifier(), "finetune", samples()).report.passes[-1]
    assert set(record.untouched.values()) == {"nothing to recover"}


def test_a_diverging_loss_backs_off_and_still_learns():
    result = shrink(classifier(), f"{THIN},finetune:epochs=20:lr=1", samples())
    assert "cut the learning rate" in notes(result)
    assert result.report.passes[-1].changed


def test_time_cuts_training_short():
    result = shrink(classifier(), f"{THIN},finetune:epochs=1e6:time=0.5s", samples())
    assert "time limit cut training short" in notes(result)


def test_hard_labels_count_by_alpha():
    model, data = classifier(), samples(1500)
    labels = (run(model, data)[0].argmax(1) + 1) % 8  # The teacher is always wrong.

    def accuracy(alpha):
        passes = f"{THIN},finetune:epochs=6:alpha={alpha}"
        return shrink(model, passes, {**data, "labels": labels}).report.quality.after

    assert accuracy(0) < 20 < 60 < accuracy(1)


def test_an_excluded_layer_is_not_trained():
    model = classifier()
    first = model.graph.node[0]
    result = shrink(model, f"{THIN},finetune:epochs=3", samples(), exclude=first.name)
    record = result.report.passes[-1]
    assert record.changed and record.untouched == {first.name: "excluded"}
    (kept,) = (node for node in result.model.graph.node if node.name == first.name)
    for old, new in zip(first.input[1:], kept.input[1:], strict=True):
        assert np.array_equal(tensors(model)[old], tensors(result.model)[new])


def test_it_follows_prune_and_may_run_twice():
    passes = "prune:keep=0.3,finetune:epochs=4:features=1,quant,finetune:epochs=1"
    assert shrink(classifier(), passes, samples()).report.passes[2].changed


def test_feeds_of_varying_length_train():
    model, feeds = CASES["dynamic_shapes"]()
    data = [{"x": feeds["x"][i : i + 1, : 2 + i % 3]} for i in range(40)]
    assert "steps of 4 samples" in notes(shrink(model, f"{THIN},finetune:epochs=1:batch=4", data))


def test_the_test_samples_have_no_say():
    def file(seed):
        passes = f"{THIN},finetune:epochs=2"
        return shrink(classifier(), passes, samples(), eval_data=samples(50, seed)).model

    assert file(1) == file(2)


def test_refusals_come_before_any_lossy_pass(monkeypatch):
    monkeypatch.setattr(Svd, "run", None)
    b = Builder(0)
    b.op("Det", b.op("Hardmax", b.matmul(b.input(8, 8), 8, 8)), out="y")
    model, feeds = b.finish(y=("N",))
    with pytest.raises(onnxshrink.ModelError, match="no torch form: Det"):
        shrink(model, "svd,finetune", feeds)
    with pytest.raises(onnxshrink.UsageError, match="Give --data"):
        shrink(classifier(), "svd,finetune")


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_mixed_precision_trains(monkeypatch, half):
    monkeypatch.setattr("onnxshrink.train.distributed.half_type", lambda device: half)
    result = shrink(classifier(), f"{THIN},finetune:epochs=4", samples(), metric="top1")
    assert result.report.passes[-1].changed and "diverg" not in notes(result)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_refused_where_there_is_none():
    with pytest.raises(onnxshrink.UsageError, match="no CUDA GPU"):
        shrink("never read.onnx", "svd,finetune", device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("passes", [THIN, f"{THIN},quant:mode=static"])
def test_cuda_trains(passes):
    result = shrink(
        classifier(), f"{passes},finetune:epochs=10", samples(), metric="top1", device="cuda"
    )
    assert result.report.passes[-1].changed


def test_samples_that_pick_the_best_state_are_not_learnt_by_heart_before():
    """With more inputs than samples, a refit has no error on those that it saw."""
    b = Builder(0)
    hidden = b.op("Relu", b.op("MatMul", b.input(64), b.const(b.noise(64, 512))))
    b.op("MatMul", hidden, b.const(b.noise(512, 16)), out="y")
    model, feeds = b.finish(y=("N", 16))
    alone, tuned = (
        shrink(model, f"prune:keep=0.5{more}", feeds).report for more in ("", ",finetune:epochs=1")
    )
    (_, first_loss), *_ = tuned.passes[-1].curve
    assert 100 * first_loss**0.5 > 0.7 * alone.quality.drop


def tokens_net():
    """A table, and residual blocks that each end in a layer norm."""
    b = Builder(0)
    ids = b.feed("ids", b.rng.integers(200, size=(96, 12)))
    x = b.op("Gather", b.const(table := b.noise(200, 48, scale=1)), ids)
    for _ in range(10):
        inner = b.op("Relu", b.op("MatMul", x, b.const(b.noise(48, 48, scale=0.15))))
        x = b.op("Add", x, b.op("MatMul", inner, b.const(b.noise(48, 48, scale=0.15))))
        x = b.op("LayerNormalization", x, b.const(np.ones(48)))
    b.op("Identity", x, out="y")
    return *b.finish(y=("N", 12, 48)), table


def test_a_deep_model_with_layer_norms_learns_faster_and_keeps_its_table(monkeypatch):
    model, feeds, table = tokens_net()
    passes = "prune:keep=0.7:score=l1:align=1,finetune:epochs=4"
    result = shrink(model, passes, feeds)
    assert any(np.array_equal(table, tensor) for tensor in tensors(result.model).values())
    monkeypatch.setattr("onnxshrink.train.student.Student.normalised", False)
    assert error(model, result.model, feeds) < 0.97 * error(
        model, shrink(model, passes, feeds).model, feeds
    )


def test_heavy_steps_multiply_in_bfloat16_and_leave_torch_as_it_was():
    matmul, seen = torch.backends.mkldnn.matmul, set()
    before, model = matmul.fp32_precision, classifier(hidden=(2048, 1024))
    hook = torch.nn.modules.module.register_module_forward_hook
    with hook(lambda *_: seen.add(matmul.fp32_precision)):
        shrink(model, f"{THIN},finetune:epochs=2:batch=512", samples(1200), metric="top1")
    assert "bf16" in seen and matmul.fp32_precision == before


@pytest.mark.parametrize(
    ("kind", "count", "expected"),
    [("tokens", 40, False), ("tokens", 2000, True), ("rows", 40, True)],
)
def test_training_pays_on_many_samples_or_many_views(monkeypatch, kind, count, expected):
    """Both models have 64,000 weights, but only float inputs can be augmented."""
    rng, found = np.random.default_rng(0), []
    weights = {"w": rng.standard_normal((1000, 64), np.float32)}
    if kind == "tokens":
        model = parsed("(int64[n] x) => (float[n,64] y)", "y = Gather(w, x)", weights)
        data = rng.integers(1000, size=count)
    else:
        model = parsed("(float[n,1000] x) => (float[n,64] y)", "y = MatMul(x, w)", weights)
        data = rng.standard_normal((count, 1000), np.float32)

    def ask(self, model, context):
        found.append(pays(model, context))
        return Outcome(model)

    monkeypatch.setattr(Finetune, "run", ask)
    shrink(model, "finetune", {"x": data})
    assert found == [expected]
