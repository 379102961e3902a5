"""Training computes in full float32, whatever torch is set to, and leaves the settings alone."""

from contextlib import suppress
from functools import partial

import pytest

pytest.importorskip("torch")

from torch import backends

from onnxshrink.train.module import GraphModule
from tests.helpers import shrink
from tests.train.nets import classifier, samples

OPERATORS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def precisions():
    return [operators.fp32_precision for operators in OPERATORS]


def choose(chosen):
    for operators, precision in zip(OPERATORS, chosen, strict=True):
        operators.fp32_precision = precision


@pytest.mark.parametrize("interrupted", [False, True])
def test_tf32_is_off_whenever_the_module_runs(interrupted, monkeypatch, request):
    chosen, seen, run = ["tf32", "tf32", "tf32", "bf16"], set(), GraphModule.run
    request.addfinalizer(partial(choose, precisions()))
    choose(chosen)

    def watched(*args, **options):
        seen.update(precisions())
        if interrupted:
            raise KeyboardInterrupt
        return run(*args, **options)

    monkeypatch.setattr(GraphModule, "run", watched)
    with suppress(KeyboardInterrupt):
        shrink(classifier(), "quant:bits=4,finetune:epochs=1", samples(100))
    assert seen == {"ieee"}
    assert precisions() == chosen
