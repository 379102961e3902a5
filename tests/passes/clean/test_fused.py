"""Fused operators and Einsum become plain ones that give what onnxruntime's own kernels do."""

from itertools import product

import numpy as np
import onnx
import pytest

from tests.cases import SAMPLES, Builder
from tests.helpers import error, kernels, matrices, op_types, saved_by_onnxruntime, shrink
from tests.kinds import info
from tests.reported import fused_bert, gains, tokens

WIDTH, LENGTH = 16, 6


def written_out(model, feeds, tolerance=1e-5):
    """The cleaned model, which must hold standard operators only."""
    result = shrink(model, "clean", feeds, metric="error")
    assert not result.report.passes[0].notes
    assert error(model, result.model, feeds) < tolerance
    assert not any(node.domain or node.op_type == "Einsum" for node in result.model.graph.node)
    onnx.checker.check_model(result.model)
    return result.model


def sequence(b):
    return b.input(LENGTH, WIDTH, dims=("N", "S", WIDTH))


ACTIVATIONS = {
    "Relu": {},
    "Tanh": {},
    "LeakyRelu": {"alpha": 0.2},
    "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
    "Clip": {"min": -0.5, "max": 0.7},
}


@pytest.mark.parametrize("opset", [10, 17])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_conv_with_a_residual_and_an_activation(activation, opset):
    b = Builder(0)
    x, parameters = b.input(8, 5, 5), list(ACTIVATIONS[activation].values()) or None
    operands = x, b.const(b.kernel(8, 8, 3)), b.const(b.noise(8)), x
    attributes = {"pads": [1] * 4, "activation": activation, "activation_params": parameters}
    b.fused("FusedConv", *operands, out="y", **attributes)
    written_out(*b.finish(opset=opset, y=("N", 8, 5, 5)))


@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu", "HardSigmoid"])
def test_gemm_with_an_activation(activation):
    b = Builder(0)
    x = b.op(
        "Gemm", b.input(8), b.const(b.matrix(12, 8)), b.const(b.noise(12)), transB=1, alpha=2.0
    )
    b.op("Neg", b.op(activation, x, **ACTIVATIONS[activation]), out="y")
    model, feeds = b.finish(y=("N", 12))
    saved = saved_by_onnxruntime(model, "EXTENDED")
    assert op_types(saved)["FusedGemm"]
    written_out(saved, feeds)


@pytest.mark.parametrize("flags", list(product((0, 1), repeat=4)))
def test_matmul_with_transposes_and_a_scale(flags):
    b, names = Builder(0), ("transA", "transB", "transBatchA", "transBatchB")
    x = b.feed("x", b.noise(SAMPLES, 3, 3, 3, 3, scale=1), (1, 3, 3, 3, 3))
    x = b.op("Squeeze", x, b.ints(0))
    attributes = dict(zip(names, flags, strict=True))
    b.fused("FusedMatMul", x, b.op("Tanh", x), alpha=0.5, out="y", **attributes)
    written_out(*b.finish(y=(3, 3, 3, 3)))


