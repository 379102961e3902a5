"""More graphs in the manner of ``tests.cases``: other members of the kinds sampled there."""

import numpy as np
from onnx import TensorProto, helper

from tests.cases import SAMPLES, Builder

KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def info(name, dims, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, dims)


def kernel(b, outputs, inputs, *size):
    return b.const(b.matrix(inputs * int(np.prod(size)), outputs).T.reshape(outputs, inputs, *size))


@kind
def weights_behind_nodes():
    b = Builder(1)
    first = b.op("Reshape", b.const(b.matrix(128, 256).reshape(-1) / 3), b.ints(128, 256))
    first = b.op("Mul", b.op("Identity", first), b.const(3.0))
    second = b.op("Transpose", b.const(b.matrix(256, 64).T))
    b.op("MatMul", b.op("Relu", b.op("MatMul", b.input(128), first)), second, out="y")
    return b.finish(y=("N", 64))


@kind
def weight_stored_as_float16():
    b = Builder(2)
    weight = b.op("Cast", b.const(b.matrix(256, 256), np.float16), to=TensorProto.FLOAT)
    b.op("Gemm", b.input(256), weight, b.const(b.noise(256)), out="y", alpha=0.5)
    return b.finish(y=("N", 256))


@kind
def weight_split_between_layers():
    b = Builder(3)
    both = b.const(np.concatenate([b.matrix(128, 128), b.matrix(128, 128)], axis=1))
    b.nodes.append(helper.make_node("Split", [both], ["left", "right"], axis=1))
    b.op("MatMul", b.op("Relu", b.op("MatMul", b.input(128), "left")), "right", out="y")
    return b.finish(y=("N", 128))


@kind
def weight_is_also_an_output():
    b = Builder(4)
    b.op("MatMul", b.input(128), b.const(b.matrix(128, 256), name="w"), out="y")
    return b.finish(y=("N", 256), w=(128, 256))


@kind
def weight_read_by_a_reduction():
    b = Builder(5)
    weight = b.const(b.matrix(128, 256))
    norms = b.op("ReduceL2", weight, axes=[0])
    b.op("Div", b.op("MatMul", b.input(128), weight), norms, out="y")
    return b.finish(y=("N", 256))


@kind
def shared_kernel_and_bias():
    b = Builder(6)
    weight, bias, x = b.const(b.kernel(64, 64, 3)), b.const(b.noise(64)), b.input(64, 8, 8)
    hidden = b.op("Relu", b.batch_norm(b.op("Conv", x, weight, bias, pads=[1] * 4), 64))
    b.op("Conv", hidden, weight, bias, out="y", strides=[2, 2])
    return b.finish(y=("N", 64, 3, 3))


@kind
def weight_on_the_left():
    b = Builder(7)
    b.op("MatMul", b.const(b.matrix(128, 256).T), b.input(128, 4), out="y")
    return b.finish(y=("N", 256, 4))


@kind
def batched_weight():
    b = Builder(8)
    weight = b.const(np.stack([b.matrix(64, 96) for _ in range(3)]))
    b.op("MatMul", b.input(3, 5, 64), weight, out="y")
    return b.finish(y=("N", 3, 5, 96))


@kind
def einsum():
    b = Builder(9)
    b.op("Einsum", b.input(4, 128), b.const(b.matrix(128, 96)), equation="ntk,ko->nto", out="y")
    return b.finish(y=("N", 4, 96))


@kind
def gemm_transposed_input_and_computed_addend():
    b = Builder(10)
    x = b.input(128)
    columns = b.op("Transpose", x)
    hidden = b.op("Gemm", columns, b.const(b.matrix(128, 128)), x, transA=1, beta=0.5)
    b.op("Gemm", hidden, b.const(b.matrix(128, 256)), b.const(0.3), out="y")
    return b.finish(y=("N", 256))


@kind
def conv_1d_and_3d():
    b = Builder(11)
    line = b.op("Conv", b.input(32, 65), kernel(b, 64, 32, 4), auto_pad="SAME_LOWER", strides=[2])
    cube = b.op(
        "Reshape", b.op("Slice", line, b.ints(0), b.ints(27), b.ints(2)), b.ints(0, 0, 3, 3, 3)
    )
    b.op("Conv", cube, kernel(b, 48, 64, 2, 3, 1), out="y", pads=[1, 0, 0, 0, 1, 0])
    return b.finish(y=("N", 48, 3, 2, 3))


@kind
def transposed_conv_with_batch_norm():
    b = Builder(12)
    up = b.op("ConvTranspose", b.input(64, 4, 4), kernel(b, 64, 24, 2, 2), strides=[2, 2], group=2)
    b.conv(b.op("Relu", b.batch_norm(up, 48)), 48, 32, out="y")
    return b.finish(y=("N", 32, 8, 8))


