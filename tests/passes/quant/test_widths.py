"""Other widths than eight bits, read back from the saved file."""

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.io.models import tensor_bytes
from tests.cases import CASES
from tests.helpers import error, integer_kernels, interface, kernels, run, shrink, tensors
from tests.kinds import KINDS
from tests.levels import bell, correlated, decoded, product
from tests.refusals import refuse_the_first

GRAPHS = CASES | KINDS


def steps(values):
    """The values as whole multiples of their smallest gap."""
    levels = np.unique(values.astype(float))
    gaps = (levels - levels[0]) / np.diff(levels).min()
    np.testing.assert_allclose(gaps, gaps.round(), atol=1e-2)
    return int(gaps.round().max()) + 1


@pytest.mark.parametrize("bits", range(2, 8))
@pytest.mark.parametrize("weights", ["symmetric", "asymmetric"])
def test_the_file_holds_b_bits_for_each_weight(bits, weights):
    weight = bell(251, 193)
    result = shrink(product(weight), f"quant:bits={bits}:mode=weight-only:weights={weights}").model
    found = decoded(result, 251)
    assert all(steps(column) <= 2**bits for column in found.T)
    assert np.sqrt(np.mean((found - weight) ** 2)) < 2.2 * 2**-bits * weight.std()
    assert 0 < result.ByteSize() - weight.size * bits / 8 < 2400


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("weights", ["symmetric", "asymmetric"])
@pytest.mark.parametrize("rows", [256, 200])
def test_blocks_give_the_same_on_their_kernel_and_in_standard_operators(bits, weights, rows):
    weight = bell(rows) * np.geomspace(1, 30, rows, dtype=np.float32)[:, None]
    model, passes = product(weight), f"quant:bits={bits}:block=32:weights={weights}"
    fast, portable = (shrink(model, passes, portable=each).model for each in (False, True))
    found = decoded(portable, rows)
    blocks = (found[start : start + 32, 7] for start in range(0, rows, 32))
    assert all(len(np.unique(block)) <= 2**bits for block in blocks)
    assert np.std(found[:32] - weight[:32]) < 2.2 * 2**-bits * weight[:32].std()
    assert kernels(fast) == {"MatMulNBits": 1}
    np.testing.assert_allclose(run(fast, {"x": np.eye(rows, dtype="f4")})[0], found, 1e-4, 1e-5)
    assert fast.ByteSize() < weight.size * (bits + 2.5) / 8 * 224 / 200


@pytest.mark.parametrize("options", ["bits=4", "bits=4:block=32", "bits=3:block=16"])
def test_a_tied_table_is_stored_once(options):
    model, feeds = CASES["tied_embedding"]()
    result = shrink(model, f"quant:{options}", feeds).model
    assert result.ByteSize() < 0.18 * model.ByteSize()
    assert error(model, result, feeds) < 0.3
    assert ("GatherBlockQuantized" in kernels(result)) == ("block" in options)


def test_a_decoder_gets_blocks_by_itself():
    model, feeds = CASES["tied_embedding"]()
    assert (
        kernels(shrink(model, "quant:bits=4", feeds, metric="perplexity").model)["MatMulNBits"] == 2
    )


def test_narrow_codes_are_unpacked_at_load_and_reach_integer_kernels():
    model, feeds = KINDS["residual_net"]()
    wide, narrow = (shrink(model, f"quant:mode=static:bits={n}", feeds).model for n in (8, 5))
    assert kernels(narrow) == kernels(wide) and integer_kernels(narrow)
    assert narrow.ByteSize() < 0.85 * wide.ByteSize()


@pytest.mark.parametrize("number", range(12))
def test_nameless_nodes_never_take_an_exporters_name(number):
    model = product(bell())
    model.graph.node[0].name = f"node_BitShift_{number}"
    names = [node.name for node in shrink(model, "quant:bits=3:mode=weight-only").model.graph.node]
    assert [name for name in names if name.startswith("node_")] == [f"node_BitShift_{number}"]


