"""Maps, sequences, sparse weights, operators of other domains, caches, and every opset."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxshrink
from onnxshrink.runtime.session import CUSTOM_OPS
from tests.helpers import error, interface, op_types, run, session, shrink
from tests.stacks import LAYERS, parsed, samples, stack

FEEDS = samples(200)


def like_scikit_learn(opset=18, classes=tuple(range(10))):
    """A scaler, an MLP, and the label with a map of probabilities for each sample."""
    model = stack(LAYERS.replace("(x,", "(scaled,") + "p = Softmax(logits)")
    model.opset_import[0].version = opset
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    known = np.array(classes, object if isinstance(classes[0], str) else np.int64)
    model.graph.initializer.append(numpy_helper.from_array(known, "classes"))
    key_type = model.graph.initializer[-1].data_type
    keys = {f"classlabels_{'strings' if known.dtype == object else 'int64s'}": classes}
    ml = {"domain": "ai.onnx.ml"}
    scaler = helper.make_node("Scaler", ["x"], ["scaled"], offset=[0.1], scale=[2.0], **ml)
    model.graph.node.insert(0, scaler)
    model.graph.node.extend(
        [
            helper.make_node("ArgMax", ["p"], ["best"], axis=1, keepdims=0),
            helper.make_node("Gather", ["classes", "best"], ["label"]),
            helper.make_node("ZipMap", ["p"], ["chances"], **keys, **ml),
        ]
    )
    entry = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(1, None))
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info("label", key_type, ["n"]))
    model.graph.output.add(name="chances", type=helper.make_sequence_type_proto(entry))
    return model


def chances(model):
    return np.array([list(row.values()) for row in run(model, FEEDS)[1]])


@pytest.mark.parametrize("passes", ["svd,quant:mode=static", "prune", "quant:bits=6"])
@pytest.mark.parametrize("model", [like_scikit_learn(), like_scikit_learn(11, tuple("abcdefghij"))])
def test_maps_pass_through_and_are_judged(model, passes):
    result = shrink(model, passes, FEEDS, eval_data=FEEDS, metric="error")
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    before, after = chances(model), chances(result.model)
    measured = 100 * np.sqrt(np.mean((before - after) ** 2)) / before.std()
    assert 0 < measured <= 1.001 * result.report.quality.drop < 100
    assert result.model.ByteSize() < model.ByteSize()


def test_a_bias_of_one_row_behind_a_scaler_is_still_a_bias():
    plain, rows = like_scikit_learn(), like_scikit_learn()
    for bias in (each for each in rows.graph.initializer if each.name.startswith("b")):
        bias.dims.insert(0, 1)
    expected, found = (op_types(shrink(model, "quant", FEEDS).model) for model in (plain, rows))
    assert found == expected


def test_maps_can_be_judged_by_labels_inspected_and_compared():
    model = like_scikit_learn()
    labelled = FEEDS | {"labels": run(model, FEEDS)[0]}
    result = onnxshrink.optimize(model, "quant", data=labelled, metric="top1", max_drop=5)
    assert result.report.quality.before == 100
    assert len(onnxshrink.inspect(model).layers) == 3
    assert 0 < onnxshrink.compare(model, result.model, data=FEEDS).quality.drop < 5


def test_a_sequence_as_an_output():
    model = stack(LAYERS + "both = SequenceConstruct(d, logits)")
    entry = helper.make_tensor_type_proto(1, None)
    model.graph.output.add(name="both", type=helper.make_sequence_type_proto(entry))
    result = onnxshrink.optimize(model, "svd,quant", data=FEEDS)
    assert interface(result.model) == interface(model)
    assert result.report.quality.metric == "error"
    for before, after in zip(run(model, FEEDS)[1], run(result.model, FEEDS)[1], strict=True):
        assert 0 < np.std(before - after) < 0.06 * before.std()


@pytest.mark.parametrize("form", ["flat", "coordinates", "constant"])
def test_sparse_weights_are_read_and_stay_small(form):
    model = stack(w2=lambda w: w * (abs(w) > 0.36))
    dense = numpy_helper.to_array(model.graph.initializer.pop(2))
    places = np.argwhere(dense) if form == "coordinates" else np.flatnonzero(dense)
    parts = numpy_helper.from_array(dense[dense != 0], "w2"), numpy_helper.from_array(places)
    sparse = helper.make_sparse_tensor(*parts, dense.shape)
    if form == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w2"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    for passes, tolerance, share in (("clean", 1e-6, 1.01), ("quant", 0.03, 0.5)):
        result = shrink(model, passes, FEEDS)
        onnx.checker.check_model(result.model, full_check=True)
        assert error(model, result.model, FEEDS) < tolerance
        assert result.report.after.bytes == result.model.ByteSize() < share * model.ByteSize()


@pytest.mark.parametrize("passes", ["svd:rank=8,quant", "prune:keep=0.5"])
def test_an_operator_of_another_domain_passes_through(passes):
    whole = "k = Constant<value=int64 {1000}>() b = com.microsoft.Trilu<upper=0>(a, k)"
    model = stack(LAYERS.replace("b = Relu(a)", whole))
    result = shrink(model, passes, FEEDS).model
    (kept,) = (node for node in result.graph.node if node.op_type == "Trilu")
    assert (kept.domain, kept.attribute[0].name) == ("com.microsoft", "upper")
    assert result.ByteSize() < 0.8 * model.ByteSize()


def test_a_custom_operator_needs_its_library(monkeypatch, tmp_path):
    model = stack(LAYERS.replace("Relu(a)", "my.Own(a)"))
    model.opset_import.add(domain="my", version=1)
    with pytest.raises(onnxshrink.ModelError, match=f"my:Own.*{CUSTOM_OPS}"):
        shrink(model, "quant")
    monkeypatch.setenv(CUSTOM_OPS, str(tmp_path / "own.so"))
    with pytest.raises(onnxshrink.UsageError, match=r"Cannot load .*own\.so"):
        shrink(model, "quant")


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_that_the_runtime_takes(opset):
    model = stack(LAYERS.replace("Gemm(e, w3)", "MatMul(e, w3)"))
    model.opset_import[0].version = opset
    try:
        session(model)
    except Exception:
        with pytest.raises(onnxshrink.ModelError, match=r"(?i)opset"):
            shrink(model, "quant")
        return
    result = shrink(model, "quant:mode=static", FEEDS).model
    onnx.checker.check_model(result, full_check=True)
    assert op_types(result)["DequantizeLinear"] and error(model, result, FEEDS) < 0.05


@pytest.mark.parametrize("compressed", [False, True])
def test_an_npz_with_an_empty_cache(compressed, tmp_path):
    rng = np.random.default_rng(0)
    model = parsed(
        "(int64[n,t] input_ids, int64[n,all] attention_mask, float[n,1,seen,64] past)"
        " => (float[n,t,64] logits, float[n,1,all,64] present)",
        """e = Gather(table, input_ids)  k = MatMul(e, w)  new = Unsqueeze(k, one)
        present = Concat<axis=2>(past, new)  seen = ReduceMean(present, two)
        mean = Squeeze(seen, one)  logits = Add(k, mean)""",
        {name: rng.standard_normal((64, 64), "f") for name in ("table", "w")}
        | {"one": np.array([1]), "two": np.array([2])},
    )
    ids = rng.integers(64, size=(40, 6))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "past": np.zeros((40, 1, 0, 64), "f")}
    (np.savez_compressed if compressed else np.savez)(tmp_path / "data.npz", **feeds)
    result = onnxshrink.optimize(model, "quant", data=tmp_path / "data.npz")
    assert 0 < error(model, result.model, feeds) < 0.05


@pytest.mark.parametrize(("axis", "metric"), [(1, "top1"), (-1, "top1"), (0, "error")])
def test_a_softmax_that_is_written_out_marks_a_classifier(axis, metric):
    body = LAYERS + f"axes = Constant<value=int64[1] {{{axis}}}>()"
    model = stack(body + " u = Exp(logits) total = ReduceSum(u, axes) p = Div(u, total)")
    model.graph.output[0].name = "p"
    assert shrink(model, "clean", FEEDS).report.quality.metric == metric


def like_a_voice():
    """Two small heads give the output's length. A probe seldom moves the second enough to show."""
    rng = np.random.default_rng(0)
    shapes = {"a": (32, 64), "b": (64, 64), "c": (32, 64), "w1": (32, 256), "w2": (256, 256)}
    weights = {n: rng.standard_normal(s, np.float32) / s[0] ** 0.5 for n, s in shapes.items()}
    weights["left"], weights["right"] = rng.standard_normal((2, 32, 16), np.float32)
    weights["w1"] = weights.pop("left") @ weights.pop("right").T @ weights["w1"] / 20
    weights |= {"zero": np.array(0), "one": np.array(1), "tiny": np.array(1e-6, np.float32)}
    body = """
        [loud] p = MatMul(x, a) q = Relu(p) [louder] r = MatMul(q, b)
        [quiet] s = MatMul(x, c) t = Mul(s, tiny) u = Add(r, t) v = Abs(u) frames = Ceil(v)
        total = ReduceSum<keepdims=0>(frames) count = Cast<to=7>(total)
        steps = Range(zero, count, one) picks = Mul(steps, zero)
        [sound] h = MatMul(x, w1) g = Relu(h) [wave] k = MatMul(g, w2) y = Gather(k, picks)
    """
    return parsed("(float[1,32] x) => (float[length,256] y)", body, weights)


@pytest.mark.parametrize("passes", ["quant", "prune"])
def test_layers_that_decide_a_length_are_spared_and_the_others_shrink(passes):
    result = onnxshrink.optimize(like_a_voice(), passes, data=FEEDS, max_drop=20)
    changed = result.report.passes[-1].changed
    assert "wave" in changed
    assert not {"loud", "louder", "quiet"} & {n for n, how in changed.items() if how != "refitted"}