@kind
def recurrent():
    b = Builder(13)
    steps = b.op("Transpose", b.input(5, 64), perm=[1, 0, 2])
    weights = (b.const(b.matrix(64, 256).T[None]) for _ in range(2))
    b.nodes.append(helper.make_node("LSTM", [steps, *weights], ["", "last"], hidden_size=64))
    b.op("Squeeze", "last", b.ints(0), out="y")
    return b.finish(y=("N", 64))


@kind
def loop_body():
    b, body = Builder(14), Builder(15, "body_")
    body.inputs += [info("i", (), TensorProto.INT64), info("go", (), TensorProto.BOOL)]
    body.inputs.append(info("state", ("N", 256)))
    body.op("Tanh", body.dense("state", 256, 256), out="next")
    body.op("Identity", "go", out="again")
    graph = body.graph(info("again", (), TensorProto.BOOL), info("next", ("N", 256)))
    looped = b.op("Loop", b.const(2, np.int64), "", b.dense(b.input(128), 128, 256), body=graph)
    b.dense(looped, 256, 64, "y")
    return b.finish(y=("N", 64))


@kind
def sequence_between_layers():
    b = Builder(16)
    parts = b.op("SplitToSequence", b.op("Relu", b.dense(b.input(128), 128, 256)), axis=1)
    b.dense(b.op("ConcatFromSequence", parts, axis=1), 256, 64, "y")
    return b.finish(y=("N", 64))


@kind
def odd_names():
    b = Builder(17)
    x = b.feed("in put:0 [red]", b.noise(SAMPLES, 128, scale=1.0))
    hidden = b.op("MatMul", x, b.const(b.matrix(128, 256), name="t"), out="t_q")
    hidden = b.op(
        "MatMul", b.op("Relu", hidden, out="c"), b.const(b.matrix(256, 256), name="scale")
    )
    b.matmul(hidden, 256, 64, "größe\x1b[0m")
    for node, name in zip(b.nodes, ["", "same", "same", "MatMul"], strict=True):
        node.name = name if node.op_type != "Relu" else ""
    return b.finish(**{"größe\x1b[0m": ("N", 64)})


@kind
def degenerate_ranges():
    """A layer whose input is always zero, one whose input is constant, and weights of one sign."""
    b = Builder(18)
    x = b.input(256)
    silent = b.dense(b.op("Relu", b.op("Neg", b.op("Abs", x))), 256, 256)
    positive = b.op("MatMul", x, b.const(np.abs(b.matrix(256, 256))))
    zero = b.op("MatMul", x, b.const(np.zeros((256, 256))))
    b.op("Sum", b.dense(silent, 256, 256), positive, zero, out="y")
    return b.finish(y=("N", 256))


@kind
def huge_and_tiny_values():
    b = Builder(19)
    x = b.feed("x", b.noise(SAMPLES, 256, scale=1e5) + 3e5)
    hidden = b.op("MatMul", x, b.const(1e-12 * b.matrix(256, 256)))
    b.op("MatMul", hidden, b.const(1e6 * b.matrix(256, 256)), out="y")
    return b.finish(y=("N", 256))


@kind
def float64_model():
    b = Builder(20, dtype=np.float64)
    b.matmul(b.op("Relu", b.matmul(b.input(128), 128, 256)), 256, 64, "y")
    return b.finish(y=("N", 64))


@kind
def oldest_opset():
    b = Builder(21)
    hidden = b.op("Relu", b.batch_norm(b.conv(b.input(32, 8, 8), 32, 64), 64))
    b.dense(
        b.op("Flatten", b.op("MaxPool", hidden, kernel_shape=[4, 4], strides=[4, 4])), 256, 64, "y"
    )
    return b.finish(opset=7, ir_version=4, y=("N", 64))


@kind
def recent_opset():
    b = Builder(22)
    b.dense(b.op("Gelu", b.dense(b.input(256), 256, 256)), 256, 64, "y")
    return b.finish(opset=24, ir_version=12, y=("N", 64))


@kind
def residual_net():
    b = Builder(23)
    stem = b.op("Relu", b.conv(b.input(3, 32, 32), 3, 64, 7, strides=[2, 2]))
    x = b.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        branch = b.conv(b.op("Relu", b.batch_norm(b.conv(x, 64, 64), 64)), 64, 64)
        x = b.op("Relu", b.op("Add", branch, x))
    b.dense(b.op("ReduceMean", x, axes=[2, 3], keepdims=0), 64, 32, "y")
    return b.finish(y=("N", 32))


@kind
def mobile_block():
    """Clip, depthwise, squeeze-excite, HardSwish, Resize and Concat."""
    b = Builder(24)
    x = b.input(64, 8, 8)
    wide = b.op("Clip", b.conv(x, 64, 128, 1), b.const(0.0), b.const(6.0))
    wide = b.op("HardSwish", b.conv(wide, 128, 128, group=128))
    gate = b.op("Sigmoid", b.conv(b.op("GlobalAveragePool", wide), 128, 128, 1))
    both = b.op("Concat", b.conv(b.op("Mul", wide, gate), 128, 64, 1), x, axis=1)
    b.conv(b.op("Resize", both, "", b.const([1, 1, 2, 2])), 128, 64, 1, "y")
    return b.finish(y=("N", 64, 16, 16))


