import pytest

import onnxshrink
from onnxshrink.gate import Gate
from onnxshrink.metrics.base import Score
from onnxshrink.passes.svd import Svd
from tests.passes.test_auto import search


def test_a_near_miss_is_redone_gently_and_then_with_a_fifth_of_the_budget(monkeypatch):
    measure, run, budgets = Gate.measure, Svd.run, []

    def never(self, model, label):
        return Score(12.1, 0) if "Judging" in label else measure(self, model, label)

    def watched(self, model, context):
        budgets.append(context.budget)
        return run(self, model, context)

    monkeypatch.setattr(Gate, "measure", never)
    monkeypatch.setattr(Svd, "run", watched)
    with pytest.raises(onnxshrink.BudgetError):
        search("svd")
    first, second, last = budgets
    assert first == 12 and 0.4 * first < second <= 0.6 * first and last <= 0.2 * second
