import importlib.util

import numpy as np
import onnx
import pytest
from scipy import linalg

import onnxshrink
from onnxshrink import BudgetError, UsageError
from onnxshrink.solve.circulant import nearest, nearest_in_output
from tests.cases import CASES, Builder
from tests.helpers import error, interface, kernels, op_types, run, shrink, tensors
from tests.kinds import KINDS
from tests.recurrent_nets import recurrent, sequence_model, sequences

FORMS = ("matmul", "dft", "dense")
AWKWARD = (
    *("shared_weight", "tied_embedding", "old_opset", "if_subgraph", "loop_body", "odd_names"),
    *("weights_behind_nodes", "weight_stored_as_bfloat16", "weight_is_also_an_output", "encoder"),
    *("intermediate_outputs", "fixed_batch_one", "mobile_block", "oldest_opset", "gemm_alpha_beta"),
)
every_form = pytest.mark.parametrize("form", FORMS)
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def blocks(inputs, outputs, block, seed=0):
    rng, rows, columns = np.random.default_rng(seed), -(-inputs // block), -(-outputs // block)
    vectors = rng.normal(0, inputs**-0.5, (rows, columns, block))
    whole = np.block([[linalg.circulant(vector) for vector in row] for row in vectors])
    return whole[:inputs, :outputs]


def dense(weight, x=None, opset=17, dtype=np.float32):
    b = Builder(0, dtype=dtype)
    source = b.input(len(weight)) if x is None else b.feed("x", x.astype(dtype))
    b.op("Gemm", source, b.const(weight.T), b.const(b.noise(weight.shape[1])), out="y", transB=1)
    return b.finish(opset, y=("N", weight.shape[1]))


def matrix_of(model, inputs):
    (y,) = run(model, {"x": np.eye(inputs + 1, inputs, dtype=np.float32)})
    return y[:-1] - y[-1]


def record(result):
    return next(each for each in result.report.passes if each.spec.startswith("circulant"))


def check_exact(model, feeds, spec, tolerance=1e-5, **options):
    result = onnxshrink.optimize(model, spec, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    assert all("exact" in line for line in record(result).changed.values())
    assert record(result).changed and error(model, result.model, feeds) < tolerance
    return result


def least_squares(weight, block, x):
    """The best matrix for the inputs ``x``, with one unknown for each diagonal of each block."""
    a, b = np.indices(weight.shape)
    labels = ((a // block) * 1000 + b // block) * 1000 + (b - a) % block
    basis = (labels == np.unique(labels)[:, None, None]).astype(float)
    design = (x @ basis).reshape(len(basis), -1).T
    return np.tensordot(np.linalg.lstsq(design, (x @ weight).ravel())[0], basis, 1)


@pytest.mark.parametrize("shape", [(8, 8, 8), (12, 8, 4), (11, 14, 4), (5, 13, 13), (20, 3, 7)])
def test_fits_are_those_of_least_squares(shape):
    inputs, outputs, block = shape
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((inputs, outputs)).astype(np.float32)
    x = (rng.standard_normal((99, inputs)) * rng.uniform(0.2, 3, inputs) + 1).astype(np.float32)
    blind = nearest(weight[None], block).matrix()[0]
    np.testing.assert_allclose(blind, least_squares(weight, block, np.eye(inputs)), atol=1e-5)
    fitted = nearest_in_output(weight[None], block, (x.T @ x)[None]).matrix()[0]
    np.testing.assert_allclose(fitted, least_squares(weight, block, x), atol=1e-3)


@every_form
@pytest.mark.parametrize(
    "shape",
    [
        (256, 256, 256),
        (100, 100, 100),
        (263, 263, 263),
        (70, 50, 16),
        (30, 96, 96),
        (45, 63, 9),
        (8, 6, 2),
    ],
)
def test_a_circulant_layer_is_found_and_kept_exact(shape, form):
    inputs, outputs, block = shape
    model, feeds = dense(blocks(*shape))
    result = check_exact(model, feeds, f"circulant:form={form}")
    assert record(result).changed == {"Gemm_0": f"blocks of {block}, exact: {form}"}
    free = -(-inputs // block) * -(-outputs // block) * block
    assert result.model.ByteSize() < 4 * (free + outputs) + 3000
    # All that follows from the vectors is computed at load.
    assert not kernels(result.model).keys() & {"Range", "Cos", "Einsum", "Mod", "Neg"}
    assert kernels(result.model)["DFT"] == 2 * (form == "dft")


def test_the_default_form_is_the_one_that_measures_fastest(monkeypatch):
    model, _ = dense(blocks(64, 64, 16))
    for form, op_type in zip(FORMS, ("Einsum", "DFT", "Gather"), strict=True):

        def latencies(models, *_, op_type=op_type):
            return [1 - any(node.op_type == op_type for node in each.graph) for each in models]

        monkeypatch.setattr("onnxshrink.passes.circulant.autotune.latencies", latencies)
        assert record(shrink(model, "circulant")).changed["Gemm_0"].endswith(form)


@every_form
def test_a_folded_batch_norm_does_not_hide_the_structure(form):
    b = Builder(0)
    gains = b.rng.choice([-2, 0.5, 1, 3], 90)
    x = b.op("MatMul", b.input(100), b.const(blocks(100, 90, 32)))
    b.op("Mul", b.batch_norm(x, 90), b.const(gains), out="y")
    check_exact(*b.finish(y=("N", 90)), f"circulant:form={form}")


def test_one_wrong_entry_is_not_exact():
    weight = blocks(64, 64, 64)
    weight[40, 7] += 1e-3
    (line,) = record(shrink(dense(weight)[0], "circulant:block=full")).changed.values()
    assert "exact" not in line


@every_form
@pytest.mark.parametrize("opset", [9, 21])
def test_batch_and_sequence_stay_dynamic(form, opset):
    b = Builder(0)
    x = b.input(5, 72, dims=("N", "T", 72))
    b.op("Add", b.op("MatMul", x, b.const(blocks(72, 40, 16))), b.const(b.noise(40)), out="y")
    model, feeds = b.finish(opset, 10, y=("N", "T", 40))
    result = check_exact(model, feeds, f"circulant:form={form}", portable=True).model
    assert {node.domain for node in result.graph.node} == {""}
    for shape in [(1, 1, 72), (3, 7, 72), (0, 2, 72), (2, 0, 72)]:
        feed = {"x": b.noise(*shape)}
        np.testing.assert_allclose(run(result, feed), run(model, feed), atol=1e-5)


@every_form
@pytest.mark.parametrize(
    ("size", "attributes", "only_dense"),
    [
        ((5, 6), {}, False),
        ((7,), {"strides": [2]}, False),
        ((5, 6), {"strides": [2, 3]}, False),
        ((5, 6), {"pads": [1, 0, 0, 2]}, True),
        ((5, 6), {"group": 2}, True),
    ],
)
def test_pointwise_convolutions(size, attributes, only_dense, form):
    b, groups = Builder(0), attributes.get("group", 1)
    weight = np.concatenate([blocks(40, 24, 16, seed).T for seed in range(groups)])
    kernel = b.const(weight.reshape(*weight.shape, *[1] * len(size)))
    x, bias = b.input(40 * groups, *size), b.const(b.noise(len(weight)))
    b.op("Conv", x, kernel, bias, out="y", **attributes)
    model, feeds = b.finish(y=["N", len(weight), *"HW"[: len(size)]])
    result = check_exact(model, feeds, f"circulant:form={form}").model
    assert op_types(result)["Conv"] == (only_dense or form == "dense")


@every_form
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-5)])
def test_other_float_types(dtype, tolerance, form):
    check_exact(*dense(blocks(64, 48, 16), dtype=dtype), f"circulant:form={form}", tolerance)


@every_form
def test_readers_of_one_weight_share_its_vectors(form):
    b = Builder(0)
    weight = b.const(blocks(64, 64, 16))
    x = b.op("Tanh", b.op("MatMul", b.input(64), weight))
    b.op("Gemm", b.op("Tanh", b.op("MatMul", x, weight)), weight, out="y", transB=1)
    result = check_exact(*b.finish(y=("N", 64)), f"circulant:form={form}")
    assert len(record(result).changed) == 3
    assert [t.size for t in tensors(result.model).values() if t.size > 64] == [64 * 64 // 16]


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_each_gate_of_a_recurrent_layer_has_its_own_blocks(op):
    def weight(_, directions, gates, hidden, width):
        each = [blocks(width, hidden, 16, seed).T for seed in range(directions * gates)]
        return np.reshape(each, (directions, -1, width))

    model, feed = recurrent(op, 50, 40, weight, weight, direction="bidirectional")
    result = check_exact(model, feed(0), "circulant:form=matmul")
    assert set(record(result).changed.values()) == {"blocks of 16, exact: dense (recurrent)"}
    assert result.model.ByteSize() < model.ByteSize() / 4


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_data_brings_a_recurrent_layer_closer(op):
    model, feeds = sequence_model(op, "bidirectional"), sequences(0, 400)
    fitted, blind = (
        shrink(model, "circulant:block=4", d, exclude="*MatMul*") for d in (feeds, None)
    )
    assert error(model, fitted.model, feeds) < 0.6 * error(model, blind.model, feeds)


@every_form
def test_without_data_it_starts_from_the_nearest_matrix(form):
    weight = np.random.default_rng(0).standard_normal((22, 13))
    result = shrink(dense(weight)[0], f"circulant:block=8:form={form}").model
    expected = least_squares(weight, 8, np.eye(22))
    np.testing.assert_allclose(matrix_of(result, 22), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 60_000), (60_000, 4)])
def test_a_thin_matrix_is_never_padded_to_its_square(shape):
    b = Builder(0)
    rows, columns = np.indices(shape)
    weight = b.noise(max(shape))[columns - rows]
    b.op("MatMul", b.feed("x", b.noise(3, shape[0])), b.const(weight), out="y")
    model, feeds = b.finish(y=("N", shape[1]))
    result = check_exact(model, feeds, "circulant:form=dense")
    assert result.model.ByteSize() < 0.26 * model.ByteSize()


def test_data_finds_the_blocks_that_matter():
    rng = np.random.default_rng(0)
    x = np.c_[rng.standard_normal((2000, 8)) + 3, np.ones((2000, 56))]
    weight = np.r_[blocks(8, 64, 16), rng.standard_normal((56, 64))]
    model, feeds = dense(weight, x)
    fitted, blind = (shrink(model, "circulant:block=16", data).model for data in (feeds, None))
    np.testing.assert_allclose(*(run(m, feeds)[0] for m in (model, fitted)), atol=0.05)
    assert error(model, blind, feeds) > 0.5


def classifier(first=None):
    b = Builder(0)
    x = b.feed("x", b.noise(1500, 6, scale=1) @ b.noise(6, 64, scale=0.4))
    x = b.op("MatMul", x, b.const(b.matrix(64, 96) if first is None else first))
    b.dense(b.op("Relu", b.dense(b.op("Relu", x), 96, 96)), 96, 10, "y")
    return b.finish(y=("N", 10))


def test_without_training_the_gate_names_the_pipeline():
    model, feeds = classifier()
    with pytest.raises(BudgetError, match="circulant,finetune"):
        onnxshrink.optimize(model, "circulant", data=feeds)


def test_without_training_ordinary_layers_beside_a_circulant_one_stay():
    model, feeds = classifier(blocks(64, 96, 32))
    result = check_exact(model, feeds, "circulant", data=feeds)
    assert list(record(result).changed) == ["MatMul_0"]
    assert record(result).untouched["Gemm_2"] == "not circulant, and no training follows"


def test_excluded_layers_and_small_heads_stay():
    model, feeds = classifier()
    result = shrink(model, "circulant:block=16", feeds, exclude="MatMul_0")
    assert list(record(result).changed) == ["Gemm_2"]
    kept = [tensors(result.model)[name] for name in ("const_0", "const_3")]
    np.testing.assert_equal(kept, [tensors(model)[name] for name in ("const_0", "const_3")])


@pytest.mark.parametrize("option", ["block=1", "block=half", "block=2.5", "form=fft"])
def test_bad_options_are_refused(option):
    with pytest.raises(UsageError, match=r"or full|'dense'"):
        shrink(dense(np.eye(4))[0], f"circulant:{option}")


@every_form
@pytest.mark.parametrize("block", [4, 32])
def test_the_file_stays_small_through_quant_and_clean(form, block):
    model, feeds = dense(blocks(256, 256, block))
    plain = shrink(model, f"circulant:form={form}").model
    packed = onnxshrink.optimize(model, f"circulant:form={form},quant", data=feeds).model
    assert packed.ByteSize() < plain.ByteSize() - 2.5 * 256 * 256 / block
    assert error(model, packed, feeds) < 0.015
    assert kernels(packed) == kernels(plain)
    for saved in (plain, packed):
        again = shrink(saved, "clean").model
        assert again.ByteSize() < saved.ByteSize() + 600
        assert error(saved, again, feeds) < 1e-5


@needs_torch
@every_form
def test_finetune_wins_quality_back(form):
    model, feeds = classifier()
    spec = f"circulant:block=8:form={form}"
    start, trained = (
        shrink(model, spec + tail, feeds).model for tail in ("", ",finetune:epochs=6")
    )
    assert error(model, trained, feeds) < 0.9 * error(model, start, feeds)
    assert abs(trained.ByteSize() - start.ByteSize()) < 100


@needs_torch
@every_form
@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("shape", [(24, 20, 2), (48, 41, 3), (40, 24, 8), (131, 131, 131)])
def test_the_saved_file_trains_and_stays_circulant(shape, cleaned, form):
    import torch

    inputs, _, block = shape
    model, feeds = dense(blocks(*shape))
    saved = shrink(model, f"circulant:form={form}").model
    module = onnxshrink.to_torch(shrink(saved, "clean").model if cleaned else saved)
    y = module(torch.from_numpy(feeds["x"]))
    np.testing.assert_allclose(y.detach(), run(model, feeds)[0], atol=1e-4)
    assert len(module.weights) == 2
    y.square().mean().backward()
    torch.optim.Adam(module.parameters(), 0.01).step()
    matrix = matrix_of(onnxshrink.from_torch(module), inputs).astype(np.float32)
    assert np.abs(matrix - blocks(*shape)).max() > 1e-3
    np.testing.assert_allclose(nearest(matrix[None], block).matrix()[0], matrix, atol=1e-5)


@pytest.mark.parametrize("name", AWKWARD)
def test_all_forms_agree_on_awkward_graphs(name):
    model, feeds = (CASES | KINDS)[name]()
    whole, fast = (shrink(model, f"circulant:block=4:form={f}").model for f in ("dense", "matmul"))
    for result in (whole, fast):
        onnx.checker.check_model(result, full_check=True)
        assert interface(result) == interface(model)
    assert error(whole, fast, feeds) < (1e-2 if "float16" in name else 1e-4)
