"""tokens, against the original in onnxruntime: merging equal tokens must change nothing."""

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.passes import Tokens
from tests.cases import Builder
from tests.helpers import error, interface, op_types, run, shrink

PATCHES, WIDTH, HEADS = 48, 32, 4


def patches(seed, count=48, noise=0.0):
    """Each sample repeats three patches of its own, in no order."""
    rng = np.random.default_rng(seed)
    kinds = rng.standard_normal((count, 3, WIDTH))
    x = np.take_along_axis(kinds, rng.integers(0, 3, (count, PATCHES, 1)), axis=1)
    return {"x": (x + noise * rng.standard_normal(x.shape)).astype(np.float32)}


def vit(head="first", mask=None, batch="N", length=PATCHES, opset=17, blocks=3, joined=False):
    b = Builder(0)
    x = b.feed("x", patches(0)["x"], (batch, length, WIDTH))
    count = PATCHES + 2 if length == PATCHES else 0

    def dense(x, rows, columns):
        weight = b.const(b.noise(rows, columns, scale=rows**-0.5))
        return b.op("Add", b.op("MatMul", x, weight), b.const(b.noise(columns)))

    def norm(x):
        gain = b.const(1 + b.noise(WIDTH))
        if opset >= 17:
            return b.op("LayerNormalization", x, gain, b.const(b.noise(WIDTH)))
        x = b.op("Sub", x, b.op("ReduceMean", x, axes=[-1]))
        spread = b.op("Sqrt", b.op("ReduceMean", b.op("Mul", x, x), axes=[-1]))
        return b.op("Mul", b.op("Div", x, spread), gain)

    def heads(x, perm):
        split = b.op("Reshape", dense(x, WIDTH, WIDTH), b.ints(0, count, HEADS, WIDTH // HEADS))
        return b.op("Transpose", split, perm=perm)

    front = b.op("Concat", b.op("Gather", b.op("Shape", x), b.ints(0)), b.ints(1, 1), axis=0)
    x = b.op("Concat", b.op("Expand", b.const(b.noise(1, 2, WIDTH, scale=1)), front), x, axis=1)
    bias = {
        "zero": lambda: b.const(np.zeros((count, count))),
        "position": lambda: b.const(b.noise(count, count)),
        "padding": lambda: b.feed("mask", np.zeros((48, 1, 1, count), np.float32)),
    }.get(mask, lambda: None)()
    for _ in range(blocks):
        h = norm(x)
        scores = b.op("MatMul", heads(h, [0, 2, 1, 3]), heads(h, [0, 2, 3, 1]))
        scores = b.op("Mul", scores, b.const(0.35))
        chances = b.op("Softmax", b.op("Add", scores, bias) if bias else scores, axis=3)
        h = b.op("Transpose", b.op("MatMul", chances, heads(h, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        h = b.op("Reshape", h, b.op("Shape", x))
        x = b.op("Add", x, dense(h, WIDTH, WIDTH))
        h = b.op("Relu", dense(norm(x), WIDTH, 128))
        if joined:
            h = b.op("Concat", h, b.op("LogSoftmax", h, axis=-1), axis=-1)
        x = b.op("Add", x, dense(h, 256 if joined else 128, WIDTH))
    if head == "all":
        b.op("Identity", x, out="y")
        return b.finish(opset, y=(batch, count, WIDTH))[0]
    if head == "mean":
        x = b.op("ReduceMean", x, axes=[1], keepdims=0)
    elif head == "flat":
        x = dense(b.op("Flatten", x), count * WIDTH, WIDTH)
    else:
        place = {"first": 0, "second": 1, "last": -1}[head]
        x = b.op("Gather", x, b.const(place, np.int64), axis=1)
    b.op("Identity", dense(x, WIDTH, 10), out="y")
    return b.finish(opset, y=(batch, 10))[0]


def shrunk(model, passes, data=None, **options):
    return shrink(model, passes, data, metric="error", **options)


def kept(result):
    return result.report.passes[1].multiplies / result.report.passes[0].multiplies


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "second"},
        {"head": "mean"},
        {"mask": "zero"},
        {"batch": 1},
        {"opset": 11},
        {"joined": True},
    ],
    ids=str,
)
def test_merging_equal_tokens_changes_nothing(options):
    model = vit(**options)
    result = shrunk(model, "tokens:keep=0.6")
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    assert op_types(result.model)["TopK"] >= 2 and kept(result) < 0.85
    assert error(model, result.model, patches(1)) < 1e-4


def test_samples_of_a_batch_do_not_meet():
    merged, x = shrunk(vit(), "tokens:keep=0.6").model, patches(1, 5, noise=0.3)["x"]
    alone = np.concatenate([run(merged, {"x": each[None]})[0] for each in x])
    np.testing.assert_allclose(run(merged, {"x": x})[0], alone, atol=1e-4)


def test_keep_is_obeyed():
    model, data = vit("mean"), patches(0, noise=0.3)
    shares = [kept(shrunk(model, f"tokens:keep={keep}", data)) for keep in (1, 0.8, 0.5)]
    assert shares[0] == 1 and 0.75 < shares[1] < 0.92 and 0.45 < shares[2] < 0.7
    assert "half at most" in shrunk(model, "tokens:keep=0.01").report.passes[1].notes[0]


def test_the_budget_decides_and_a_recipe_repeats_it(tmp_path):
    model, data = vit(blocks=6), patches(0, 200, noise=0.5)
    tight, loose = (shrunk(model, "tokens", data, max_drop=limit) for limit in (1.0, 8.0))
    assert kept(loose) < min(kept(tight), 0.8)
    assert error(model, loose.model, patches(1, 200, noise=0.5)) < 0.09
    loose.save_recipe(recipe := tmp_path / "recipe.toml")
    again = shrunk(model, None, data, recipe=recipe)
    assert error(loose.model, again.model, data) == 0


def test_a_plan_is_checked():
    model = vit()
    point = next(iter(shrunk(model, "tokens:keep=0.5").report.passes[1].changed))
    for plan, message in (({point: 3}, "from 26 to 50"), ({"nowhere": 30}, "not in this model")):
        with pytest.raises(onnxshrink.UsageError, match=message):
            shrunk(model, [Tokens().following(plan)])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head": "all"}, "an output depends on the number"),
        ({"head": "flat"}, "number or order"),
        ({"head": "last"}, "number or order"),
        ({"mask": "position"}, "bias by position"),
        ({"mask": "padding"}, "padding mask"),
        ({"length": "T"}, "not fixed"),
    ],
    ids=str,
)
def test_what_would_notice_is_left_alone(options, reason):
    result = shrunk(vit(**options), "tokens:keep=0.5")
    record = result.report.passes[1]
    assert not record.changed and "TopK" not in op_types(result.model)
    assert record.untouched and all(reason in why for why in record.untouched.values())


