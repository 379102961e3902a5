"""Quantization-aware training: what torch evaluates is what the lowered model computes."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from onnxshrink.graph.edit import content
from onnxshrink.io.models import to_proto
from onnxshrink.layers import fake_quant
from onnxshrink.lowering.lower import lower
from onnxshrink.pipeline import manager
from onnxshrink.train.student import Student
from onnxshrink.train.teacher import as_tensors
from tests.cases import CASES
from tests.helpers import error, integer_kernels, run, shrink
from tests.kinds import KINDS
from tests.train.nets import classifier, samples


@pytest.fixture
def working_model(monkeypatch):
    """The model as a pass after `passes` would get it."""

    def build(model, passes, feeds):
        seen = []
        monkeypatch.setattr(manager, "lower", lambda m, portable: seen.append(m) or lower(m))
        shrink(model, passes, feeds)
        return seen[-1]

    return build


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("residual_net", "mode=static"),
        ("residual_net", "mode=static:weights=asymmetric:granularity=tensor"),
        ("mobile_block", "mode=static"),
        ("dead_channels", "mode=static"),
        ("residual_net", "mode=static:bits=3"),
        ("residual_net", "mode=static:scale=pow2"),
        ("odd_sizes", "mode=weight-only:bits=4:block=16:weights=asymmetric"),
        ("residual_net", "mode=weight-only:bits=3:block=16"),
        ("u8s8_saturation", "mode=static"),
        ("u8s8_saturation", "mode=dynamic"),
        ("tied_embedding", "mode=weight-only"),
        ("encoder", "mode=dynamic"),
    ],
)
def test_torch_and_onnxruntime_agree_after_every_parameter_has_moved(working_model, name, options):
    model, feeds = (CASES | KINDS)[name]()
    start = working_model(model, f"quant:{options}", feeds)
    student, generator = Student(start, ()), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in student.parameters():
            size = float(parameter.square().mean().sqrt()) or 1
            parameter += 0.1 * size * torch.randn(parameter.shape, generator=generator)
        (expected,) = student.graph.run(as_tensors(feeds, torch.device("cpu"))).values()
    trained = student.write_back()
    before, after = to_proto(lower(start)), to_proto(lower(trained))
    (actual,) = run(after, feeds)
    assert np.sqrt(np.square(actual - expected.numpy()).mean()) < 2e-3 * actual.std()
    assert error(before, after, feeds) > 0.02
    assert integer_kernels(after) == integer_kernels(before)
    for weight in trained.graph.initializers.values():
        if gridded := fake_quant.grid_of(weight):
            matrix = gridded.layout.to_matrix(content(weight))
            assert np.array_equal(gridded.grid.nearest(matrix), matrix)
            old = fake_quant.grid_of(start.graph.initializers[weight.name])
            assert np.array_equal(gridded.grid.scale, old.grid.scale) == ("pow2" in options)


def test_gradients_reach_the_weights_and_both_kinds_of_scale(working_model):
    student = Student(working_model(classifier(), "quant:mode=static", samples()), ())
    student.graph(torch.from_numpy(samples()["x"])).square().sum().backward()
    assert len(list(student.parameters())) == 3 * 4
    assert all(parameter.grad.any() for parameter in student.parameters())


def test_training_after_quant_helps_and_keeps_the_integer_kernels():
    model, passes = classifier(), "svd:rank=4,quant:mode=static"
    plain, tuned = (
        shrink(model, each, samples(), eval_data=samples(seed=1), metric="top1")
        for each in (passes, f"{passes},finetune:epochs=8")
    )
    assert tuned.report.quality.drop < 0.9 * plain.report.quality.drop
    assert integer_kernels(tuned.model) == integer_kernels(plain.model) > 0
