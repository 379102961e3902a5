"""The module's behaviour: agreement, gradients, partial runs and the way back."""

import copy
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import pytest

pytest.importorskip("torch")

import torch

from onnxshrink.io.models import load_model, to_proto
from onnxshrink.train.bridge import from_torch, to_torch
from onnxshrink.train.module import GraphModule
from onnxshrink.utils.errors import DataError, ModelError, UsageError
from tests.cases import CASES
from tests.train.models import MODELS, TOKENS, assert_agrees, build, floats, tensors

each_model = pytest.mark.parametrize("name", MODELS)


def chain():
    body = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) y = Tanh(c)"
    model, feed = build(body, TOKENS, u=(4, 4), v=(4, 2))
    return to_torch(model), torch.from_numpy(feed["x"])


def train(module, feed):
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    sum(y.float().sin().sum() for y in module.run(tensors(feed)).values()).backward()
    optimizer.step()


@each_model
def test_agrees_with_onnxruntime(name):
    model, feed = MODELS[name][0]
    assert_agrees(to_torch(model), model, feed)


@each_model
def test_gradients_match_finite_differences(name):
    model, feed = copy.deepcopy(MODELS[name][0])
    for node in model.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.DOUBLE
    module = to_torch(model).double()
    inputs = {k: x.double() if x.is_floating_point() else x for k, x in tensors(feed).items()}
    keys, parameters = zip(*module.named_parameters(), strict=True)

    def call(*values):
        return torch.func.functional_call(module, dict(zip(keys, values, strict=True)), (), inputs)

    assert torch.autograd.gradcheck(call, parameters, fast_mode=True)


@each_model
def test_zero_steps_change_nothing(name):
    model = load_model(MODELS[name][0][0])
    before = to_proto(model).SerializeToString()
    GraphModule(model).write_back()
    assert to_proto(model).SerializeToString() == before


@each_model
def test_round_trip_gives_the_same_bytes(name):
    model = MODELS[name][0][0]
    assert from_torch(to_torch(model)).SerializeToString() == model.SerializeToString()


@each_model
def test_training_returns_to_the_weights_alone(name):
    (model, feed), weights = MODELS[name]
    before = model.SerializeToString()
    module = to_torch(model)
    train(module, feed)
    trained = from_torch(module)
    assert model.SerializeToString() == before != trained.SerializeToString()
    assert_agrees(module, trained, feed)
    if weights:
        pairs = zip(model.graph.initializer, trained.graph.initializer, strict=True)
        assert {new.name for old, new in pairs if old != new} == set(weights.split())
        assert trained.graph.node == model.graph.node


@each_model
def test_trains_under_autocast(name):
    model, feed = MODELS[name][0]
    module = to_torch(model)
    with torch.autocast("cpu", torch.bfloat16):
        train(module, feed)
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("if_")])
def test_shape_arithmetic_stays_on_the_cpu(name):
    """A meta tensor has no numbers, so reading a shape from one, or mixing devices, fails."""
    model, feed = MODELS[name][0]
    results = to_torch(model).to("meta").run(tensors(feed))
    assert all(y.is_meta for y in results.values())


def test_calls_by_position_or_by_name():
    model, feed = build("y = Sub(a, b) z = Neg(y)", {"a": (2,), "b": (2,)}, outputs="y, z")
    module, (a, b) = to_torch(model), tensors(feed).values()
    for results in (module(a, b), module(a, b=b), module(b=b, a=a)):
        torch.testing.assert_close(results, (a - b, b - a))
    with pytest.raises(DataError, match="not given: b"):
        module(a)
    with pytest.raises(DataError, match="once: a, b"):
        module(a, a=a)
    with pytest.raises(DataError, match="torch tensors: a"):
        module(feed["a"], b)
    with pytest.raises(UsageError, match="no value 'c'"):
        module(a, c=b)


def test_runs_a_part_of_the_graph():
    module, x = chain()
    inner = module(x, wanted=["b", "y"])
    y = module.run({"b": inner["b"].detach()})["y"]
    torch.testing.assert_close(y, inner["y"])
    y.sum().backward()
    assert module.weights["u"].parameter.grad is None
    assert module.weights["v"].parameter.grad is not None


def test_values_inside_a_recognised_gelu_can_be_given_and_wanted():
    model, feed = MODELS["encoder_taken_apart"][0]
    module = to_torch(model)
    assert "Gelu" in module(**tensors(feed)).grad_fn.name()
    inner = module.run(tensors(feed), ["h", "gate"])
    y = module.run(inner | {"gate": 3 * inner["gate"]})["y"]
    torch.testing.assert_close(y, 3 * module(**tensors(feed)))