def test_excluded_layers_keep_their_tokens():
    model = vit("mean")
    first = next(iter(shrunk(model, "tokens:keep=0.5").report.passes[1].changed))
    changed = shrunk(model, "tokens:keep=0.5", exclude=first).report.passes[1].changed
    assert changed and first not in changed


def test_without_data_or_an_amount_nothing_is_merged():
    result = shrunk(vit(), "tokens", max_drop=50)
    assert "TopK" not in op_types(result.model)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_both_exporters(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            parts = self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*parts.unbind(0))
            return x + self.out(mixed.transpose(1, 2).reshape(x.shape))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            stock = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True)
            self.blocks = nn.Sequential(Packed(), stock, Packed())

        def forward(self, x):
            return self.blocks(x).mean(1)

    torch.manual_seed(0)
    path, example = tmp_path / "net.onnx", (torch.from_numpy(patches(0, 2)["x"]),)
    free = {"dynamic_shapes": [{0: "N"}]} if dynamo else {"dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(Net().eval(), example, path, input_names=["x"], dynamo=dynamo, **free)
    result = shrunk(path, "tokens:keep=0.6")
    assert op_types(result.model)["TopK"] == 2
    assert error(path, result.model, patches(1)) < 1e-4


@pytest.mark.parametrize(
    "later", ["quant:bits=4", "prune:keep=0.8", "svd:ratio=0.8", "quant:bits=4,finetune"]
)
def test_later_passes_do_as_well_as_without_merges(later):
    """A refit must pair each token with itself, though small changes alter what is merged."""
    if "finetune" in later:
        pytest.importorskip("torch")
        later += ":epochs=1"
    model, data, held = vit(blocks=4), patches(0, 100, noise=0.5), patches(1, noise=0.5)
    first, second, both = (
        shrunk(model, spec, data) for spec in ("tokens:keep=0.7", later, f"tokens:keep=0.7,{later}")
    )
    assert len(both.report.passes[2].changed) >= 0.7 * len(second.report.passes[1].changed)
    apart = [error(model, each.model, held) for each in (first, second)]
    assert error(model, both.model, held) < 1.2 * np.hypot(*apart)
