"""Under default settings, no search ruins a model, and none is safe only by giving up."""

import pytest

import onnxshrink
from tests.evaluation.ruinable import CASES
from tests.helpers import session


def runner(model):
    loaded = session(model)
    return lambda **feed: loaded.run(None, feed)


@pytest.mark.parametrize("passes", ["svd,prune,quant", "auto:train=false"])
@pytest.mark.parametrize("name", CASES)
def test_the_loss_in_service_is_small(name, passes):
    model, data, harm, limit, metric = CASES[name]()
    result = onnxshrink.optimize(model, passes, data=data)
    assert harm(runner(model), runner(result.model)) <= limit
    assert result.model.ByteSize() < model.ByteSize() / 1.5
    assert metric in {check.metric for check in result.report.quality.checks}
