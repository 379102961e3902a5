"""Models as converters, optimizers and training frameworks leave them, in the manner of ``cases``.

Each function of ``REPORTED`` takes a seed for its samples; the weights are always the same.
"""

import numpy as np
from onnx import helper

from tests.cases import Builder
from tests.helpers import saved_by_onnxruntime
from tests.kinds import info

COUNT = 192
REPORTED = {}


def reported(function):
    REPORTED[function.__name__] = function
    return function


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal((COUNT, *shape), np.float32)


def gains(b, width):
    """The gain and the shift of a layer norm."""
    return b.const(1 + b.noise(width)), b.const(b.noise(width))


def tokens(b, seed, words, length=12):
    """The ids, segments and mask of padded sentences."""
    rng, dims = np.random.default_rng(seed), ("N", "S")
    mask = np.arange(length) < rng.integers(4, length + 1, (COUNT, 1))
    arrays = rng.integers(words, size=mask.shape), rng.integers(2, size=mask.shape), mask
    names = "input_ids", "token_type_ids", "attention_mask"
    return [b.feed(n, a.astype(np.int32), dims) for n, a in zip(names, arrays, strict=True)]


@reported
def minus_one_dimensions(seed):
    """A text recogniser that declares -1 for batch and width. Its alphabet is metadata."""
    b = Builder(1)
    x = b.feed("x", noise(seed, 3, 4, 16 + 6 * seed), (-1, 3, 4, -1))
    x = b.op("HardSwish", b.conv(x, 3, 48, strides=[2, 2]))
    x = b.op("HardSwish", b.conv(x, 48, 96, 2, pads=[0, 1, 0, 0]))
    b.matmul(b.op("Transpose", b.op("Squeeze", x, b.ints(2)), perm=[0, 2, 1]), 96, 200, "y")
    model, feeds = b.finish(opset=14, y=(-1, -1, 200))
    model.graph.value_info.append(info(x, (-1, 96, 1, -1)))
    return described(model), feeds


def described(model):
    """With something in every field of free text."""
    helper.set_model_props(model, {"letters": "\n".join("一丁七万"), "blank": ""})
    model.doc_string, model.domain, model.model_version = "reads text", "org.example", 3
    model.producer_name, model.producer_version = "converter", "0.9"
    model.graph.doc_string = "the graph"
    model.graph.metadata_props.add(key="origin", value="test")
    first = model.graph.input[0]
    first.doc_string, first.type.denotation = "a line of text", "IMAGE"
    first.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


@reported
def shrinking_resize(seed, scales=(0.6, 0.6)):
    """At opset 10, where onnxruntime picks the nearest neighbour by rounding up."""
    b = Builder(2)
    x = b.conv(b.feed("x", noise(seed, 32, 8, 8), ("N", 32, "H", "W")), 32, 64)
    b.conv(b.op("Resize", x, b.const([1, 1, *scales])), 64, 32, out="y")
    model, feeds = b.finish(opset=10, ir_version=6, y=("N", 32, "h", "w"))
    return described(model), feeds


@reported
def state_with_a_default(seed):
    b = Builder(3)
    state = b.const(np.zeros((1, 256)), name="state")
    x = b.op("Add", b.matmul(b.feed("x", noise(seed, 128)), 128, 256), state)
    b.matmul(b.op("Tanh", x), 256, 128, "y")
    b.feed(state, noise(seed + 100, 256))
    return b.finish(y=("N", 128))


@reported
def table_with_gaps(seed):
    """A scikit-learn pipeline, whose Imputer fills the NaNs of its input."""
    b, table = Builder(4), noise(seed, 128)
    table[noise(seed + 100, 128) > 1.5] = np.nan
    filling = {"imputed_value_floats": [0.5] * 128, "replaced_value_float": np.nan}
    x = b.op("Imputer", b.feed("x", table), domain="ai.onnx.ml", **filling)
    b.mlp(b.op("Scaler", x, domain="ai.onnx.ml", offset=[0.1], scale=[0.9]))
    return b.finish(y=("N", 64))


