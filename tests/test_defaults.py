"""An initializer that is also an input stays overridable, unless an exporter has listed weights."""

import numpy as np
import onnx
import pytest

import onnxshrink
from tests.cases import SAMPLES, Builder
from tests.helpers import declared, error, session, shrink, tensors
from tests.kinds import info
from tests.reported import state_with_a_default

MODEL, FEEDS = state_with_a_default(0)
PLAIN = {"x": FEEDS["x"]}


def overridable(model):
    return [value.name for value in session(model).get_overridable_initializers()]


def with_weights_listed(model):
    model, names = onnx.ModelProto.FromString(model.SerializeToString()), overridable(model)
    weights = [tensor for tensor in model.graph.initializer if tensor.name not in names]
    model.graph.input.extend(info(t.name, list(t.dims), t.data_type) for t in weights)
    return model


@pytest.mark.parametrize("data", [PLAIN, None], ids=["not fed", "no data"])
@pytest.mark.parametrize("passes", ["svd,quant", "prune,quant:bits=6"])
def test_a_default_that_nothing_feeds_stays(passes, data):
    if data is None:
        passes = passes.replace("prune,", "")
    result = onnxshrink.optimize(MODEL, passes, data=data).model
    assert declared(result) == declared(MODEL) and not tensors(result)["state"].any()
    assert error(MODEL, result, PLAIN) < 0.05 and error(MODEL, result, FEEDS) < 0.2
    assert result.ByteSize() < MODEL.ByteSize() / 2.5


def test_calibration_sees_the_fed_value():
    """Ranges that were taken at the default would cut off nearly all of these activations."""
    b = Builder(0)
    state = b.const(np.zeros((1, 128)), name="state")
    b.mlp(b.op("Add", b.input(128), b.feed(state, b.noise(SAMPLES, 128, scale=30))))
    model, feeds = b.finish(y=("N", 64))
    result = shrink(model, "svd:rank=32,quant:mode=static", feeds).model
    assert error(model, result, feeds) < 0.05


@pytest.mark.parametrize("fed", [True, False])
def test_a_default_as_a_layers_input_and_as_a_recurrent_state(fed):
    b = Builder(0)
    hint, start = (
        b.const(b.noise(1, 64, scale=1), name="hint"),
        b.const(b.noise(1, 1, 64), name="h"),
    )
    weights = (b.const(b.matrix(64, 64)[None]) for _ in range(2))
    steps = b.op(
        "Transpose", b.feed("x", b.noise(SAMPLES, 5, 64, scale=1), (1, 5, 64)), perm=[1, 0, 2]
    )
    states = b.op("RNN", steps, *weights, "", "", start, hidden_size=64)
    b.op("Add", b.op("Reshape", states, b.ints(1, 5, 64)), b.matmul(hint, 64, 64), out="y")
    b.feed(hint, b.noise(SAMPLES, 64, scale=1), (1, 64))
    b.feed(start, b.noise(SAMPLES, 1, 64, scale=1), (1, 1, 64))
    model, feeds = b.finish(y=(1, 5, 64))
    data = feeds if fed else {"x": feeds["x"]}
    result = shrink(model, "svd:rank=24,quant:mode=static", data).model
    assert overridable(result) == ["hint", "h"] and error(model, result, data) < 0.05


@pytest.mark.parametrize("passes", ["clean", "quant:mode=static"])
def test_a_default_is_not_folded_as_a_condition_or_a_shape(passes):
    b, yes, no = Builder(0), Builder(1, "yes_"), Builder(2, "no_")
    x = b.mlp(b.input(128), "scores")
    branches = [each.graph(info(each.op(op, x), None)) for each, op in ((yes, "Neg"), (no, "Abs"))]
    x = b.op("If", b.const(True, bool, "flag"), then_branch=branches[0], else_branch=branches[1])
    x = b.op("Reshape", x, b.const([-1, 64], np.int64, "shape"))
    b.op("Mul", x, b.op("Cast", b.op("Gather", b.op("Shape", x), b.ints(1)), to=1), out="y")
    b.inputs += [
        info("flag", (), onnx.TensorProto.BOOL),
        info("shape", (2,), onnx.TensorProto.INT64),
    ]
    model, feeds = b.finish(opset=11, y=("rows", "columns"))
    result = shrink(model, passes, feeds).model
    others = {"flag": np.array(False), "shape": np.array([-1, 16])}
    assert error(model, result, feeds | others) < 0.05 and declared(result) == declared(model)


