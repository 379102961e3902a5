"""The search driver, through a pass such as a third party would write."""

import numpy as np
import pytest

import onnxshrink
from onnxshrink.contract import Outcome
from onnxshrink.layers.layer import layers_by_name
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import Move, TradeoffCurve
from tests.cases import Builder
from tests.helpers import error, run
from tests.plugins import install


def branches(sizes):
    """The sum of one product for each size, which is that of its outputs."""
    b = Builder(0)
    x = b.input(128)
    parts = [b.op("MatMul", x, b.const(b.noise(128, 128, scale=size))) for size in sizes]
    b.op("Sum", *parts, out="y")
    return b.finish(y=("N", 128))[0], {"x": b.noise(1000, 128)}


class Drop(SearchedPass):
    """Remove whole products from a sum."""

    name = "drop"
    off_by: float = 1.0  # The factor by which its estimates are wrong.

    def moves(self, model, context):
        sizes = {x.name: float(np.square(x.matrix()).mean()) for x in context.layers(model)[0]}
        errors = {name: self.off_by * size / sum(sizes.values()) for name, size in sizes.items()}

        def build(plan):
            copy, gone = model.clone(), [name for name, what in plan.items() if what == "gone"]
            layers, total = layers_by_name(copy), copy.graph.outputs[0].producer()
            kept = [x.output for name, x in layers.items() if name not in gone]
            for place in range(len(total.inputs)):
                total.replace_input_with(place, kept[place] if place < len(kept) else None)
            total.resize_inputs(len(kept))
            for name in gone:
                copy.graph.remove(layers[name].node, safe=True)
                del copy.graph.initializers[layers[name].weight.name]
            return Outcome(copy, dict.fromkeys(gone, "dropped"))

        offered = {x: [Move("kept", 1, 0), Move("gone", 0, errors[x])] for x in sizes}
        del offered[max(sizes, key=sizes.get)]
        return Moves(TradeoffCurve(offered), build)


MODEL, DATA = branches([1, *np.geomspace(0.002, 0.05, 24)])


@pytest.mark.parametrize("off_by", [0.01, 1, 100])
def test_a_search_ends_within_and_near_the_budget_however_wrong_the_estimates(off_by):
    result = onnxshrink.optimize(MODEL, Drop(off_by=off_by), data=DATA)
    assert 0.03 < error(MODEL, result.model, DATA) < 0.05


def test_where_no_move_fits_nothing_changes():
    model, data = branches([1, 0.5, 0.4])
    result = onnxshrink.optimize(model, Drop(), data=data)
    assert np.allclose(run(result.model, data)[0], run(model, data)[0], atol=1e-4)


def test_without_a_budget_the_first_guess_is_taken():
    result = onnxshrink.optimize(MODEL, Drop(), data=DATA, max_drop="off")
    assert 0.04 < error(MODEL, result.model, DATA) < 0.06


@pytest.mark.parametrize("goal", ["speed", "size"])
def test_an_installed_pass_that_offers_moves_takes_part_in_auto(monkeypatch, tmp_path, goal):
    install(monkeypatch, Drop, beside="auto quant prune svd")
    result = onnxshrink.optimize(MODEL, "auto:train=false", data=DATA, goal=goal)
    (chosen,) = (point for point in result.report.passes[1].frontier if point.chosen)
    assert chosen.label.startswith("drop,") and error(MODEL, result.model, DATA) < 0.05
    result.save_recipe(recipe := tmp_path / "plan.toml")
    assert onnxshrink.optimize(MODEL, recipe=recipe, data=DATA, goal=goal).model == result.model
