"""A model that draws random numbers is judged on the same draws, and stays random."""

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


@pytest.mark.parametrize("passes", ["svd,quant", "prune"])
@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
def test_the_gate_sees_the_damage_and_not_the_noise(noise, passes):
    result = onnxshrink.optimize(noisy(noise), passes, data=samples(200), metric="error")
    onnx.checker.check_model(result.model, full_check=True)
    assert not any(a.name == "seed" for node in result.model.graph.node for a in node.attribute)
    loaded = session(result.model)
    first, second = (loaded.run(None, samples(8))[0] for _ in range(2))
    assert np.std(first - second) > 0.2 * first.std()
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
