"""What is offered after the test split has refused a result."""

import pytest

import onnxshrink
from onnxshrink.io.models import tensor_bytes
from tests.helpers import error, integer_kernels
from tests.passes.test_auto import MODEL, NEW, search
from tests.refusals import refuse, refuse_the_first


def test_a_search_goes_ever_gentler_and_is_never_refused(monkeypatch):
    judged = refuse(monkeypatch, lambda model, _: tensor_bytes(model) < 0.99 * MODEL.ByteSize())
    result = search("svd")
    sizes = list(map(tensor_bytes, judged))
    assert len(sizes) > 2 and sizes == sorted(sizes) and sizes[0] < sizes[1]
    assert result.report.quality.passed and result.report.quality.looks == len(sizes)
    assert error(MODEL, result.model, NEW) < 1e-5


def test_the_first_redo_keeps_the_integer_kernels(monkeypatch):
    bold = search("svd,quant", max_drop=20).model
    refuse_the_first(monkeypatch)
    gentler = search("svd,quant", max_drop=20).model
    assert bold.ByteSize() < gentler.ByteSize() < MODEL.ByteSize() / 3.5
    assert integer_kernels(gentler) >= 2


def test_each_look_at_the_test_split_widens_the_bound(monkeypatch):
    options = {"max_drop": 50, "eval_data": NEW}
    first = search("quant", **options).report.quality
    refuse_the_first(monkeypatch)
    second = search("quant", **options).report.quality
    assert second.looks == 2
    assert (second.bound - second.drop) / second.uncertainty > 1.2 * (
        (first.bound - first.drop) / first.uncertainty
    )


def test_a_stated_amount_is_judged_on_its_estimate():
    quality = search("svd:rank=32", max_drop=1e3).report.quality
    between = search("svd:rank=32", max_drop=(quality.drop + quality.bound) / 2).report.quality
    assert between.drop < between.limit < between.bound and not between.bounded
    with pytest.raises(onnxshrink.BudgetError):
        search("svd:rank=32", max_drop=0.99 * quality.drop)