def test_sixteen_bits():
    weight = bell()
    model = product(weight)
    integers, halves = (shrink(model, f"quant:{o}").model for o in ("bits=16", "mode=float16"))
    assert np.abs(decoded(integers, 256) - weight).max() < np.abs(weight).max() / 65000
    np.testing.assert_array_equal(decoded(halves, 256), weight.astype(np.float16))
    assert max(integers.ByteSize(), halves.ByteSize()) < 0.51 * model.ByteSize()


@pytest.mark.parametrize("bits", [4, 8])
def test_fixed_point_has_only_powers_of_two_for_scales(bits):
    model, feeds = KINDS["residual_net"]()
    result = shrink(model, f"quant:mode=static:scale=pow2:bits={bits}", feeds).model
    scales = [a for name, a in tensors(result).items() if "scale" in name]
    assert len(scales) > 4 and all((np.frexp(a.astype(float))[0] == 0.5).all() for a in scales)
    assert error(model, result, feeds) < (0.08 if bits == 8 else 0.3)


def test_goal_size_spends_the_budget_on_codes_of_variable_length():
    model, new = product(bell(512, 256)), correlated(512, seed=2)
    loose, tight = (
        onnxshrink.optimize(model, "quant", data=correlated(512, 4096), goal="size", max_drop=limit)
        for limit in (8, 2)
    )
    assert loose.model.ByteSize() < tight.model.ByteSize() < model.ByteSize() / 5
    assert error(model, loose.model, new) < 0.09 and error(model, tight.model, new) < 0.023
    assert kernels(loose.model) == kernels(shrink(model, "quant", correlated(512, 4096)).model)


def test_after_a_refusal_bits_come_back_and_kernels_stay(monkeypatch):
    judged = refuse_the_first(monkeypatch)
    model = product(bell(512, 256))
    result = onnxshrink.optimize(model, "quant", data=correlated(512, 4096), goal="size").model
    refused, kept = map(tensor_bytes, judged)
    assert refused < kept < 0.8 * 512 * 256 and integer_kernels(result) == 1


def test_made_up_inputs_do_not_take_bits_away():
    result = onnxshrink.optimize(product(bell()), "quant", goal="size").model
    assert result.ByteSize() > bell().size


def test_an_lstm_gets_its_integer_kernel():
    model, feeds = KINDS["recurrent"]()
    for passes, portable in (("quant", False), ("quant:bits=6", False), ("quant", True)):
        result = shrink(model, passes, feeds, portable=portable).model
        assert ("DynamicQuantizeLSTM" in kernels(result)) != portable
        assert error(model, result, feeds) < 0.05


def test_an_lstm_with_a_matrix_of_zeros():
    model, feeds = KINDS["recurrent"]()
    recurrent = model.graph.initializer[1]
    recurrent.raw_data = bytes(len(recurrent.raw_data))
    result = shrink(model, "quant", feeds).model
    assert "DynamicQuantizeLSTM" in kernels(result) and error(model, result, feeds) < 0.05


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("options", ["bits=6", "bits=6:granularity=block"])
def test_every_graph(name, options):
    model, feeds = GRAPHS[name]()
    result = shrink(model, f"quant:{options}", feeds).model
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    assert error(model, result, feeds) < 0.12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("bits=1", "binarize"),
        ("bits=12", "2 to 8"),
        ("block=48", "16, 32"),
        ("block=32:granularity=tensor", "granularity=block"),
        ("bits=16:mode=static", "no static kernel"),
        ("scale=pow2:mode=dynamic", "mode=static"),
        ("mode=float16:bits=4", "no integers"),
    ],
)
def test_impossible_options(options, message):
    with pytest.raises(onnxshrink.UsageError, match=message):
        shrink(product(bell()), f"quant:{options}")
