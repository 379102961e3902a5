import json

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.analysis import inspection
from onnxshrink.contract import Pass, Stage
from onnxshrink.runtime.timing import latencies
from tests.cases import CASES
from tests.helpers import kernels, shrink, tensors
from tests.kinds import KINDS
from tests.plugins import install
from tests.stacks import parsed, samples, stack


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(inspection, "latencies", lambda *args: latencies(*args, 0.001))


def stored(found):
    return sum(row.bytes for row in (*found.layers, *found.others))


def test_each_layer_has_its_bytes_multiplies_and_time():
    model = stack()
    before = model.SerializeToString()
    found = onnxshrink.inspect(model, input_shapes={"x": (500, 32)})
    assert [(x.name, x.multiplies) for x in found.layers] == [
        ("first", 500 * 32 * 64),
        ("second", 500 * 64 * 48),
        ("third", 500 * 48 * 10),
    ]
    assert [x.bytes for x in found.layers] == [4 * 33 * 64, 4 * 64 * 48, 4 * 48 * 10]
    assert (
        stored(found) == found.total.memory_bytes == sum(a.nbytes for a in tensors(model).values())
    )
    assert found.total.bytes == len(before) and model.SerializeToString() == before
    assert all(x.time_ms > 0 and x.kernel in kernels(model) for x in found.layers)
    assert json.loads(found.to_json())["layers"][0]["name"] == "first"


@pytest.mark.parametrize("name", [*CASES, *KINDS])
def test_every_byte_is_charged_once(name):
    model, feeds = (CASES | KINDS)[name]()
    found = onnxshrink.inspect(model, data=feeds)
    assert stored(found) <= found.total.bytes
    assert stored(found) >= sum(a.nbytes for a in tensors(model).values()) or found.notes
    assert len({x.name for x in found.layers}) == len(found.layers) > 0
    assert any(x.kernel for x in found.layers)


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight-only"])
def test_a_quantized_model_keeps_its_layers_and_multiplies(mode):
    model = shrink(stack(), f"quant:mode={mode}", samples()).model
    found = onnxshrink.inspect(model)
    assert [x.multiplies for x in found.layers] == [32 * 64, 64 * 48, 48 * 10]
    assert all(x.multiplies <= x.bytes < 2 * x.multiplies for x in found.layers)
    assert all(x.kernel in kernels(model) for x in found.layers)


def test_passes_apply_by_the_kind_of_layer():
    body = """
        [plain] a = Conv(x, w1)  b = Relu(a)  [depthwise] c = Conv<group=8>(b, w2)
        [last] y = Conv(c, w3)  [alone] z = Conv(x, w4)
    """
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (4, 8, 1, 1), "w4": (4, 3, 5, 5)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    model = parsed("(float[1,3,8,8] x) => (float[1,4,4,4] y, float[1,4,4,4] z)", body, weights)
    found = onnxshrink.inspect(model)
    passes = {x.name: {"svd", "prune", "quant"} & set(x.passes) for x in found.layers}
    assert passes["plain"] == passes["last"] == {"svd", "prune", "quant"}
    assert "svd" not in passes["depthwise"] and passes["alone"] == {"svd", "quant"}
    assert "depthwise" in next(x for x in found.passes if x.name == "svd").refused


def test_a_pass_can_say_where_it_applies_and_a_broken_one_is_noted(monkeypatch):
    class Mine(Pass):
        name, stage = "mine", Stage.STRUCTURE

        @classmethod
        def applies(cls, model, context):
            return {"first": None, "second": "too wide"}

    install(monkeypatch, Mine)
    found = onnxshrink.inspect(stack())
    assert ["mine" in x.passes for x in found.layers] == [True, False, False]
    assert found.passes[-1].refused == {"second": "too wide"}
    assert "broken cannot be loaded" in found.notes[0]


def test_an_unnamed_layer_goes_by_a_name_that_exclude_takes():
    model = stack()
    for node in model.graph.node:
        node.name = ""
    name = onnxshrink.inspect(model, data=samples(1)).layers[1].name
    assert list(shrink(model, "quant", exclude=name).report.passes[1].untouched.values()) == [
        "excluded"
    ]


def test_external_data_counts_in_the_size(tmp_path):
    onnx.save(stack(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    found = onnxshrink.inspect(tmp_path / "m.onnx")
    assert found.total.bytes == sum(path.stat().st_size for path in tmp_path.iterdir())
