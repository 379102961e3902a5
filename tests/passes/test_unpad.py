"""``unpad`` on small transformers, judged against the original in onnxruntime."""

import numpy as np
import onnx
import pytest

from onnxshrink.data.padding import Padding
from onnxshrink.passes.unpad import Unpad, analysis
from onnxshrink.utils.errors import UsageError
from tests import helpers
from tests.cases import Builder

WIDTH, HEADS, WORDS, LONGEST = 32, 4, 50, 24
PRODUCTS = 12  # Each of the two blocks has six dense layers.


def paddings(rng, batch, length, side="right"):
    """True at real tokens."""
    real = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    if side == "anywhere":
        return rng.random((batch, length)) < 0.5
    return real[:, ::-1] if side == "left" else real


class Encoder(Builder):
    """Two blocks of a BERT. The options are the ways in which real exports differ."""

    def __init__(
        self,
        head="tokens",
        masking="add",
        mask=np.int64,
        marks_real=True,
        dims=("N", "T"),
        between=None,
        width=WIDTH,
        opset=17,
    ):
        super().__init__(0)
        self.masking, self.mask, self.marks_real, self.width = masking, mask, marks_real, width
        self.opset, self.per_token = opset, head in ("tokens", "spans")
        length = dims[1] if isinstance(dims[1], int) else 12
        for name, array in self.draw(paddings(self.rng, 48, length)).items():
            self.feed(name, array, dims)
        real = self.op("Cast", "attention_mask", to=onnx.TensorProto.FLOAT)
        self.real = real if marks_real else self.op("Sub", self.const(1), real)
        places = self.const(self.noise(LONGEST, width, scale=1))
        places = self.op("Slice", places, self.ints(0), self.size("input_ids", 1))
        words = self.op("Gather", self.const(self.noise(WORDS, width, scale=1)), "input_ids")
        x = self.block(self.norm(self.op("Add", words, places)))
        x = self.block(getattr(self, between)(x) if between else x)
        self.op("Identity", getattr(self, head)(x), out="y")
        shape = {"tokens": (*dims, width), "spans": dims, "lowered": dims}.get(head)
        self.model, _ = self.finish(opset, y=shape or (dims[0], width))

    def draw(self, real):
        return {
            "input_ids": self.rng.integers(0, WORDS, real.shape),
            "attention_mask": (real == self.marks_real).astype(self.mask),
        }

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def along(self, op_type, x, *axes, **attributes):
        if self.opset < 13:
            return self.op(op_type, x, axes=axes, **attributes)
        return self.op(op_type, x, self.ints(*axes), **attributes)

    def linear(self, x, inputs, outputs):
        weight = self.const(self.noise(inputs, outputs, scale=inputs**-0.5))
        return self.op("Add", self.op("MatMul", x, weight), self.const(self.noise(outputs)))

    def norm(self, x):
        gain = self.const(1 + self.noise(self.width))
        if self.opset >= 17:
            return self.op("LayerNormalization", x, gain)
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Mul", centred, centred), axes=[-1])
        return self.op("Mul", self.op("Div", centred, self.op("Sqrt", variance)), gain)

    def masked(self, scores, x):
        keys = self.along("Unsqueeze", self.real, 1, 2)
        if self.masking == "none":
            return scores
        if self.masking in ("where", "causal"):
            seen = self.op("Cast", keys, to=onnx.TensorProto.BOOL)
            if self.masking == "causal":
                zero, one = (self.const(each, np.int64) for each in (0, 1))
                at = self.op("Range", zero, self.op("Squeeze", self.size(x, 1)), one)
                earlier = self.op("GreaterOrEqual", self.along("Unsqueeze", at, 1), at)
                seen = self.op("And", seen, earlier)
            return self.op("Where", seen, scores, self.const(np.finfo(np.float32).min))
        if self.masking == "infinite":
            return self.op("Add", scores, self.op("Log", keys))
        low = self.const(-3 if self.masking == "weak" else -1e4)
        return self.op("Add", scores, self.op("Mul", self.op("Sub", self.const(1), keys), low))

    def block(self, x):
        def heads(perm):
            target = self.op(
                "Concat", self.size(x, 0), self.size(x, 1), self.ints(HEADS, -1), axis=0
            )
            split = self.op("Reshape", self.linear(x, width, width), target)
            return self.op("Transpose", split, perm=perm)

        width = self.width
        scores = self.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        scores = self.op("Div", scores, self.const((width / HEADS) ** 0.5))
        weights = self.op("Softmax", self.masked(scores, x), axis=3)
        mixed = self.op("MatMul", weights, heads([0, 2, 1, 3]))
        mixed = self.op(
            "Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), self.ints(0, 0, width)
        )
        x = self.norm(self.op("Add", x, self.linear(mixed, width, width)))
        hidden = self.op("Tanh", self.linear(x, width, 4 * width))
        return self.norm(self.op("Add", x, self.linear(hidden, 4 * width, width)))

    def tokens(self, x):
        return x

    def first(self, x):
        return self.op("Gather", x, self.const(0, np.int64), axis=1)

    def last(self, x):
        return self.op("Gather", x, self.const(-1, np.int64), axis=1)

    def cleared(self, x):
        return self.op("Mul", x, self.along("Unsqueeze", self.real, 2))

    def mean(self, x):
        count = self.op("Max", self.along("ReduceSum", self.real, 1), self.const(1))
        return self.op("Div", self.along("ReduceSum", self.cleared(x), 1, keepdims=0), count)

    def plain_mean(self, x):
        return self.op("ReduceMean", x, axes=[1], keepdims=0)

    def spans(self, x):
        return self.along("Squeeze", self.linear(x, self.width, 1), 2)

    def lowered(self, x):
        low = self.op("Mul", self.op("Sub", self.const(1), self.real), self.const(-1e4))
        return self.op("Add", self.spans(x), low)

    def convolved(self, x):
        kernel = self.const(self.noise(self.width, self.width, 3))
        y = self.op("Conv", self.op("Transpose", x, perm=[0, 2, 1]), kernel, pads=[1, 1])
        return self.op("Transpose", y, perm=[0, 2, 1])

    def cleared_and_convolved(self, x):
        return self.convolved(self.cleared(x))

    def centred_on_batch(self, x):
        return self.op("Sub", x, self.op("ReduceMean", x, axes=[0]))

    def branching(self, x):
        def branch(name):
            output = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            return onnx.helper.make_graph(
                [onnx.helper.make_node("Neg", [x], [name])], name, [], [output]
            )

        test = self.op("Greater", self.op("ReduceMax", x, keepdims=0), self.const(0))
        return self.op("If", test, then_branch=branch("a"), else_branch=branch("b"))


