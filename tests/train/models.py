"""Small models in ONNX's text syntax, and the ways to run them."""

import re

import numpy as np
import onnx
import torch

from onnxshrink.io.models import load_model
from onnxshrink.runtime.session import Session


def build(body, inputs, opset=21, outputs="y", functions="", **constants):
    """A model and a feed. Inputs and constants are arrays, or the shapes of random ones."""
    rng = np.random.default_rng(0)

    def array(spec):
        if isinstance(spec, tuple):
            return (0.5 * rng.standard_normal(spec)).astype(np.float32)
        return np.asarray(spec, np.float32 if isinstance(spec, float) else None)

    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
        f"model () => ({outputs}) {{ {body} }} {functions}"
    )
    feed = {name: array(spec) for name, spec in inputs.items()}
    for name, value in feed.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, value.shape))
    for name, spec in constants.items():
        assert re.search(rf"\b{name}\b", body), f"{name} is never read"
        model.graph.initializer.append(onnx.numpy_helper.from_array(array(spec), name))
    return model, feed


def floats(*numbers):
    return np.array(numbers, np.float32)


def tensors(feed):
    return {name: torch.from_numpy(array) for name, array in feed.items()}


def assert_agrees(module, model, feed, tolerance=1e-5):
    """The module computes what onnxruntime computes from `model`, node for node."""
    expected = Session(load_model(model), 1, as_written=True).run(feed)
    for name, actual in module.run(tensors(feed)).items():
        np.testing.assert_allclose(
            actual.detach().numpy(), expected[name], tolerance, tolerance, strict=True
        )


IMAGE, TOKENS, STEPS = {"x": (2, 2, 6, 5)}, {"x": (2, 3, 4)}, {"x": (4, 3, 2)}
LENGTHS = STEPS | {"n": np.array([4, 2, 1], np.int32)}
BRANCHES = """
    y = If <
        then_branch = yes () => (a) <float[4] inner = {0.1, -0.2, 0.3, 0.7}> {
            p = MatMul(x, w)
            a = Add(p, inner)
        },
        else_branch = no () => (b) {
            inner = Constant <value = float[4, 1] {0.3, -0.1, 0.2, 0.9}> ()
            b = MatMul(x, inner)
        }
    > (flag)
"""

