"""What a model is taken to be for, and how it is then run to be judged."""

import json
import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints, entry_points

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.evaluation import catalog
from tests.evaluation.ruinable import CASES, Net, logits
from tests.helpers import run, shrink
from tests.stacks import parsed, samples, stack


def judged(model, data, **options):
    """The metrics of each output."""
    found = {}
    for check in onnxshrink.compare(model, model, data=data, **options).quality.checks:
        found.setdefault(check.output, set()).add(check.metric)
    return found


def giving(folder, config=None, **outputs):
    """A model file whose outputs are these arrays, and the samples for which they are."""
    nodes = " ".join(f"{name} = Gather({name}_table, row)" for name in outputs)
    declared = ", ".join(
        f"float[n,{','.join(map(str, a.shape[1:]))}] {k}" for k, a in outputs.items()
    )
    tables = {f"{name}_table": array.astype("f") for name, array in outputs.items()}
    onnx.save(parsed(f"(int64[n] row) => ({declared})", nodes, tables), path := folder / "m.onnx")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return path, {"row": np.arange(len(next(iter(outputs.values()))))}


GAUSSIAN = 5 * np.random.default_rng(1).standard_normal((200, 4))
CLUSTERED = logits(np.arange(200) % 4, 4) + GAUSSIAN / 5
TAGS = CLUSTERED - 7 + np.roll(CLUSTERED, 1, axis=1) * (np.arange(200) % 5 == 0)[:, None] * 0.7
CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}


@pytest.mark.parametrize(
    ("name", "values", "config", "metrics"),
    [
        ("logits", CLUSTERED, None, {"top1"}),
        ("logits", GAUSSIAN, None, {"top1", "error"}),
        ("logits", TAGS, None, {"top1", "multilabel"}),
        ("y", CLUSTERED, None, {"top1", "error"}),
        ("y", GAUSSIAN, None, {"error"}),
        ("logits", GAUSSIAN, CLASSIFIER, {"top1"}),
        ("logits", CLUSTERED, CLASSIFIER | {"problem_type": "regression"}, {"error"}),
        ("logits", GAUSSIAN, ["no", "config"], {"top1", "error"}),
        ("logits", GAUSSIAN[:, :1], CLASSIFIER, {"error"}),
        ("logits", GAUSSIAN[:, :1], {"sentence_transformers": {}}, {"ranking"}),
        (
            "logits",
            GAUSSIAN,
            {"problem_type": "multi_label_classification", "id2label": dict(enumerate("abcd"))},
            {"multilabel"},
        ),
        ("y", np.linalg.qr(np.random.default_rng(2).random((64, 64)))[0], None, {"cosine"}),
    ],
)
def test_a_name_is_only_a_hint(tmp_path, name, values, config, metrics):
    assert judged(*giving(tmp_path, config, **{name: values})) == {name: metrics}


@pytest.mark.parametrize(
    ("labels", "metrics"),
    [
        (GAUSSIAN.argmax(axis=1), {"top1"}),
        (np.eye(4)[GAUSSIAN.argmax(axis=1)], {"top1"}),
        (GAUSSIAN > 0, {"multilabel"}),
        (GAUSSIAN + 0.1, {"error"}),
    ],
)
def test_labels_tell_the_task(tmp_path, labels, metrics):
    model, data = giving(tmp_path, logits=GAUSSIAN)
    assert judged(model, data | {"labels": labels}) == {"logits": metrics}