def shrunk(net, passes="unpad", **options):
    result = helpers.shrink(net.model, passes, **{"data": net.feeds, **options})
    return result.model, result.report.passes[-1]


def assert_same(net, reference, result, sizes=((1, 1), (1, 9), (7, 2), (6, LONGEST)), atol=2e-4):
    before, after = helpers.session(reference), helpers.session(result)
    for batch, length in sizes:
        for side in ("right", "left", "anywhere"):
            real = paddings(net.rng, batch, length, side)
            real[2:3] = False
            feed = net.draw(real)
            (expected,), (found,) = before.run(None, feed), after.run(None, feed)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            judged = real if net.per_token else real.any(axis=1)
            np.testing.assert_allclose(found[judged], expected[judged], atol=atol)
            assert not (net.per_token and found[~real].any())


@pytest.mark.parametrize(
    "options",
    [
        *({"head": head} for head in ("tokens", "first", "mean", "spans")),
        *({"masking": masking} for masking in ("where", "causal", "infinite")),
        *({"mask": dtype} for dtype in (bool, np.uint8, np.int32, np.float16, np.float32)),
        {"marks_real": False},
        {"between": "cleared"},
        {"between": "cleared_and_convolved"},
        {"opset": 11, "head": "mean"},
        {"opset": 13},
    ],
    ids=str,
)
def test_real_tokens_keep_their_results(options):
    net = Encoder(**options)
    result, record = shrunk(net)
    assert len(record.changed) >= 8, record.untouched
    onnx.checker.check_model(result, full_check=True)
    assert helpers.interface(result) == helpers.interface(net.model)
    assert {node.domain for node in result.graph.node} == {""}
    assert_same(net, net.model, result)


@pytest.mark.parametrize("dims", [("N", 12), (1, 12), (1, "T")])
def test_fixed_shapes(dims):
    net = Encoder(dims=dims)
    result, record = shrunk(net)
    assert len(record.changed) == PRODUCTS
    assert_same(net, net.model, result, [(1 if dims[0] == 1 else 12, 12)])


def test_a_pooled_output_as_wide_as_the_text_is_long_is_not_zeroed():
    net = Encoder(head="first", dims=("N", 16), width=16)
    result, record = shrunk(net)
    assert record.changed and not record.notes
    assert_same(net, net.model, result, [(5, 16)])


@pytest.mark.parametrize("marks_real", [True, False])
def test_the_graph_tells_the_masks_meaning_without_data(marks_real):
    net = Encoder(marks_real=marks_real)
    result, record = shrunk(net, data=None, input_shapes=dict.fromkeys(net.feeds, (2, 12)))
    assert len(record.changed) == PRODUCTS
    assert_same(net, net.model, result)


def test_products_see_only_real_tokens():
    net = Encoder()
    result, record = shrunk(net)
    products = [node.output[0] for node in result.graph.node if node.name in record.changed]
    result.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    real = paddings(net.rng, 8, 20)
    outputs = helpers.session(result).run(products, net.draw(real))
    assert [each.shape[:2] for each in outputs] == [(1, real.sum())] * PRODUCTS
    # Each block scatters three times and packs once. The ends of the model add one each.
    assert helpers.op_types(result)["GatherND"] == 2 * 4 + 2