@pytest.mark.parametrize("op_type", ["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
def test_a_gelu_is_fused_again_at_load(op_type):
    b = Builder(0)
    bias = [b.const(b.noise(WIDTH))] if op_type in ("BiasGelu", "FastGelu") else []
    (x,) = b.fused(op_type, b.matmul(sequence(b), WIDTH, WIDTH), *bias)
    b.matmul(x, WIDTH, WIDTH, "y")
    model, feeds = b.finish(y=("N", "S", WIDTH))
    assert kernels(written_out(model, feeds)) == kernels(model)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("opset", [11, 17, 18])
@pytest.mark.parametrize("kind", ["", "Simplified"])
def test_layer_norms(kind, opset, dtype):
    b = Builder(0, dtype=dtype)
    x = b.op("Mul", sequence(b), b.const(200))  # Its squares are too large for float16.
    parameters = gains(b, WIDTH)[: 1 if kind else 2]
    operands = x, b.op("Abs", x), *parameters, b.const(b.noise(WIDTH))
    b.fused(f"Skip{kind}LayerNormalization", *operands, outputs=4, epsilon=1e-3)
    x, b.nodes[-1].output[1:] = b.nodes[-1].output[0], ["", "", "sum"]
    b.op(f"{kind}LayerNormalization", x, *parameters, out="y")
    shape = ("N", "S", WIDTH)
    model, feeds = b.finish(opset=opset, y=shape, sum=shape)
    result = written_out(model, feeds, 1e-5 if dtype is np.float32 else 3e-3)
    assert dtype is np.float16 or not kernels(result)["ReduceMean"]


def test_embeddings_at_given_positions_under_a_mask_with_holes():
    b = Builder(0)
    ids, _, mask = tokens(b, 0, 50)
    b.feeds[mask][:, 1] = 0
    positions = b.feed("positions", b.feeds[ids] % 20, ("N", "S"))
    tables = [b.const(b.noise(rows, WIDTH)) for rows in (50, 20)]
    operands = ids, "", *tables, "", *gains(b, WIDTH), mask, positions
    _, lengths, total = b.fused("EmbedLayerNormalization", *operands, outputs=3, out="y")
    b.op("Cast", lengths, to=1, out="lengths")
    b.op("Neg", total, out="total")
    shape = ("N", "S", WIDTH)
    written_out(*b.finish(y=shape, lengths=("N",), total=shape))


def attention(mask, cached=0, **attributes):
    """``mask`` makes its input from a generator and the number of tokens, the cached included."""
    b, total = Builder(0), cached + LENGTH
    columns = sum(attributes.get("qkv_hidden_sizes", [3 * WIDTH]))
    operands = [sequence(b), b.const(b.matrix(WIDTH, columns)), b.const(b.noise(columns)), "", ""]
    if mask:
        operands[3] = b.feed("mask", mask(b.rng, total).astype(np.int32))
    if cached:
        past = b.feed("past", b.noise(SAMPLES, 2, 2, cached, WIDTH // 2, scale=1))
        operands[4] = b.op("Transpose", past, perm=[1, 0, 2, 3, 4])
    else:
        operands.append(b.feed("bias", b.noise(SAMPLES, 2, LENGTH, total, scale=1)))
    outputs = {"y": ("N", "S", "width")}
    _, *present = b.fused(
        "Attention", *operands, outputs=1 + bool(cached), num_heads=2, out="y", **attributes
    )
    if cached:
        b.op("Transpose", *present, perm=[1, 0, 2, 3, 4], out="present")
        outputs["present"] = ("N", 2, 2, "total", WIDTH // 2)
    return b.finish(opset=12 if cached else 17, **outputs)


MASKS = {
    "none": None,
    "lengths": lambda rng, total: rng.integers(1, total + 1, SAMPLES),
    "left padding": lambda rng, total: np.arange(total) >= rng.integers(total, size=(SAMPLES, 1)),
    "pairs": lambda rng, total: (
        (rng.random((SAMPLES, LENGTH, total)) < 0.7) | (np.arange(total) < 1)
    ),
}


@pytest.mark.parametrize("cached", [0, 3])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention(mask, causal, cached):
    # A query that sees only padding has its scores rounded beside -10000.
    written_out(*attention(mask, cached, unidirectional=causal), tolerance=1e-3)


def test_attention_with_its_own_sizes_scale_and_filter():
    options = {"qkv_hidden_sizes": [8, 8, 24], "scale": 0.7, "mask_filter_value": -2.0}
    written_out(*attention(MASKS["lengths"], **options))


def test_attention_with_starts_in_its_mask_stays():
    b = Builder(0)
    ends = b.feed("ends", b.rng.integers(3, LENGTH, SAMPLES).astype(np.int32))
    mask = b.op("Concat", ends, b.op("Sign", ends), axis=0)
    weights = b.const(b.matrix(WIDTH, 3 * WIDTH)), b.const(b.noise(3 * WIDTH))
    b.fused("Attention", sequence(b), *weights, mask, num_heads=2, out="y")
    model, feeds = b.finish(y=("N", "S", WIDTH))
    result = shrink(model, "clean", feeds)
    assert op_types(result.model)["Attention"] and not result.report.passes[0].notes


def test_layers_that_share_a_packed_weight_share_its_parts():
    b = Builder(0)
    weights = b.const(b.matrix(WIDTH, 3 * WIDTH)), b.const(b.noise(3 * WIDTH))
    (x,) = b.fused("Attention", sequence(b), *weights, num_heads=2)
    b.fused("Attention", x, *weights, num_heads=2, out="y")
    assert len(matrices(written_out(*b.finish(y=("N", "S", WIDTH))))) == 3


def test_a_fused_layer_is_excluded_by_its_name_in_the_file():
    model, feeds = fused_bert(0)
    untouched = shrink(model, "quant", feeds, exclude="Attention_1").report.passes[-1].untouched
    assert sum(why == "excluded" for why in untouched.values()) == 3


def test_fused_operators_inside_a_branch():
    b, inner = Builder(0), Builder(1, "inner_")
    x = b.input(8)
    inner.fused("FusedGemm", x, b.const(b.matrix(8, 8)), activation="Tanh", out="z")
    branch = inner.graph(info("z", ("N", 8)))
    condition = b.op("Greater", b.op("ReduceSum", x, keepdims=0), b.const(0))
    b.fused("Gelu", b.op("If", condition, then_branch=branch, else_branch=branch), out="y")
    assert "FusedGemm" not in str(written_out(*b.finish(y=("N", 8))).graph.node).replace(
        "_FusedGemm", ""
    )


def einsum(equation, first, second):
    """Each operand is an input, if its shape starts with the batch, or else a weight."""
    b = Builder(0)
    operands = [
        b.feed(name, b.noise(SAMPLES, *shape[1:], scale=1))
        if shape[0] == "N"
        else b.const(b.noise(*shape))
        for name, shape in (("a", first), ("b", second))
    ]
    b.op("Einsum", *operands, equation=equation, out="y")
    model, feeds = b.finish(y=None)
    return onnx.shape_inference.infer_shapes(model), feeds


@pytest.mark.parametrize(
    "case",
    [
        ("abc,cde->abde", ("N", 3, 4), (4, 5, 6)),
        ("abcd,cde->abe", ("N", 3, 4, 5), (4, 5, 6)),
        ("abcd,edfc->afbe", ("N", 3, 4, 5), (6, 5, 2, 4)),
        ("oi, nihw -> nohw", (5, 4), ("N", 4, 2, 3)),
        ("...i,oi->...o", ("N", 3, 4), (5, 4)),
        ("...i,io", ("N", 3, 4), (4, 5)),
        ("aecd,abcd->acbe", ("N", 3, 4, 5), ("N", 2, 4, 5)),
        ("acbe,aecd->abcd", ("N", 4, 2, 3), ("N", 3, 4, 5)),
        ("...qd,...kd->...qk", ("N", 4, 2, 3), ("N", 4, 5, 3)),
    ],
    ids=lambda case: case[0],
)
def test_einsum(case):
    assert op_types(written_out(*einsum(*case)))["MatMul"] == 1


@pytest.mark.parametrize(
    "case",
    [
        ("nii,io->no", ("N", 4, 4), (4, 5)),
        ("nti,io->no", ("N", 3, 4), (4, 5)),
        ("nhi,hio->nho", ("N", 3, 4), (3, 4, 5)),
        ("ni,nj->nij", ("N", 3), ("N", 4)),
    ],
    ids=lambda case: case[0],
)
def test_an_einsum_that_is_no_plain_product_stays(case):
    model, feeds = einsum(*case)
    result = shrink(model, "clean", feeds)
    assert op_types(result.model) == {"Einsum": 1} and not result.report.passes[0].notes
