"""Training through grids of fewer than eight bits."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from onnxshrink.layers.fake_quant import WeightGrid
from onnxshrink.layers.layout import Layout
from onnxshrink.passes.inq.steps import Progress
from onnxshrink.solve.levels import sign_grid
from onnxshrink.train.grids import SIGN_REACH, Rounding
from tests.helpers import error, shrink
from tests.kinds import KINDS
from tests.levels import bell, correlated, decoded, product
from tests.train.nets import classifier, samples


def test_a_sign_passes_the_gradient_only_inside_one():
    hidden = torch.tensor([[-1.5, -0.9, 0.0, 0.4, 1.1]], requires_grad=True)
    grid = sign_grid(np.ones((1, 5, 1), np.float32), scaled=False)
    signs = Rounding(WeightGrid(grid, Layout((1, 5), (0, 1))))(SIGN_REACH * hidden)
    signs.sum().backward()
    assert signs.tolist() == [[-1, -1, 1, 1, 1]]
    assert (hidden.grad != 0).tolist() == [[False, True, True, True, False]]


def test_frozen_weights_survive_training_and_weight_decay(monkeypatch):
    seen, advance = [], Progress.advance

    def spy(self, *args):
        seen.append((advance(self, *args)[0], self.frozen[0]))
        return seen[-1][0][None]

    monkeypatch.setattr(Progress, "advance", spy)
    passes = (
        "inq:train=true:bits=3:schedule=0.5/0.8/1:epochs=3:weight-decay=1,finetune:epochs=1:lr=0.1"
    )
    result = shrink(product(bell(64, 96)), passes, correlated(64))
    final = decoded(result.model, 64)
    assert [round(frozen.mean(), 2) for _, frozen in seen] == [0.5, 0.8, 1]
    assert all((final[frozen] == matrix[frozen]).all() for matrix, frozen in seen)
    assert result.report.passes[1].curve


@pytest.mark.parametrize("grid", ["binarize", "binarize:activations=true", "quant:bits=2:block=16"])
def test_training_wins_quality_back_at_no_more_bytes(grid):
    model, data, new = classifier(), samples(), samples(seed=1)
    rough, tuned = (
        shrink(model, passes, data, metric="error").model
        for passes in (grid, f"{grid},finetune:epochs=8")
    )
    assert error(model, tuned, new) < 0.98 * error(model, rough, new)
    assert tuned.ByteSize() <= rough.ByteSize() + 16


@pytest.mark.parametrize(
    "passes", ["inq:epochs=1", "inq:epochs=1:train=true", "binarize,finetune:epochs=2"]
)
def test_recurrent_layers(passes):
    model, feeds = KINDS["recurrent"]()
    result = shrink(model, passes, feeds).model
    assert result.ByteSize() < model.ByteSize() / (5 if "inq" in passes else 16)
    assert error(model, result, feeds) < (0.3 if "inq" in passes else 0.9)
