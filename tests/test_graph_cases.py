"""Every awkward graph through the main pipelines, judged against the original in onnxruntime."""

import numpy as np
import onnx
import pytest

import onnxshrink
from tests.cases import CASES
from tests.helpers import error, interface, run, shrink
from tests.kinds import KINDS

GRAPHS = CASES | KINDS
every_graph = pytest.mark.parametrize("name", GRAPHS)


def check(original, result, feeds, tolerance):
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(original)
    assert error(original, result, feeds) <= tolerance


@every_graph
@pytest.mark.parametrize("with_data", [True, False])
def test_main_job(name, with_data):
    model, feeds = GRAPHS[name]()
    result = onnxshrink.optimize(model, "svd,quant", data=feeds if with_data else None).model
    check(model, result, feeds, 0.05)
    assert result.ByteSize() <= 0.8 * model.ByteSize()


@every_graph
def test_clean_is_lossless_and_does_not_grow(name):
    model, feeds = GRAPHS[name]()
    result = shrink(model, "clean", feeds).model
    check(model, result, feeds, 1e-3 if "float16" in name else 1e-5)
    assert result.ByteSize() <= 1.01 * model.ByteSize()  # A scalar bias becomes a vector.


@every_graph
@pytest.mark.parametrize(
    "passes",
    [
        "quant:mode=static",
        "quant:mode=static:weights=asymmetric:activations=symmetric:range=minmax",
        "quant:mode=dynamic:granularity=tensor:rounding=nearest",
    ],
)
def test_stated_modes(name, passes):
    model, feeds = GRAPHS[name]()
    result = shrink(model, passes, feeds, portable="asym" in passes).model
    check(model, result, feeds, 0.25 if name == "encoder" and "nearest" in passes else 0.06)


@every_graph
def test_every_layer_is_accounted_for(name):
    model, feeds = GRAPHS[name]()
    _, svd, quant = shrink(model, "svd:rank=40:conv=spatial,quant", feeds).report.passes
    seen = {*svd.changed, *svd.untouched}
    parts = {name.partition("/expand")[0] for name in quant.changed}  # Factors, joined at load.
    assert seen and seen <= {*quant.changed, *quant.untouched, *parts}
    assert all([*svd.untouched.values(), *quant.untouched.values()])


def test_scores_are_not_drowned_by_boxes():
    model, feeds = CASES["boxes_and_scores"]()
    result = onnxshrink.optimize(model, "svd,quant", data=feeds).model
    (before,), (after,) = run(model, feeds), run(result, feeds)
    for columns in (np.s_[..., :4], np.s_[..., 4:]):
        assert np.sqrt(np.mean((before - after)[columns] ** 2)) < 0.05 * before[columns].std()