def test_a_batch_of_nothing_but_padding_gives_zeros():
    net = Encoder(masking="infinite")
    (found,) = helpers.run(shrunk(net, "unpad")[0], net.draw(np.zeros((3, 5), bool)))
    np.testing.assert_array_equal(found, np.zeros((3, 5, WIDTH)))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_integer_kernels_still_fuse(mode):
    net = Encoder(width=64)
    padded, _ = shrunk(net, f"quant:mode={mode}")
    result, record = shrunk(net, f"unpad,quant:mode={mode}")
    assert len(record.changed) == PRODUCTS
    assert helpers.integer_kernels(result) == helpers.integer_kernels(padded) == PRODUCTS
    # The heads are still read in place. The two Transposes that are added work on indices.
    assert helpers.kernels(result)["Transpose"] <= 2 + 2
    assert_same(net, net.model, result, atol=0.4)
    unpadded = net.draw(np.ones((2, 9), bool))
    assert helpers.error(padded, result, unpadded) < 1e-2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"masking": "none"}, "may affect"),
        ({"masking": "weak"}, "may affect"),
        ({"head": "plain_mean"}, "may affect"),
        ({"head": "last"}, "may affect"),
        ({"head": "lowered"}, "may affect"),
        ({"head": "first", "masking": "causal"}, "may affect"),
        ({"between": "convolved"}, "may affect"),
        ({"between": "centred_on_batch"}, "may affect"),
        ({"between": "branching"}, "control flow"),
    ],
    ids=str,
)
def test_models_that_are_left_alone(options, reason):
    result, record = shrunk(Encoder(**options))
    assert not record.changed and "GatherND" not in helpers.op_types(result)
    assert record.untouched and all(reason in why for why in record.untouched.values())


def test_a_model_without_a_mask_is_left_alone():
    b = Builder(0)
    b.mlp(b.input(128))
    model, feeds = b.finish(y=("N", 64))
    record = helpers.shrink(model, "unpad", feeds).report.passes[-1]
    assert set(record.untouched.values()) == {"no padding mask"}


def test_the_check_on_samples_catches_what_the_trace_misses(monkeypatch):
    monkeypatch.setattr(analysis.Influence, "spares_real_tokens", lambda *_: True)
    monkeypatch.setattr(analysis, "paddings", lambda _: [Padding("attention_mask", True)])
    _, record = shrunk(Encoder(between="convolved"))
    assert set(record.untouched.values()) == {"packing changed the results of real tokens"}


def test_an_excluded_layer_sees_the_whole_batch():
    net = Encoder()
    name = [node.name for node in net.model.graph.node if node.op_type == "MatMul"][-1]
    result, record = shrunk(net, exclude=name)
    assert record.untouched[name] == "excluded" and len(record.changed) == PRODUCTS - 1
    assert_same(net, net.model, result)


@pytest.mark.parametrize(("batch", "moves"), [(1, 0), (8, 1)])
def test_a_search_is_offered_a_move_only_if_padding_is_timed(batch, moves):
    class Offering(Unpad):
        def run(self, model, context):
            offered = self.moves(model, context)
            assert offered.curve.errors == [0] * (1 + moves)
            return offered.at(offered.curve.top)

    net = Encoder()
    _, record = shrunk(net, Offering(), input_shapes=dict.fromkeys(net.feeds, (batch, 12)))
    assert len(record.changed) == moves * PRODUCTS


def test_a_recipe_repeats_the_result(tmp_path):
    net, path = Encoder(), tmp_path / "recipe.toml"
    first = helpers.shrink(net.model, "unpad", net.feeds)
    first.save_recipe(path)
    assert helpers.shrink(net.model, None, net.feeds, recipe=path).model == first.model
    path.write_text(path.read_text().replace('"packed"', '"folded"'))
    with pytest.raises(UsageError, match="folded"):
        helpers.shrink(net.model, None, net.feeds, recipe=path)


def test_an_input_that_has_the_masks_length_by_chance_is_not_packed():
    class Pair(Encoder):
        def tokens(self, x):
            other = self.feed("other", self.noise(48, 12, WIDTH), ("N", "S", WIDTH))
            self.op("Identity", self.linear(other, WIDTH, WIDTH), out="z")
            return x

    net = Pair()
    output = onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ("N", "S", WIDTH))
    net.model.graph.output.append(output)
    result, record = shrunk(net)
    assert len(record.changed) == PRODUCTS
    feed = net.draw(paddings(net.rng, 4, 9)) | {"other": net.noise(4, 5, WIDTH)}
    np.testing.assert_allclose(helpers.run(result, feed)[1], helpers.run(net.model, feed)[1], 1e-5)


def test_packing_twice_changes_nothing_more():
    net = Encoder()
    net.model, _ = shrunk(net)
    assert not shrunk(net)[1].changed
