from dataclasses import replace

from onnxshrink.gate import Gate
from tests.helpers import error
from tests.passes.test_auto import MODEL, NEW, search


def test_the_last_retry_leaves_room_for_harm_that_only_the_judge_sees(monkeypatch):
    measure = Gate.measure

    def harsher(self, model, label):
        score = measure(self, model, label)
        return replace(score, drop=score.drop + 10 * ("Judging" in label))

    monkeypatch.setattr(Gate, "measure", harsher)
    result = search("svd")
    assert len(result.report.notes) == 2 and error(MODEL, result.model, NEW) < 0.02
