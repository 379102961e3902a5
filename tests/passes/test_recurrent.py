"""svd and prune on recurrent layers."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import onnxshrink
from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.calibration.recurrent_steps import step_inputs
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import load_samples
from onnxshrink.layers.layer import find_layers
from onnxshrink.layers.recurrent import gates_of
from tests.helpers import error, interface, kernels, run, shrink, tensors
from tests.recurrent_nets import (
    STEPS,
    VARIANTS,
    recurrent,
    sequence_model,
    sequences,
    stored_numbers,
)

NETS = {
    "LSTM": {},
    "final state only": {"history": False},
    "stacked both ways": {"direction": "bidirectional", "layers": 2},
    "GRU": {"op": "GRU", "linear_before_reset": 1, "direction": "reverse"},
    "GRU, reset first": {"op": "GRU"},
    "RNN": {"op": "RNN", "history": False},
}


def low_rank(rng, directions, gates, hidden, width, rank=8, bases=1):
    left = rng.standard_normal((directions, gates * hidden, rank))
    return left @ rng.normal(0, (rank * width) ** -0.5, (bases, rank, width))


def low_rank_each_way(rng, directions, *sizes):
    return low_rank(rng, directions, *sizes, bases=directions)


@pytest.mark.parametrize("variant", ["plain", "reverse", "bidirectional"])
def test_step_inputs_give_back_the_states_of_an_rnn(variant):
    proto, feed = recurrent("RNN", **VARIANTS[variant])
    model, batch = ir.from_proto(proto), feed(0, batch=6)
    samples = load_samples([batch], inputs_of(model))
    total = 0
    for layer in map(gates_of, find_layers(model)):
        ((inputs, mask),) = step_inputs(model, ActivationCache(model, samples), layer)
        total += inputs @ layer.matrix()[:, None] + layer.bias()[:, None, None]
    real = 1 if mask is None else mask[..., None]
    expected = run(proto, batch)[0].transpose(1, 2, 0, 3)
    np.testing.assert_allclose(np.tanh(total) * real, expected, atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_matrices_of_low_rank_split_exactly(op, variant):
    model, feed = recurrent(op, make_w=low_rank, make_r=low_rank_each_way, **VARIANTS[variant])
    result = shrink(model, "svd:rank=8", [feed(seed) for seed in range(1, 21)]).model
    assert error(model, result, feed(0)) < 1e-3
    assert interface(result) == interface(model)
    assert stored_numbers(result) < 0.55 * stored_numbers(model)
    assert kernels(result) == {"MatMul": 1, op: 1}


@pytest.mark.parametrize("net", NETS)
def test_svd_does_better_with_data(net):
    model, test = sequence_model(**NETS[net]), sequences(0, 100)
    fitted, blind = (shrink(model, "svd:rank=16", data).model for data in (sequences(1, 300), None))
    assert error(model, fitted, test) < 0.6 * error(model, blind, test)


@pytest.mark.parametrize("net", ["LSTM", "final state only"])
@pytest.mark.parametrize("goal", ["speed", "size"])
@pytest.mark.parametrize("max_drop", [50, "off"])
def test_the_recurrent_matrix_is_split_only_for_size(net, goal, max_drop):
    model, data = sequence_model(**NETS[net]), sequences(1, 300)
    result = onnxshrink.optimize(model, "svd", data=data, goal=goal, max_drop=max_drop)
    assert ("rnn0:2" in result.report.passes[1].changed) == (goal == "size")


def test_factors_are_quantized_and_stay_factors():
    model, data, test = sequence_model(), sequences(1, 300), sequences(0, 100)
    split, small = (shrink(model, "svd:rank=24" + more, data).model for more in ("", ",quant"))
    assert error(split, small, test) < 0.05
    assert small.ByteSize() < 0.5 * split.ByteSize()
    for saved in (split, small):
        assert shrink(saved, "clean").model.ByteSize() <= 1.02 * saved.ByteSize()


def test_finetune_trains_all_factors():
    pytest.importorskip("torch")
    model, data, test = sequence_model(), sequences(1, 600), sequences(0, 100)
    start, trained = (
        shrink(model, "svd:rank=4" + m, data).model for m in ("", ",finetune:epochs=8")
    )
    before, after = tensors(start), tensors(trained)
    factors = [name for name in before if name.endswith(("_a", "_b"))]
    assert len(factors) >= 4 and all((before[name] != after[name]).any() for name in factors)
    assert error(model, trained, test) < 0.97 * error(model, start, test)


@pytest.mark.parametrize("net", NETS)
def test_prune_narrows_units_and_inputs_and_refits_the_gates(net):
    model, data, test = sequence_model(**NETS[net]), sequences(1, 400), sequences(0, 100)
    spec = "prune:keep=0.5:scope=layer:align=8"
    fitted, cut = (shrink(model, spec + more, data).model for more in ("", ":refit=false"))
    node = next(node for node in fitted.graph.node if node.name == "rnn0")
    assert [tensors(fitted)[name].shape[2] for name in node.input[1:3]] == [32, 24]
    assert error(model, fitted, test) < 0.6 * error(model, cut, test)


def test_inputs_that_repeat_others_cost_nothing():
    """The head cannot make up for errors in the gates, so only their own refit can pass this."""
    model = sequence_model(direction="bidirectional")
    for tensor in model.graph.initializer:
        if tensor.dims[-1] == 64 and len(tensor.dims) < 3:
            array = tensors(model)[tensor.name]
            tensor.raw_data = np.tile(array[..., :32], 2).tobytes()
    shape = STEPS, 2, "N", 48  # As an output, the states keep their width.
    model.graph.output.append(helper.make_tensor_value_info("states0", TensorProto.FLOAT, shape))
    result = shrink(model, "prune:keep=0.5", sequences(1, 400)).model
    assert stored_numbers(result) < 0.8 * stored_numbers(model)
    assert error(model, result, sequences(0, 100)) < 0.03


@pytest.mark.parametrize("net", ["LSTM", "final state only"])
def test_prune_within_a_budget(net):
    model = sequence_model(**NETS[net])
    result = onnxshrink.optimize(model, "prune", data=sequences(1, 400), max_drop=25).model
    assert stored_numbers(result) < 0.75 * stored_numbers(model)
    assert error(model, result, sequences(0, 100)) < 0.3
