"""A model that draws random numbers is judged on the same draws, and stays random."""

import copy

import numpy as np
import onnx
import pytest

import onnxshrink
from tests.helpers import session
from tests.stacks import LAYERS, samples, stack

NOISE = {
    "like": "r = RandomNormalLike(b)",
    "fixed shape": "r = RandomUniform<shape=[64]>()",
    "two alike": "p = RandomNormalLike(b) q = RandomNormalLike(b) r = Sub(p, q)",
    "dropout": """
        half = Constant<value=float {0.5}>() on = Constant<value=bool {1}>()
        unread, mask = Dropout(b, half, on) r = Cast<to=1>(mask)
    """,
}


def noisy(noise):
    body = LAYERS.replace("[second] c = MatMul(b,", f"{noise} z = Add(b, r) [second] c = MatMul(z,")
    return stack(body)


def two_runs(model):
    """The outputs of two runs on the same samples, with the same draws on every call."""
    model = copy.deepcopy(model)
    nodes = [node for node in model.graph.node if node.op_type.startswith(("Random", "Dropout"))]
    for seed, node in enumerate(sorted(nodes, key=lambda node: node.output[0])):
        number = seed if node.op_type == "Dropout" else float(seed)
        node.attribute.append(onnx.helper.make_attribute("seed", 1 + number))
    loaded = session(model)
    return np.stack([loaded.run(None, samples(64))[0] for _ in range(2)])


@pytest.mark.parametrize("passes", ["svd,quant", "prune"])
@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
def test_the_gate_sees_the_damage_and_not_the_noise(noise, passes):
    result = onnxshrink.optimize(noisy(noise), passes, data=samples(200), metric="error")
    onnx.checker.check_model(result.model, full_check=True)
    assert not any(a.name == "seed" for node in result.model.graph.node for a in node.attribute)
    expected, actual = (two_runs(model) for model in (noisy(noise), result.model))
    assert np.std(actual - expected) < 0.1 * expected.std()
    assert np.std(np.subtract(*actual)) == pytest.approx(np.std(np.subtract(*expected)), rel=0.1)
    if "quant" in passes:
        assert result.report.after.bytes < result.report.before.bytes / 2


def test_a_layer_ahead_of_the_noise_is_probed_on_the_same_draws():
    model = noisy(NOISE["like"])
    result = onnxshrink.optimize(model, "svd", data=samples(200), metric="error", goal="size")
    assert 0 < result.report.passes[-1].sensitivity["first"] < 3


def test_noise_inside_a_function():
    model = noisy("r = local.Noise(b)")
    model.opset_import.add(domain="local", version=1)
    text = '<domain: "local", opset_import: ["": 18]> Noise (u) => (v) { v = RandomNormalLike(u) }'
    model.functions.append(onnx.parser.parse_function(text))
    assert onnxshrink.optimize(model, "clean", metric="error").report.quality.drop < 0.01