@pytest.mark.parametrize(("data", "kept"), [(PLAIN, []), (FEEDS, ["state"])])
def test_listed_weights_are_compressed_and_a_fed_one_stays(data, kept):
    model = with_weights_listed(MODEL)
    result = onnxshrink.optimize(model, "quant", data=data)
    assert overridable(result.model) == kept and error(model, result.model, data) < 0.05
    assert result.model.ByteSize() < model.ByteSize() / 3.5
    assert "also listed as inputs" in result.report.passes[0].notes[0]
    assert onnxshrink.compare(model, result.model, data=data).quality.drop < 5


def test_listed_weights_behind_quantizers_are_compressed():
    b = Builder(0)
    grid = b.const(0.003), b.const(0, np.int8)
    codes = b.op("QuantizeLinear", b.const(b.matrix(128, 128)), *grid)
    b.op("MatMul", b.input(128), b.op("DequantizeLinear", codes, *grid), out="y")
    model = with_weights_listed(b.finish(y=("N", 128))[0])
    assert shrink(model, "clean").model.ByteSize() < model.ByteSize() / 3.5


def test_one_weight_among_others_that_is_listed_is_meant_as_a_default():
    b = Builder(0)
    b.matmul(
        b.op("MatMul", b.input(128), b.const(b.matrix(128, 128), name="adapter")), 128, 64, "y"
    )
    b.inputs.append(info("adapter", (128, 128)))
    model, feeds = b.finish(y=("N", 64))
    result = onnxshrink.optimize(model, "svd,quant", data=feeds).model
    assert error(model, result, feeds | {"adapter": b.matrix(128, 128)}) < 0.1


def rows(count=24):
    return [{name: array[i : i + 1] for name, array in FEEDS.items()} for i in range(count)]


def as_folder(folder):
    for name, array in FEEDS.items():
        np.save(folder / name, array)
    return folder


def as_test_sets(folder):
    for number, feed in enumerate(rows()):
        (part := folder / f"test_data_set_{number}").mkdir()
        for index, array in enumerate(feed.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), part / f"input_{index}.pb")
    return folder


def once_for_all(folder):
    np.savez(folder / "data.npz", x=FEEDS["x"], state=FEEDS["state"][:1])
    return folder / "data.npz"


SOURCES = {
    "feeds": (lambda _: rows(), True),
    "some feeds": (lambda _: [{"x": FEEDS["x"][:1]}, *rows()], True),
    "folder": (as_folder, True),
    "test sets": (as_test_sets, True),
    "once for all": (once_for_all, True),
    "bare array": (lambda _: FEEDS["x"], False),
    "tuples": (lambda _: [(feed["x"],) for feed in rows()], False),
}


@pytest.mark.parametrize(("source", "feeds_it"), SOURCES.values(), ids=SOURCES)
def test_any_kind_of_data_may_feed_a_default(source, feeds_it, tmp_path):
    """The other model ignores the state, which shows only where that is fed."""
    deaf = onnx.ModelProto.FromString(MODEL.SerializeToString())
    add = next(node for node in deaf.graph.node if "state" in node.input)
    add.op_type = "Identity"
    add.input.pop()
    drop = onnxshrink.compare(MODEL, deaf, data=source(tmp_path), metric="error").quality.drop
    assert drop > 30 if feeds_it else drop < 1e-3


def test_training_honours_a_fed_value_and_leaves_the_default():
    pytest.importorskip("torch")
    passes = "svd:rank=8,finetune:epochs=5"
    result = shrink(MODEL, passes, FEEDS)
    assert result.report.passes[-1].changed and not tensors(result.model)["state"].any()
    student = shrink(MODEL, "svd:rank=8").model
    taught = onnxshrink.distill(MODEL, student, data=FEEDS, epochs=5, max_drop="off").model
    assert declared(taught) == declared(MODEL) and not tensors(taught)["state"].any()
    assert error(MODEL, taught, FEEDS) < error(MODEL, student, FEEDS)
