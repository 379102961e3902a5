"""One-layer models whose saved weight can be read back by running them."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.helpers import run
from tests.stacks import parsed


def product(weight):
    rows, columns = weight.shape
    signature = f"(float[n,{rows}] x) => (float[n,{columns}] y)"
    return parsed(signature, "[layer] y = MatMul(x, w)", {"w": weight.astype(np.float32)})


def bell(rows=256, columns=192, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns)).astype(np.float32) / 16


def decoded(model, rows):
    """The weight as ONNX's reference evaluator finds it, with which onnxruntime must agree."""
    feed = {"x": np.eye(rows, dtype=np.float32)}
    (weight,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(run(model, feed)[0], weight, rtol=1e-6)
    return weight


def correlated(rows, count=1024, seed=1):
    """Inputs that mostly lie in a few directions, as real ones do."""
    mixing = np.random.default_rng(0).standard_normal((16, rows)) / 4
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 16)) @ mixing + 0.1 * rng.standard_normal((count, rows))
    return {"x": x.astype(np.float32)}