def test_dead_values_are_freed():
    module, x = chain()
    seen = []

    def first(weight):
        seen.append(weakref.ref(weight := weight * 1))
        return weight

    def second(weight):
        seen.append(seen[0]())
        return weight

    module.weights["u"].transform, module.weights["v"].transform = first, second
    with torch.no_grad():
        module(x)
    assert seen[1] is None


def test_a_transform_sits_between_a_weight_and_its_readers():
    module, x = chain()
    weight, count = module.weights["v"], len(list(module.parameters()))
    weight.transform = torch.nn.PReLU()
    assert len(list(module.parameters())) == count + 1
    weight.transform = lambda w: w + (w.sign() - w).detach()
    trained = from_torch(module)
    assert set(onnx.numpy_helper.to_array(trained.graph.initializer[1]).flat) == {-1, 1}
    assert_agrees(module, trained, {"x": x.numpy()})


def test_a_deep_copy_trains_on_its_own():
    module, x = chain()
    before, twin = from_torch(module), copy.deepcopy(module)
    train(twin, {"x": x.numpy()})
    assert from_torch(twin) != before
    assert from_torch(module) == before


def test_nan_is_never_written():
    module, _ = chain()
    before = to_proto(module.model)
    with torch.no_grad():
        module.weights["u"].parameter += 1
        module.weights["v"].parameter[0, 0] = torch.nan
    with pytest.raises(ModelError, match="'v'"):
        module.write_back()
    assert to_proto(module.model) == before


def test_reads_files_with_external_data(tmp_path):
    model, feed = copy.deepcopy(MODELS["cnn"][0])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=20)
    module = to_torch(tmp_path / "m.onnx")
    train(module, feed)
    assert_agrees(module, from_torch(module), feed)


def test_from_torch_refuses_other_modules():
    with pytest.raises(UsageError, match="Linear"):
        from_torch(torch.nn.Linear(1, 1))


def test_unsupported_operators_are_named_together():
    body = """a = MatMul(x, w) b = Det(a) c = Shrink(b) d = local.Mystery(x)
        y = Resize <coordinate_transformation_mode = "tf_crop_and_resize"> (c, w, w)"""
    with pytest.raises(ModelError, match=r"Det; Resize with .*crop.*; Shrink; local\.Mystery"):
        to_torch(build(body, TOKENS, outputs="y, d", w=(4, 3))[0])


def test_onnxruntime_runs_what_no_gradient_crosses():
    body = """shrunk = Shrink <lambd = 0.1> (x)
        boxes = MatMul(shrunk, w)
        scores = Transpose <perm = [0, 2, 1]> (boxes)
        peaks = Hardmax(scores)
        kept = NonMaxSuppression(boxes, peaks, most, overlap)
        column = Gather <axis = 1> (kept, two)
        y = Gather <axis = 1> (boxes, column)"""
    model, feed = build(body, TOKENS, w=(4, 4), most=[2], overlap=floats(0.5), two=2)
    module = to_torch(model)
    assert_agrees(module, model, feed)
    train(module, feed)
    assert module.weights["w"].parameter.grad.any()


def test_a_loop_ahead_of_the_weights_runs_in_onnxruntime():
    body = """looped = Loop <body = step (int64 i, bool go, float[2, 3, 4] s)
            => (bool on, float[2, 3, 4] t) {
            on = Identity(go) t = Mul(s, x)
        }> (times, "", x)
        y = MatMul(looped, w)"""
    model, feed = build(body, TOKENS, times=2, w=(4, 2))
    assert_agrees(to_torch(model), model, feed)


def test_freezing_the_weights_ahead_of_an_operator_lets_it_fall_back():
    proto, feed = build(
        "a = MatMul(x, u) b = Shrink(a) y = MatMul(b, v)", TOKENS, u=(4, 4), v=(4, 2)
    )
    model = ir.from_proto(proto)
    model.graph.initializers["u"].meta["trainable"] = False
    assert_agrees(GraphModule(model), proto, feed)


def test_half_precision_weights_keep_their_type():
    half = np.linspace(-1, 2, 8, dtype=np.float16).reshape(4, 2)
    model, feed = build("f = Cast <to = 1> (w) y = MatMul(x, f)", TOKENS, w=half)
    module = to_torch(model).float()
    train(module, feed)
    written = onnx.numpy_helper.to_array(from_torch(module).graph.initializer[0])
    assert written.dtype == np.float16
    assert (written != half).any()


def test_a_file_whose_nodes_are_out_of_order_comes_back_as_it_was():
    model = CASES["unsorted_nodes"]()[0]
    assert from_torch(to_torch(model)).SerializeToString() == model.SerializeToString()
