"""Rewrites that should be exact are, at any shape; one that is not is undone."""

import onnx
import pytest

import onnxshrink
from onnxshrink.graph.edit import Editor, ints
from onnxshrink.passes import clean
from tests.cases import SAMPLES, Builder
from tests.helpers import declared, error, integer_kernels, matrices, op_types, shrink
from tests.kinds import info
from tests.reported import shrinking_resize, tied_head_stored_transposed


def flipping(axis):
    """A faulty step, which reverses an axis of the input and so does nothing at size 1."""

    def step(model):
        first = model.graph[0]
        bounds = ints(-1), ints(-(2**31)), ints(axis), ints(-1)
        first.replace_input_with(0, Editor(model).op(first, "Slice", first.inputs[0], *bounds))

    return step


def fixing_the_length(model):
    first = model.graph[0]
    first.replace_input_with(0, Editor(model).op(first, "Reshape", first.inputs[0], ints(0, 1, 8)))


@pytest.mark.parametrize("fault", [flipping(0), fixing_the_length, flipping(2)])
def test_the_step_that_differs_is_undone_and_the_others_stay(fault, monkeypatch):
    """All samples have a length of 1, and the first two faults do not show on any one of them."""
    monkeypatch.setattr(clean, "normalise_pools", fault)
    b = Builder(0)
    b.op("Mul", b.matmul(b.input(1, 8, dims=("N", "T", 8)), 8, 8), b.const(2), out="y")
    model, feeds = b.finish(y=("N", "T", 8))
    result = shrink(model, "clean", feeds)
    assert op_types(result.model) == {"MatMul": 1}
    assert error(model, result.model, {"x": b.noise(3, 5, 8)}) < 1e-6
    (note,) = result.report.passes[0].notes
    assert "undone: normalising pools" in note


@pytest.mark.parametrize("scales", [(0.6, 0.6), (1, 0.3), (1.5, 2.5), (0.6, 1.5)])
def test_a_resize_of_opset_10_picks_the_same_pixels(scales):
    """No later Resize shrinks one axis and grows another as this one does, so its opset stays."""
    model, feeds = shrinking_resize(0, scales)
    result = shrink(model, "quant", feeds).model
    assert error(model, result, {"x": Builder(0).noise(4, 32, 7, 11, scale=1)}) < 0.05
    assert bool(integer_kernels(result)) == (scales != (0.6, 1.5))
    assert result.ByteSize() < model.ByteSize() / 3.5


def test_a_conversion_that_differs_only_at_other_sizes_is_refused():
    model, feeds = shrinking_resize(0, (0.6, 1.5))
    tiny = {"x": feeds["x"][:, :, :2, :2]}
    with pytest.raises(onnxshrink.UsageError, match="cannot be converted"):
        shrink(model, "quant:mode=static", tiny)


@pytest.mark.parametrize("free", [-1, "?", "None"])
@pytest.mark.parametrize("place", ["graph", "branch", "function"])
def test_a_placeholder_is_neither_a_size_nor_a_name(place, free):
    """The result is scaled by a length, and expanded from one free axis to another."""
    b, inner = Builder(0), Builder(1, "inner_")
    x = b.matmul(b.input(3, 128, dims=(free, free, 128)), 128, 128, "hidden")
    writer = b if place == "graph" else inner
    same = writer.op("Relu", x)
    size = writer.op("Cast", writer.op("Shape", same, start=1, end=2), to=onnx.TensorProto.FLOAT)
    mean = writer.op("ReduceMean", same, axes=[2])
    wide = writer.op(
        "Expand",
        writer.op("Slice", mean, *(writer.op("Constant", value_ints=[n]) for n in (0, 1, 1))),
        writer.op("Shape", mean),
    )
    writer.op("Add", writer.op("Mul", same, size), wide, out="z")
    notes = [info(name, (free, free, 128)) for name in (same, "z")]
    if place == "branch":
        branch = inner.graph(notes[1])
        branch.value_info.append(notes[0])
        condition = b.op("Greater", b.op("ReduceSum", x, keepdims=0), b.const(0))
        b.op("If", condition, then_branch=branch, else_branch=branch, out="outer")
    elif place == "function":
        b.op("Scaled", x, domain="local", out="outer")
    b.matmul("z" if place == "graph" else "outer", 128, 64, "y")
    model, feeds = b.finish(ir_version=10, y=(free, free, 64))
    model.graph.value_info.extend(notes if place == "graph" else [info(x, (free, free, 128))])
    if place == "function":
        imports = model.opset_import[:1]
        function = onnx.helper.make_function("local", "Scaled", [x], ["z"], inner.nodes, imports)
        function.value_info.extend(notes)
        model.functions.append(function)
    result = onnxshrink.optimize(model, "svd,quant", data=feeds)
    assert not result.report.passes[0].notes and declared(result.model) == declared(model)
    assert error(model, result.model, {"x": b.noise(SAMPLES, 7, 128, scale=1)}) < 0.06


def test_a_tied_head_is_stored_once():
    model, feeds = tied_head_stored_transposed(0)
    assert len(matrices(shrink(model, "clean", feeds).model)) == 1
    result = shrink(model, "quant:mode=dynamic", feeds).model
    assert result.ByteSize() < model.ByteSize() / 7 and integer_kernels(result) == 1


@pytest.mark.parametrize(("change", "stored"), [(0, 1), (1e-3, 2)])
def test_only_an_exact_copy_is_tied(change, stored):
    b = Builder(0)
    table = b.noise(50, 16)
    head = table.copy()
    head[30, 2] += change
    ids = b.feed("ids", b.rng.integers(50, size=SAMPLES))
    b.op("Gemm", b.op("Gather", b.const(table), ids), b.const(head), transB=1, out="y")
    model, feeds = b.finish(y=("N", 50))
    result = shrink(model, "clean", feeds).model
    assert len(matrices(result)) == stored and error(model, result, feeds) == 0


@pytest.mark.parametrize("codes", ["UINT8", "INT4"])
def test_a_weight_behind_a_quantizer_is_stored_as_its_codes(codes):
    b, kind = Builder(0), getattr(onnx.TensorProto, codes)
    b.initializers.append(onnx.helper.make_tensor("zero", kind, [4, 64], [3] * 256))
    grid, blocks = (
        (b.const(b.rng.uniform(0.02, 0.04, (4, 64))), "zero"),
        {"axis": 0, "block_size": 32},
    )
    stored = b.op("QuantizeLinear", b.const(b.matrix(128, 64)), *grid, **blocks)
    b.op("MatMul", b.input(128), b.op("DequantizeLinear", stored, *grid, **blocks), out="y")
    model, feeds = b.finish(opset=21, ir_version=10, y=("N", 64))
    result = shrink(model, "clean", feeds).model
    assert result.ByteSize() < model.ByteSize() / 3.4 and error(model, result, feeds) == 0
