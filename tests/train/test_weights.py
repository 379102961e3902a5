"""What is trained and what stays frozen."""

import numpy as np
import onnx_ir as ir
import pytest

pytest.importorskip("torch")

from onnxshrink.train.bridge import to_torch
from onnxshrink.train.module import GraphModule
from onnxshrink.train.tables import is_table
from onnxshrink.utils.errors import ModelError
from tests.train.models import MODELS, TOKENS, build

RNG = np.random.default_rng(0)


def fourier(n):
    angles = 2 * np.pi * np.outer(np.arange(n // 2 + 1), np.arange(n)) / n
    return np.concatenate([np.cos(angles), -np.sin(angles)]).astype(np.float32)


TABLES = {
    **{f"dft_{n}": fourier(n) for n in (4, 8, 32, 512)},
    "dft_transposed": fourier(16).T,
    "windowed_dft_kernel": (fourier(64) * np.hanning(64))[:, None],
    "rotary": np.sin(np.outer(np.arange(128), 1e4 ** -np.linspace(0, 1, 16))),
    "causal_mask": np.triu(np.full((4, 4), -np.inf), 1),
    "keep_mask": np.tril(np.ones((4, 4))),
    "filter_bank": np.maximum(1 - np.abs(np.arange(40) / 4.3 - np.arange(8)[:, None]), 0),
}
LEARNED = {
    "dense": RNG.normal(size=(16, 4)),
    "zeros": np.zeros((8, 8)),
    "ones": np.ones(8),
    "signs": np.sign(RNG.normal(size=(16, 16))),
    "rank_one": np.outer(RNG.normal(size=8), RNG.normal(size=8)),
    "sparse": RNG.normal(size=(16, 16)) * (RNG.random((16, 16)) < 0.1),
}


@pytest.mark.parametrize("name", [*TABLES, *LEARNED])
def test_tables_are_told_from_weights(name):
    assert is_table((TABLES | LEARNED)[name]) == (name in TABLES)


def test_branches_and_constant_nodes_hold_weights():
    shapes = [tuple(p.shape) for p in to_torch(MODELS["if_then"][0][0]).parameters()]
    assert sorted(shapes) == [(4,), (4, 1), (4, 4)]


def test_a_basis_read_as_a_weight_stays_frozen():
    model, _ = build("a = MatMul(x, basis) y = MatMul(a, w)", TOKENS, basis=fourier(4).T, w=(6, 2))
    assert list(to_torch(model).weights) == ["w"]


def test_a_scale_on_packed_codes_stays_frozen():
    body = "f = Cast <to = 1> (codes) w = Mul(f, scale) y = MatMul(x, w)"
    model, _ = build(body, TOKENS, codes=np.ones((4, 2), np.int8), scale=(2,))
    assert not to_torch(model).weights


def test_a_gain_shared_with_a_statistic_stays_frozen():
    body = "y = BatchNormalization(x, ones, beta, mean, ones)"
    model, _ = build(body, TOKENS, ones=np.ones(3, np.float32), beta=(3,), mean=(3,))
    assert list(to_torch(model).weights) == ["beta"]


def test_marks_override_the_rule():
    model = ir.from_proto(MODELS["cnn"][0][0])
    model.graph.initializers["w"].meta["trainable"] = False
    model.graph.initializers["mu"].meta["trainable"] = True
    assert set(GraphModule(model).weights) == {"b", "gamma", "beta", "mu", "slope", "head"}


def test_integers_cannot_be_marked_trainable():
    model = ir.from_proto(MODELS["detector"][0][0])
    model.graph.initializers["shape"].meta["trainable"] = True
    with pytest.raises(ModelError, match="'shape'"):
        GraphModule(model)
