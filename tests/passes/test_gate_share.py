"""gate-share, against the original in onnxruntime and against plain SVD."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxshrink
from onnxshrink.graph.edit import Editor, remove_unused
from onnxshrink.layers.layer import find_layers
from onnxshrink.layers.recurrent import gates_of
from onnxshrink.passes.gate_share.fit import nearest
from onnxshrink.passes.gate_share.rewrite import share
from tests.helpers import error, interface, kernels, op_types, run, shrink, tensors
from tests.recurrent_nets import VARIANTS, recurrent, sequence_model, sequences, stored_numbers


def shared_weight(rng, directions, gates, hidden, width, matrices=1, per_unit=False):
    shared = rng.normal(0, width**-0.5, (directions, matrices, hidden, width))
    mix = rng.standard_normal((directions, gates, matrices, hidden if per_unit else 1))
    return (mix[..., None] * shared[:, None]).sum(axis=2).reshape(directions, -1, width)


def feeds(feed):
    return [feed(seed) for seed in range(1, 21)]


@pytest.mark.parametrize("form", ["expand", "project"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_gates_that_are_shared_already_convert_exactly(op, variant, form):
    model, feed = recurrent(op, make_w=shared_weight, make_r=shared_weight, **VARIANTS[variant])
    result = shrink(model, f"gate-share:recurrent=true:form={form}", feeds(feed)).model
    assert error(model, result, feed(0)) < 1e-4
    assert interface(result) == interface(model)
    assert stored_numbers(result) < 0.4 * stored_numbers(model)
    assert kernels(result) == {op: 1} | ({"MatMul": 1} if form == "project" else {})


@pytest.mark.parametrize("form", ["expand", "project"])
@pytest.mark.parametrize(("matrices", "per_unit"), [(1, True), (2, False), (3, True)])
def test_richer_sharing(matrices, per_unit, form):
    make = partial(shared_weight, matrices=matrices, per_unit=per_unit)
    model, feed = recurrent(make_w=make, **VARIANTS["bidirectional"])
    spec = f"gate-share:matrices={matrices}:per-unit={per_unit}:form={form}"
    assert error(model, shrink(model, spec, feeds(feed)).model, feed(0)) < 1e-4
    assert error(model, shrink(model, "gate-share", feeds(feed)).model, feed(0)) > 0.1


@pytest.mark.parametrize("project", [False, True])
def test_batch_first_layers_keep_their_meaning(project):
    """onnxruntime does not load them, so ONNX's own evaluator runs them."""
    proto, feed = recurrent(make_w=shared_weight, layout=1, outputs=(0,))
    model = ir.from_proto(proto)
    layer = gates_of(find_layers(model)[0])
    share(Editor(model), [layer], nearest(layer.matrix(), np.ones(4), 1, False, None), project)
    remove_unused(model)
    expected, actual = (
        ReferenceEvaluator(m).run(None, feed(0)) for m in (proto, ir.to_proto(model))
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("matrices", [1, 2])
def test_the_fit_is_the_truncated_svd_of_the_gates_outputs(matrices):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((1, 7, 4 * 5)), rng.standard_normal((50, 7)) * np.arange(1, 8)
    slopes = np.array([0.25, 0.5, 0.25, 1])
    found, each = nearest(weight, slopes, matrices, False, (x.T @ x)[None]), slopes.repeat(5)
    by_gate = (x @ weight[0] * each).reshape(50, 4, 5).swapaxes(0, 1).reshape(4, -1)
    least = np.linalg.norm(np.linalg.svd(by_gate, compute_uv=False)[matrices:])
    assert np.linalg.norm(x @ (weight - found.matrix())[0] * each) == pytest.approx(least, rel=1e-4)
    assert found.error == pytest.approx(least / np.linalg.norm(by_gate), rel=1e-4)


def test_data_improves_the_start_of_stacked_layers():
    model, test = sequence_model(direction="bidirectional", layers=2), sequences(0, 100)
    fitted, blind = (shrink(model, "gate-share", data).model for data in (sequences(1, 300), None))
    assert error(model, fitted, test) < 0.8 * error(model, blind, test)


@pytest.mark.parametrize(("inputs", "products"), [(32, 0), (512, 1)])
def test_only_wide_inputs_are_projected(inputs, products):
    model, feed = recurrent(inputs=inputs, hidden=64)
    assert (
        kernels(shrink(model, "gate-share", [feed(1), feed(2), feed(3)]).model)["MatMul"]
        == products
    )


def test_without_training_the_gate_refuses_and_names_the_pipeline():
    with pytest.raises(onnxshrink.BudgetError, match="gate-share,finetune"):
        onnxshrink.optimize(sequence_model(), "gate-share", data=sequences(1, 100))


@pytest.mark.parametrize(
    ("op", "spec", "reason"),
    [("RNN", "gate-share", "one gate"), ("GRU", "gate-share:matrices=3", "no smaller")],
)
def test_layers_that_are_left(op, spec, reason):
    record = shrink(sequence_model(op), spec).report.passes[1]
    assert not record.changed and reason in record.untouched["rnn0"]


@pytest.mark.parametrize("form", ["expand", "project"])
@pytest.mark.parametrize("more", ["", ",quant"])
def test_a_saved_result_is_not_expanded_again(form, more):
    model, test = sequence_model(), sequences(0, 20)
    first = shrink(model, f"gate-share:recurrent=true:form={form}{more}", sequences(1, 100)).model
    again = shrink(first, "clean").model
    assert again.ByteSize() <= 1.02 * first.ByteSize() < (0.16 if more else 0.35) * model.ByteSize()
    np.testing.assert_allclose(run(again, test)[0], run(first, test)[0], atol=1e-3)


@pytest.mark.parametrize(("op", "form"), [("LSTM", "expand"), ("GRU", "project")])
def test_finetune_trains_the_free_parameters(op, form):
    pytest.importorskip("torch")
    model, data, test = sequence_model(op), sequences(1, 600), sequences(0, 100)
    spec = f"gate-share:form={form}"
    start, trained, small = (
        shrink(model, spec + more, data).model
        for more in ("", ",finetune:epochs=8", ",finetune:epochs=8,quant")
    )
    before, after = tensors(start), tensors(trained)
    assert op_types(start) == op_types(trained)
    free = [name for name in before if name.endswith(("_shared", "_gates"))]
    assert len(free) == 2 and all((before[name] != after[name]).any() for name in free)
    assert error(model, small, test) < 0.7 * error(model, start, test)
    assert small.ByteSize() < 0.45 * trained.ByteSize()