@kind
def encoder():
    """Tables, a padding mask, an outlier channel, LayerNormalization and written-out GELU."""
    b = Builder(25)
    tokens = b.feed("ids", b.rng.integers(1, 500, (SAMPLES, 24)), ("N", "T"))
    real = np.arange(24) < b.rng.integers(8, 25, (SAMPLES, 1))
    mask = b.feed("attention_mask", real.astype(np.int64), ("N", "T"))
    gain, weight = np.ones(128), b.matrix(128, 256)
    gain[3], weight[3] = 60, weight[3] / 60
    table = b.const(np.sqrt(500) * b.matrix(500, 128))
    x = b.op(
        "LayerNormalization", b.op("Gather", table, tokens), b.const(gain), b.const(b.noise(128))
    )
    hidden = b.op("Add", b.op("MatMul", x, b.const(weight)), b.const(b.noise(256)))
    bell = b.op("Add", b.op("Erf", b.op("Div", hidden, b.const(np.sqrt(2)))), b.const(1.0))
    hidden = b.matmul(b.op("Mul", hidden, b.op("Mul", b.const(0.5), bell)), 256, 128)
    hidden = b.op("Add", hidden, b.op("Div", x, b.const(gain)))
    hidden = b.op("LayerNormalization", hidden, b.const(np.ones(128)), b.const(b.noise(128)))
    shown = b.op("Unsqueeze", b.op("Cast", mask, to=TensorProto.FLOAT), b.ints(2))
    b.op("Mul", hidden, shown, out="y")
    return b.finish(y=("N", "T", 128))


@kind
def weight_norm_and_adapter():
    b = Builder(26)
    direction = b.const(b.matrix(128, 256))
    normed = b.op("Div", direction, b.op("ReduceL2", direction, axes=[0]))
    update = b.op("MatMul", b.const(b.noise(256, 4)), b.const(b.noise(4, 64)))
    hidden = b.op("Relu", b.op("MatMul", b.input(128), normed))
    b.op("MatMul", hidden, b.op("Add", b.const(b.matrix(256, 64)), update), out="y")
    return b.finish(y=("N", 64))


@kind
def weight_stored_as_bfloat16():
    b = Builder(27)
    stored = b.const(b.matrix(256, 256), helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    b.op("MatMul", b.input(256), b.op("Cast", stored, to=TensorProto.FLOAT), out="y")
    return b.finish(y=("N", 256))


@kind
def stale_annotations():
    """The batch was made dynamic by editing only the inputs and outputs."""
    b = Builder(28)
    b.mlp(b.input(128))
    model, feeds = b.finish(y=("N", 64))
    model.graph.value_info.extend(info(node.output[0], (1, 256)) for node in b.nodes[:2])
    return model, feeds


@kind
def outputs_that_repeat_an_input_or_each_other():
    b = Builder(29)
    b.mlp(b.input(128))
    model, feeds = b.finish(y=("N", 64), x=("N", 128))
    model.graph.output.append(model.graph.output[0])
    return model, feeds


@kind
def dilated_average_pools():
    b = Builder(30)
    x = b.input(64, 12, 12)
    for dilation in (1, 2):
        x = b.op("AveragePool", b.conv(x, 64, 64), kernel_shape=[2, 2], dilations=[dilation] * 2)
    b.conv(x, 64, 64, out="y")
    return b.finish(opset=19, ir_version=9, y=("N", 64, 9, 9))


@kind
def softmax_of_a_constant_before_opset_13():
    b = Builder(31)
    gains = b.op("Reshape", b.op("Softmax", b.const(b.noise(2, 4, 8, scale=1.0))), b.ints(64))
    b.op("Mul", b.mlp(b.input(128), "hidden"), gains, out="y")
    return b.finish(opset=11, y=("N", 64))


@kind
def constant_sequence_and_bfloat16_expression():
    b = Builder(32)
    rows = b.op("SplitToSequence", b.const(b.noise(4, 128)))
    which = b.op("Gather", b.feed("which", np.zeros(SAMPLES, np.int64)), b.const(0, np.int64))
    row = b.op("SequenceAt", rows, which)
    both = b.const(b.noise(2, 128), helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    b.nodes.append(helper.make_node("Split", [both], ["one", "two"]))
    shifts = (b.op("Cast", half, to=TensorProto.FLOAT) for half in ("one", "two"))
    b.mlp(b.op("Sum", b.input(128), row, *shifts))
    return b.finish(y=("N", 64))