@pytest.mark.parametrize(
    ("given", "shape", "ending", "axis"),
    [
        ((48, 32), (48, 5), "y = Softmax<axis=-1>(z)", 2),
        ((48, 32), (48, 5), "t = Transpose<perm=[0,2,1]>(z) y = Softmax<axis=-2>(t)", 1),
        ((48, 32), (48, 5), "s = Softmax<axis=1>(flat) y = Reshape(s, shape)", 2),
        ((32, 48), (48, 5), "y = Transpose<perm=[0,2,1]>(z)", 1),
        ((32, 6, 8), (6, 8, 5), "y = Transpose<perm=[0,3,1,2]>(z)", 1),
        ((3, 16, 32), (4, 8, 5), "y = Identity(z)", 3),
        ((16, 32, 3), (4, 8, 5), "y = Transpose<perm=[0,3,1,2]>(z)", 1),
    ],
)
def test_the_classes_are_found_on_their_axis(given, shape, ending, axis):
    rng, places = np.random.default_rng(4), int(np.prod(shape[:-1]))
    x, w = rng.standard_normal((20, *given), "f"), rng.standard_normal((1536 // places, 5), "f")
    nodes = "r = Reshape(x, rows) p = MatMul(r, w) flat = Add(p, b) z = Reshape(flat, shape) "
    sizes = {"rows": np.array([-1, len(w)]), "shape": np.array([-1, *shape]), "w": w}
    declared = f"(float[n,{','.join(map(str, given))}] x) => (float[n{',?' * len(shape)}] y)"
    old, new = (parsed(declared, nodes + ending, sizes | {"b": b * w[0]}) for b in (0, 3))
    same = run(old, {"x": x})[0].argmax(axis) == run(new, {"x": x})[0].argmax(axis)
    quality = onnxshrink.compare(old, new, data={"x": x}, metric="top1").quality
    assert quality.agreement == pytest.approx(100 * same.mean()) and not same.all()


@pytest.mark.parametrize("with_data", [True, False])
def test_boxes_that_top_k_picks_may_swap_places(with_data):
    b = Net(5)
    hidden = b.op("Relu", b.matmul(b.declare("x", "N", 40, 64), 64, 128))
    boxes = b.op("Add", b.matmul(hidden, 128, 4), b.const([20, 20, 50, 50]))
    scores = b.op("Sigmoid", b.op("Mul", b.matmul(hidden, 128, 1), b.const(3)))
    b.nodes.append(onnx.helper.make_node("TopK", [scores, b.ints(20)], ["best", "at"], axis=1))
    rows = b.op("GatherElements", boxes, b.op("Expand", "at", b.ints(1, 1, 4)), axis=1)
    b.op("Concat", rows, "best", axis=2, out="y")
    model = b.model(y=("N", 20, 5))
    result = onnxshrink.optimize(
        model, "quant", data={"x": b.normal(200, 40, 64)} if with_data else None
    )
    assert result.model.ByteSize() < model.ByteSize() / 2.5
    assert result.report.quality.metric == ("boxes" if with_data else "error")


def detections():
    rng = np.random.default_rng(3)
    boxes, scores = rng.uniform(20, 200, (8, 100, 4)), rng.random((8, 100, 3)) ** 20
    corners = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=2)
    best, kinds = scores.max(axis=2), scores.argmax(axis=2)
    raw = np.concatenate([boxes, scores], axis=2)
    yield {"output0": raw.swapaxes(1, 2)}
    yield {"output0": np.concatenate([boxes, best[..., None], rng.random((8, 100, 3))], axis=2)}
    yield {"output0": np.concatenate([corners, best[..., None], kinds[..., None]], axis=2)}
    yield {"boxes": corners, "labels_": kinds, "scores": best}
    empty = 1 - best[..., None]
    yield {"logits": 9 * np.concatenate([scores, empty], axis=2), "pred_boxes": boxes / 200}


@pytest.mark.parametrize("outputs", list(detections()))
def test_the_layouts_of_detectors(tmp_path, outputs):
    (tmp_path / "other").mkdir()
    (model, data), turned = giving(tmp_path, **outputs), {}
    for name, array in outputs.items():  # The same boxes in another order are the same answer.
        turned[name] = np.flip(array, 2 if array.shape[1:] == (7, 100) else 1)
    quality = onnxshrink.compare(model, giving(tmp_path / "other", **turned)[0], data=data).quality
    assert {check.metric for check in quality.checks} == {"boxes"} and quality.bound == 0
    others = {name: np.roll(array, 1, axis=0) for name, array in outputs.items()}
    wrong = onnxshrink.compare(model, giving(tmp_path / "other", **others)[0], data=data)
    assert wrong.quality.drop > 50


def decoder(gain=1.0, mask="attention_mask", rank=2):
    """One layer of attention without scores, so that each token reads the sum of the cache."""
    b = Net(0)
    ids = b.declare("input_ids", "N", "T", dtype=np.int64)
    b.declare(mask, *(("N", "S") if rank == 2 else ("N", 1, "T", "S")))
    past = b.declare("past_key_values.0.value", "N", "P", 32)
    x = b.op("Gather", b.const(b.normal(100, 32)), ids)
    values = b.op("Concat", past, b.matmul(x, 32, 32), axis=1)
    b.op("Mul", values, b.const(gain), out="present.0.value")
    weights = b.op("Unsqueeze" if rank == 2 else "Squeeze", mask, b.ints(1))
    seen = b.op("Mul", b.op("MatMul", weights, values), b.const(0.1))
    b.matmul(b.op("Add", x, seen), 32, 100, "logits")
    ids = b.rng.integers(100, size=(20, 12))
    open_ = np.ones((20, 12), "f") if rank == 2 else np.tile(np.tri(12, dtype="f"), (20, 1, 1, 1))
    data = {"input_ids": ids, mask: open_, past: np.zeros((20, 0, 32), "f")}
    return b.model(logits=("N", "T", 100), **{"present.0.value": ("N", "S", 32)}), data


@pytest.mark.parametrize("metric", ["auto", "perplexity", "top1", "error"])
@pytest.mark.parametrize("rank", [2, 4])
def test_a_kv_cache_is_read_back(metric, rank):
    (model, data), (wrong, _) = decoder(rank=rank), decoder(gain=-1.1, rank=rank)
    assert np.array_equal(run(model, data)[0], run(wrong, data)[0])
    options = {"data": data, "metric": metric, "max_drop": 3}
    assert onnxshrink.compare(model, model, **options).quality.passed
    failed = [x for x in onnxshrink.compare(model, wrong, **options).quality.checks if not x.passed]
    assert failed and all("own state, for 101 steps" in check.condition for check in failed)


def test_a_kv_cache_that_cannot_be_read_back_is_judged_as_values():
    (model, data), (wrong, _) = (decoder(gain, mask="unknown") for gain in (1, -1.1))
    checks = onnxshrink.compare(model, wrong, data=data, max_drop=3).quality.checks
    assert {check.output for check in checks if not check.passed} == {"present.0.value"}


def test_a_chaotic_state_is_rolled_only_as_far_as_the_original_follows_itself():
    b = Net(0)
    x, state = b.declare("x", "N", 64), b.declare("state", "N", 64)
    mixed = b.op("MatMul", state, b.const(b.normal(64, 64, scale=0.4)))
    b.matmul(b.op("Tanh", b.op("Add", mixed, x), out="state_out"), 64, 4, "y")
    model, data = (
        b.model(y=("N", 4), state_out=("N", 64)),
        {"x": b.noise(100, 64), "state": b.normal(100, 64)},
    )
    result = onnxshrink.optimize(model, "quant", data=data)
    (steps,) = {int(x.condition.split()[-2]) for x in result.report.quality.checks if x.condition}
    assert 2 < steps < 100 and result.model.ByteSize() < model.ByteSize()


def test_other_sizes_are_those_outside_the_samples_or_the_one_stated():
    model, data, *_ = CASES["other_lengths"]()

    def sizes(data, **options):
        checks = shrink(model, "clean", data, **options).report.quality.checks
        return {int(check.condition.split()[-1]) for check in checks if check.condition}

    assert sizes(data) == {4, 64}
    assert sizes(data, input_shapes={"x": (1, 20, 32)}) == {20}
    assert not sizes(data, input_shapes={"x": (1, 16, 32)})
    assert sizes([{"x": data["x"][[n], : (2, 8, 16)[n % 3]]} for n in range(150)]) == {32}


def test_max_drop_is_the_first_outputs_limit_and_moves_the_others():
    model, data, *_ = CASES["second_head"]()
    model.graph.output.append(
        onnx.helper.make_empty_tensor_value_info(model.graph.node[2].output[0])
    )
    checks = onnxshrink.optimize(model, "clean", data=data, max_drop=2).report.quality.checks
    assert {x.name: x.limit for x in checks if x.name == x.metric} == {"top1": 2, "error": 10}


def test_classes_that_no_sample_has_are_named():
    model, data, *_ = CASES["class_never_seen"]()
    result = onnxshrink.optimize(model, "svd,prune,quant", data=data)
    assert result.report.after.multiplies == result.report.before.multiplies
    assert "hardly show class 1 of p" in result.report.notes[-1]


@dataclass(frozen=True)
class Peak(onnxshrink.Metric):
    name = "peak"
    unit = "of the largest error"
    default_limit = 0.5

    def losses(self, expected, actual):
        return np.abs(actual - expected).max(axis=1)


def test_a_third_party_adds_a_metric(monkeypatch):
    monkeypatch.setitem(sys.modules, "a_package", Peak)
    places = {"peak": "a_package", "broken": "a_missing_package:Broken"}
    points = EntryPoints(EntryPoint(name, place, catalog.GROUP) for name, place in places.items())

    def installed(group):
        return points if group == catalog.GROUP else entry_points(group=group)

    monkeypatch.setattr("onnxshrink.utils.plugins.entry_points", installed)
    model, data = stack(), samples(200)
    for metric in ("peak", Peak()):
        result = onnxshrink.optimize(model, "svd,quant", data=data, eval_data=data, metric=metric)
        truth = np.abs(run(model, data)[0] - run(result.model, data)[0]).max(axis=1).mean()
        assert result.report.quality.drop == pytest.approx(truth, rel=0.1)
        assert 0 < truth < result.report.quality.limit == 0.5
    assert "peak" not in judged(model, data)["logits"]
    with pytest.raises(onnxshrink.UsageError, match="cannot be loaded"):
        judged(model, data, metric="broken")
