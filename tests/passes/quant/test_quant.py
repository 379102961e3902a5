import numpy as np
import pytest

import onnxshrink
from tests.cases import CASES, Builder
from tests.helpers import error, integer_kernels, kernels, op_types, run, shrink, tensors
from tests.kinds import KINDS

GRAPHS = CASES | KINDS


def weight_codes(model):
    """Each int8 weight, with the axis that its kernel sums over first."""
    stored = {
        k: v.astype(int) for k, v in tensors(model).items() if v.dtype == np.int8 and v.ndim > 1
    }
    axes = dict.fromkeys(stored, 0)
    for node in model.graph.node:
        if node.input and node.input[0] in stored:
            first = node.op_type == "Transpose" or [a.i for a in node.attribute] == [0]
            axes[node.input[0]] = int(first)
    for name, codes in stored.items():
        yield np.moveaxis(codes, 1, -1).reshape(len(codes), -1).T if axes[name] else codes


@pytest.mark.parametrize("passes", ["static", "dynamic", "static:rounding=nearest"])
@pytest.mark.parametrize(
    "name", ["u8s8_saturation", "odd_sizes", "gemm_alpha_beta", "residual_net"]
)
def test_no_input_can_saturate(name, passes):
    if (name, passes) == ("residual_net", "dynamic"):
        name = "attention_mask"
    model, feeds = GRAPHS[name]()
    found = list(weight_codes(shrink(model, f"quant:mode={passes}", feeds).model))
    assert found
    for codes in found:
        end = len(codes) // 2 * 2
        assert np.abs(codes[0:end:2] + codes[1:end:2]).max() <= 128
        assert codes.min() >= -127 and np.abs(codes).max() >= 64


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("options", ["", ":weights=asymmetric", ":activations=symmetric"])
@pytest.mark.parametrize(
    "name", ["intermediate_outputs", "dynamic_shapes", "encoder", "residual_net", "mobile_block"]
)
def test_static_layers_all_reach_integer_kernels(name, options, portable):
    model, feeds = GRAPHS[name]()
    result = shrink(model, f"quant:mode=static{options}", feeds, portable=portable)
    products = sum(op_types(model)[op_type] for op_type in ("Conv", "Gemm", "MatMul"))
    assert integer_kernels(result.model) == result.report.integer_layers == products
    assert not portable or {node.domain for node in result.model.graph.node} == {""}


def test_a_residual_net_stays_on_integers_throughout():
    model, feeds = KINDS["residual_net"]()
    found = kernels(shrink(model, "quant:mode=static", feeds).model)
    assert (found["QuantizeLinear"], found["QLinearAdd"], found["DequantizeLinear"]) == (1, 2, 0)


def test_without_data_products_are_dynamic_and_convolutions_stay_in_float():
    model, _ = KINDS["encoder"]()
    found = kernels(shrink(model, "quant").model)
    assert found["DynamicQuantizeMatMul"] + found["MatMulIntegerToFloat"] == 2
    assert (found["Gelu"] + found["BiasGelu"], found["SkipLayerNormalization"]) == (1, 0)
    model, _ = CASES["asymmetric_padding"]()
    result = shrink(model, "quant").model
    assert kernels(result) == kernels(model)
    assert result.ByteSize() < 0.27 * model.ByteSize()


def test_a_table_is_decoded_row_by_row():
    model, _ = KINDS["encoder"]()
    result = shrink(model, "quant").model
    (table,) = (name for name, array in tensors(result).items() if array.shape == (500, 128))
    assert tensors(result)[table].dtype == np.int8
    assert [node.op_type for node in result.graph.node if table in node.input] == ["Gather"]


def test_an_excluded_layer_between_integer_ones_stays_exact():
    model, feeds = KINDS["residual_net"]()
    result = shrink(model, "quant:mode=static", feeds, exclude="Conv_6").model
    assert kernels(result)["QLinearConv"] == 4
    original = tensors(model)[model.graph.node[6].input[1]]
    assert any(np.array_equal(original, array) for array in tensors(result).values())


def test_layers_that_integers_would_slow_keep_their_float_kernel():
    b = Builder(0)
    b.conv(
        b.op("HardSwish", b.conv(b.input(256, 16, 16), 256, 256, group=256)),
        256,
        256,
        group=32,
        out="y",
    )
    model, feeds = b.finish(y=("N", 256, 16, 16))
    result = shrink(model, "quant", feeds)
    assert integer_kernels(result.model) == 0
    assert result.model.ByteSize() < 0.45 * model.ByteSize()