# Each model, and the names of its weights. All are smooth enough for finite differences.
MODELS = {
    "cnn": (
        build(
            """centred = Sub(x, mean)
            a = Conv <pads = [1, 0, 2, 1], strides = [1, 2], group = 2> (centred, w, b)
            n = BatchNormalization(a, gamma, beta, mu, var)
            r = PRelu(n, slope)
            m = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (r)
            p = AveragePool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1> (m)
            g = GlobalAveragePool(p)
            f = Flatten(g)
            y = Gemm <transB = 1> (f, head)""",
            IMAGE,
            mean=(2, 1, 1),
            w=(2, 1, 3, 3),
            b=(2,),
            gamma=(2,),
            beta=(2,),
            mu=(2,),
            var=floats(0.7, 1.3),
            slope=(2, 1, 1),
            head=(3, 2),
        ),
        "w b gamma beta slope head",
    ),
    "detector": (
        build(
            """a = ConvTranspose <strides = [2, 1], pads = [1, 0, 0, 1]> (x, w, b)
            u = Resize <mode = "linear"> (a, "", zoom)
            v = Resize(u, "", zoom)
            s = Sigmoid(v)
            rows = Reshape(s, shape)
            moved = Add(rows, anchors)
            y = Mul(moved, strides)""",
            IMAGE,
            w=(2, 2, 2, 2),
            b=(2,),
            zoom=floats(1, 1, 0.7, 2),
            shape=[2, -1, 4],
            anchors=floats(0.5, 1.5, 2.5, 3.5),
            strides=floats(8, 8, 16, 32),
        ),
        "w b",
    ),
    "encoder_taken_apart": (
        build(
            """e = Gather(table, ids)
            x = Add(e, positions)
            mean = ReduceMean <axes = [-1]> (x)
            d = Sub(x, mean)
            square = Pow(d, two)
            var = ReduceMean <axes = [-1]> (square)
            safe = Add(var, epsilon)
            deviation = Sqrt(safe)
            unit = Div(d, deviation)
            scaled = Mul(unit, gamma)
            n = Add(scaled, beta)
            k = Transpose <perm = [0, 2, 1]> (n)
            scores = MatMul(n, k)
            masked = Add(scores, mask)
            shares = Softmax <axis = 2> (masked)
            mixed = MatMul(shares, n)
            wt = Transpose(w)
            wide = Cast <to = 1> (wt)
            product = MatMul(mixed, wide)
            h = Add(b, product)
            small = Div(h, root)
            erf = Erf(small)
            gate = Add(erf, one)
            twice = Mul(h, gate)
            y = Mul(twice, half)""",
            {"ids": np.array([[0, 2, -1]])},
            opset=11,
            table=(5, 4),
            positions=(1, 3, 4),
            two=2.0,
            epsilon=1e-5,
            gamma=np.ones(4, np.float32),
            beta=np.zeros(4, np.float32),
            mask=np.triu(np.full((3, 3), -1e4, np.float32), 1),
            w=np.linspace(-1, 2, 8).reshape(2, 4) ** 3 / 8,
            b=(2,),
            root=2**0.5,
            one=1.0,
            half=0.5,
        ),
        "table positions gamma beta w b",
    ),
    "decoder": (
        build(
            """n = RMSNormalization(x, gain)
            q = MatMul(n, w)
            dims = Shape <start = 1, end = 2> (x)
            count = Squeeze(dims)
            range = Range(zero, count, one)
            at = Expand(range, shape)
            r = RotaryEmbedding <num_heads = 2> (q, cos, sin, at)
            y = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 2> (r, r, n)""",
            TOKENS,
            opset=23,
            gain=(4,),
            w=(4, 4),
            zero=0,
            one=1,
            shape=[2, 1],
            cos=np.cos(floats(0, 1, 2))[:, None],
            sin=np.sin(floats(0, 1, 2))[:, None],
        ),
        "gain w",
    ),
    "microsoft": (
        build(
            """a = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, w)
            b = com.microsoft.BiasGelu(a, b1)
            c = com.microsoft.FastGelu(b, b2)
            d = com.microsoft.Gelu(c)
            e = com.microsoft.QuickGelu(d)
            f, "", "", sum = com.microsoft.SkipLayerNormalization(e, x, gamma, beta, b3)
            g = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (f, sum, g2)
            y = SimplifiedLayerNormalization(g, g3)""",
            TOKENS,
            w=(4, 4),
            **dict.fromkeys(("b1", "b2", "b3", "gamma", "beta", "g2", "g3"), (4,)),
        ),
        "w b1 b2 b3 gamma beta g2 g3",
    ),
    "lstm": (
        build(
            """y, h, c = LSTM <hidden_size = 2, direction = "bidirectional">
                (x, w, r, b, n, s, s, p)""",
            LENGTHS,
            outputs="y, h, c",
            w=(2, 8, 2),
            r=(2, 8, 2),
            b=(2, 16),
            s=(2, 3, 2),
            p=(2, 6),
        ),
        "w r b p",
    ),
    **{
        f"gru_{reset}": (
            build(
                f"""y, h = GRU <hidden_size = 2, direction = "reverse", clip = 0.8,
                    linear_before_reset = {reset}> (x, w, r, b, n)""",
                LENGTHS,
                outputs="y, h",
                w=(1, 6, 2),
                r=(1, 6, 2),
                b=(1, 12),
            ),
            "w r b",
        )
        for reset in (0, 1)
    },
    "rnn": (
        build('"", y = RNN <hidden_size = 3> (x, w, r)', STEPS, w=(1, 3, 2), r=(1, 3, 3)),
        "w r",
    ),
    "dft": (
        build(
            """a = MatMul(x, w)
            column = Unsqueeze(a, last)
            spectrum = DFT <onesided = 1> (column)
            y = DFT <inverse = 1> (spectrum)
            z = MatMul(y, head)""",
            {"x": (2, 6)},
            opset=17,
            outputs="z",
            w=(6, 6),
            last=[-1],
            head=(2, 3),
        ),
        "w head",
    ),
    "old_attributes": (
        build(
            """a = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)
            b = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 0.25> (a)
            c = Upsample(b, zoom)
            d = Slice <starts = [1], ends = [-1], axes = [2]> (c)
            e = Clip <min = -0.9, max = 0.9> (d)
            f, g = Split <axis = 1, split = [1, 2]> (e)
            h = Squeeze <axes = [1]> (f)
            i = Unsqueeze <axes = [1]> (h)
            j = Add(g, i)
            k = Softmax <axis = 2> (j)
            l = Dropout <ratio = 0.5> (k)
            y = ReduceSum <axes = [3], keepdims = 0> (l)""",
            IMAGE,
            opset=9,
            w=(3, 2, 2, 2),
            zoom=floats(1, 1, 2, 2),
        ),
        "w",
    ),
    "sequences": (
        build(
            """a = MatMul(x, w)
            parts = SplitToSequence <axis = 1, keepdims = 0> (a)
            last = SequenceAt(parts, end)
            none = SequenceEmpty()
            start = SequenceLength(none)
            one = SequenceInsert(none, last, start)
            y = ConcatFromSequence <axis = 1, new_axis = 1> (one)""",
            TOKENS,
            w=(4, 2),
            end=-1,
        ),
        "w",
    ),
    "unsorted": (
        build("y = Tanh(b) b = Add(a, c) a = MatMul(x, w)", TOKENS, w=(4, 2), c=(2,)),
        "w c",
    ),
    "if_then": (build(BRANCHES, TOKENS | {"flag": np.array(True)}, w=(4, 4)), None),
    "if_else": (build(BRANCHES, TOKENS | {"flag": np.array(False)}, w=(4, 4)), None),
    "function": (
        build(
            "y = local.Layer <slope = 0.3> (x, w)",
            TOKENS,
            functions="""<domain: "local", opset_import: ["": 21]>
            Layer <slope> (a, b) => (c) {
                p = MatMul(a, b)
                c = LeakyRelu <alpha: float = @slope> (p)
            }""",
            w=(4, 2),
        ),
        "w",
    ),
}