@reported
def quantization_aware(seed):
    """Float weights behind QuantizeLinear and DequantizeLinear, as several exporters write them."""
    b = Builder(5)

    def rounded(x, scale, limit=None, **axis):
        grid = b.const(scale), b.const(np.zeros(np.shape(scale)), np.int8)
        codes = b.op("QuantizeLinear", x, *grid, **axis)
        if limit:
            codes = b.op("Clip", codes, b.const(-limit, np.int8), b.const(limit, np.int8))
        return b.op("DequantizeLinear", codes, *grid, **axis)

    kernel, first, second = b.kernel(64, 32, 3), b.matrix(256, 128), b.matrix(128, 128)
    kernel = rounded(b.const(kernel), np.abs(kernel).max(axis=(1, 2, 3)) / 127, axis=0)
    x = b.op("Conv", rounded(b.feed("x", noise(seed, 32, 4, 4)), 0.04), kernel)
    first = b.op("Transpose", rounded(b.const(first.T), np.abs(first).max() / 127))
    x = b.op("MatMul", rounded(b.op("Flatten", b.op("Relu", x)), 0.04), first)
    second = rounded(b.op("Mul", b.const(second), b.const(1 + b.noise(128))), 0.03, limit=7)
    b.op("MatMul", rounded(x, 0.04), second, out="y")
    return b.finish(opset=13, y=("N", 128))


@reported
def fused_bert(seed, opset=17):
    """As onnxruntime's transformer optimizer leaves it."""
    b, width, words = Builder(6), 64, 2000
    ids, segments, mask = tokens(b, seed, words)
    tables = [b.const(b.matrix(width, rows).T) for rows in (words, 32, 2)]
    x, lengths = b.fused(
        "EmbedLayerNormalization", ids, segments, *tables, *gains(b, width), mask, outputs=2
    )
    packed = b.const(b.matrix(width, 3 * width) / 2), b.const(b.noise(3 * width))
    (mixed,) = b.fused("Attention", x, *packed, lengths, num_heads=4)
    mixed = b.op("MatMul", mixed, b.const(b.matrix(width, width)))
    (x,) = b.fused("SkipLayerNormalization", mixed, x, *gains(b, width), b.const(b.noise(width)))
    (hidden,) = b.fused("BiasGelu", b.matmul(x, width, 256), b.const(b.noise(256)))
    b.fused("SkipLayerNormalization", b.matmul(hidden, 256, width), x, *gains(b, width), out="y")
    return b.finish(opset=opset, y=("N", "S", width))


def small_cnn(seed):
    b = Builder(7)
    x = b.op("Relu", b.conv(b.feed("x", noise(seed, 16, 8, 8)), 16, 64))
    x = b.op("Relu", b.conv(x, 64, 64, strides=[2, 2]))
    b.mlp(b.op("Flatten", b.conv(x, 64, 32, strides=[2, 2])))
    return b.finish(y=("N", 64))


@reported
def saved_by_the_runtime(seed):
    model, feeds = small_cnn(seed)
    return saved_by_onnxruntime(model, "EXTENDED"), feeds


@reported
def keras_attention(seed):
    """Every product is an Einsum. Projections have an axis for the heads, and so have biases."""
    b, width, heads, size = Builder(8), 128, 4, 32
    x = b.feed("x", noise(seed, 8, width), ("N", "T", width))

    def projected():
        weight = b.const(b.matrix(width, width).reshape(width, heads, size))
        product = b.op("Einsum", x, weight, equation="abc,cde->abde")
        return b.op("Add", product, b.const(b.noise(heads, size)))

    query = b.op("Mul", projected(), b.const(0.05))
    scores = b.op("Einsum", projected(), query, equation="aecd,abcd->acbe")
    mixed = b.op("Einsum", b.op("Softmax", scores), projected(), equation="acbe,aecd->abcd")
    weight = b.const(b.matrix(width, width).reshape(heads, size, width))
    x = b.op("Add", x, b.op("Einsum", mixed, weight, equation="abcd,cde->abe"))
    b.op("Einsum", x, b.const(b.matrix(width, 64)), equation="abc,cd->abd", out="y")
    return b.finish(y=("N", "T", 64))


@reported
def tied_head_stored_transposed(seed):
    b = Builder(9)
    table = b.noise(1000, 64, scale=1)
    ids = b.feed("ids", np.random.default_rng(seed).integers(1000, size=(COUNT, 4)), ("N", "T"))
    b.op("MatMul", b.op("Tanh", b.op("Gather", b.const(table), ids)), b.const(table.T), out="y")
    return b.finish(y=("N", "T", 1000))
