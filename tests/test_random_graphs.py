"""Every installed pass on random graphs, judged against the original in onnxruntime.

For a longer search, give a range of seeds: RANDOM_GRAPHS=100:200.
"""

import os
import zlib
from importlib.util import find_spec

import onnx
import pytest

import onnxshrink
from onnxshrink.contract import Stage
from onnxshrink.pipeline.parsing import pass_class, pass_names
from tests.helpers import error, interface
from tests.random_graphs import random_model

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:3").split(":")))
#: Amounts that make a pass act on models this small, and short training.
STATED = ("svd:ratio=0.5", "prune:keep=0.5", "quant:mode=static", "quant:bits=4")
BRIEF = {"finetune": "svd:ratio=0.5,finetune:epochs=1", "inq": "inq:epochs=1"}
#: These go only as far as the budget of 5% allows.
WITHIN_BUDGET = ("svd", "prune", "quant", "auto")


def shrunk(model, feeds, passes, **options):
    """The result, be it within budget or not, and its error on samples that nothing has fitted."""
    fit, held = ({"x": part} for part in (feeds["x"][32:], feeds["x"][:32]))
    try:
        result = onnxshrink.optimize(
            model, passes, data=fit, eval_data=held, metric="error", **options
        )
    except onnxshrink.BudgetError as missed:
        result = missed.result
    onnx.checker.check_model(result.model, full_check=True)
    assert interface(result.model) == interface(model)
    measured = error(model, result.model, held)
    assert measured <= 1.01 * result.report.quality.drop / 100 + 1e-5, "the report flatters"
    return result, measured


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", pass_names())
def test_each_pass(name, seed):
    kind = pass_class(name)
    if kind.stage is Stage.RECOVERY and not find_spec("torch"):
        pytest.skip("needs torch")
    model, feeds = random_model(1000 * seed + zlib.crc32(name.encode()) % 1000)
    _, measured = shrunk(model, feeds, BRIEF.get(name, name))
    if kind.stage is Stage.LOSSLESS:
        assert measured < 1e-4
    elif name in WITHIN_BUDGET:
        assert measured < 0.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("passes", STATED)
def test_stated_amounts(passes, seed):
    model, feeds = random_model(len(STATED) * seed + STATED.index(passes))
    _, measured = shrunk(model, feeds, passes, max_drop="off", portable=seed % 2 == 1)
    assert measured < (0.2 if "static" in passes else 1.5)


def test_the_seed_decides_the_graph():
    assert random_model(1)[0] == random_model(1)[0] != random_model(2)[0]