def test_weight_only_rounding_is_the_closed_form():
    b = Builder(0)
    weight = b.matrix(64, 48)
    b.op("MatMul", b.input(64), b.const(weight), out="y")
    result = shrink(b.finish(y=("N", 48))[0], "quant:mode=weight-only:rounding=nearest").model
    scale = np.abs(weight).max(axis=0) / 127
    (found,) = run(result, {"x": np.eye(64, dtype=np.float32)})
    np.testing.assert_allclose(found, np.rint(weight / scale) * scale, rtol=1e-6)


@pytest.mark.parametrize("with_data", [True, False])
def test_feedback_beats_nearest_on_smooth_positive_inputs(with_data):
    b = Builder(0)
    x = b.noise(64, 32, 1, 1, scale=1.0) + b.noise(64, 32, 6, 6, scale=0.2)
    b.conv(b.op("Relu", b.feed("x", x)), 32, 32, out="y")
    model, feeds = b.finish(y=("N", 32, 6, 6))
    fed, nearest = (
        error(
            model,
            shrink(
                model, f"quant:mode=weight-only:rounding={how}", feeds if with_data else None
            ).model,
            feeds,
        )
        for how in ("feedback", "nearest")
    )
    assert fed < 0.7 * nearest


def uneven_depthwise():
    b = Builder(0)
    gains = np.geomspace(0.02, 1, 64)[:, None, None, None]
    wide = b.op("Conv", b.input(32, 8, 8), b.const(b.kernel(64, 32, 1) * gains))
    wide = b.op("Clip", wide, b.const(0.0), b.const(6.0))
    wide = b.op("Conv", wide, b.const(b.kernel(64, 1, 3) / gains), group=64)
    b.conv(wide, 64, 32, 1, "y")
    return b.finish(y=("N", 32, 6, 6))


@pytest.mark.parametrize("build", [uneven_depthwise, KINDS["encoder"]])
def test_equalisation_and_smoothing_cut_the_error(build):
    model, feeds = build()
    even, uneven = (
        error(model, shrink(model, f"quant:mode=static:equalize={flag}", feeds).model, feeds)
        for flag in ("true", "false")
    )
    assert even < 0.5 * uneven


def test_only_the_sensitive_layer_is_backed_off():
    b = Builder(0)
    x = b.input(256)
    # The first product is wanted for a small remainder, which its rounding would drown.
    weight = b.noise(256, 256) + 30 * np.eye(256)
    rest = b.op("Sub", b.op("MatMul", x, b.const(weight)), b.op("Mul", x, b.const(30.0)))
    b.dense(b.op("Tanh", b.dense(b.op("Tanh", rest), 256, 256)), 256, 256, "y")
    model, feeds = b.finish(y=("N", 256))
    assert error(model, shrink(model, "quant", feeds).model, feeds) > 0.05
    result = onnxshrink.optimize(model, "quant", data=feeds)
    assert error(model, result.model, feeds) < 0.05
    record = result.report.passes[1]
    assert "backed off" in (record.changed | record.untouched)["MatMul_0"]
    assert integer_kernels(result.model) == 2


def test_an_input_with_infinities_stays_in_float():
    b = Builder(0)
    x = b.input(256)
    masked = b.op("Where", b.op("Less", x, b.const(3.0)), x, b.const(-1e30))
    b.op("Tanh", b.matmul(masked, 256, 256), out="y")
    model, feeds = b.finish(y=("N", 256))
    result = shrink(model, "quant:mode=static", feeds)
    assert "QuantizeLinear" not in op_types(result.model)


@pytest.mark.parametrize("seed", range(12))
def test_stems_keep_their_meaning(seed):
    b = Builder(seed)
    channels, side = int(b.rng.integers(1, 4)), 12 + seed % 3
    weight = b.noise(16, channels, *b.rng.integers(4, 8, 2))
    pads = b.rng.integers(0, 4, 4).tolist()
    b.op("Conv", b.input(channels, side, 14), b.const(weight), out="y", strides=[2, 2], pads=pads)
    model, feeds = b.finish(y=None)
    result = shrink(model, "quant:mode=static", feeds).model
    assert error(model, result, feeds) < 0.03
    assert next(weight_codes(result)).shape[0] % 4 == 0


def test_a_product_without_a_bias_stays_on_integers_ahead_of_a_residual_sum():
    b = Builder(0)
    x = b.input(128)
    for _ in range(2):
        x = b.op("Add", x, b.matmul(b.op("Relu", b.matmul(x, 128, 128)), 128, 128))
    b.op("Tanh", x, out="y")
    model, feeds = b.finish(y=("N", 128))
    assert integer_kernels(shrink(model, "quant:mode=static", feeds).model) == 4
