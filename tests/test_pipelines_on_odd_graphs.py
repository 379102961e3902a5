"""The usual pipelines, from the command line, on old and new opsets and on custom operators."""

import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxshrink import cli
from onnxshrink.runtime.session import CUSTOM_OPS
from tests import helpers
from tests.cases import Builder
from tests.helpers import error, interface, op_types, ort, session, shrink

PIPELINES = ["svd,quant", "prune", "auto"]


def net(opset, middle=lambda b, x: x):
    """A small classifier, half of whose hidden channels hardly count."""
    b = Builder(0)
    x = b.op("Relu", b.batch_norm(b.conv(b.input(8, 4, 4), 8, 32), 32))
    x = b.op("Flatten", b.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    x = b.op("Relu", b.dense(middle(b, x), 128, 256))
    faint = b.matrix(256, 128) * np.tile([1, 1e-3], 128)[:, None]
    x = b.op("Relu", b.op("Add", b.op("MatMul", x, b.const(faint)), b.const(b.noise(128))))
    b.op("Softmax", b.dense(x, 128, 10), axis=1, out="y")
    return b.finish(opset, 4 if opset < 9 else 10, y=("N", 10))


def newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 7, -1):
        try:
            session(net(opset)[0])
        except Exception:
            continue
        return opset
    raise AssertionError("No opset loads.")


@pytest.fixture
def optimized(tmp_path, monkeypatch):
    def optimized(model, feeds, passes):
        monkeypatch.chdir(tmp_path)
        onnx.save(model, "in.onnx")
        np.savez("data.npz", **feeds)
        line = "onnxshrink optimize in.onnx out.onnx --data data.npz --metric error --passes"
        monkeypatch.setattr(sys, "argv", [*line.split(), passes])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as caught:
            cli.main()
        assert not caught.value.code
        result = onnx.load("out.onnx")
        onnx.checker.check_model(result, full_check=True)
        assert interface(result) == interface(model)
        assert result.ByteSize() < (0.7 if passes == "prune" else 0.35) * model.ByteSize()
        assert error(model, result, feeds) < 0.05
        return result

    return optimized


@pytest.mark.parametrize("passes", PIPELINES)
@pytest.mark.parametrize("opset", [7, 8, "newest"])
def test_opsets(opset, passes, optimized):
    optimized(*net(newest_opset() if opset == "newest" else opset), passes)


@pytest.mark.parametrize("opset", [7, 9, 12])
def test_a_softmax_gains_no_reshapes_with_a_newer_opset(opset):
    model, feeds = net(opset)
    assert "Shape" not in op_types(shrink(model, "quant:mode=static", feeds).model)


@pytest.mark.parametrize("passes", PIPELINES)
def test_an_operator_of_the_runtime(passes, optimized):
    def middle(b, x):
        return b.fused("Trilu", x, b.const(1000, np.int64), upper=0)[0]  # It keeps all entries.

    model, feeds = net(8, middle)
    assert op_types(optimized(model, feeds, passes))["Trilu"] == 1


@pytest.mark.parametrize("passes", PIPELINES)
@pytest.mark.parametrize("opset", [8, 17])
def test_an_operator_from_a_library(opset, passes, optimized, monkeypatch):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()

    class Options(ort.SessionOptions):
        def __init__(self):
            super().__init__()
            self.register_custom_ops_library(library)

    def middle(b, x):
        b.op("NegPos", x, domain="ai.onnx.contrib")
        b.nodes[-1].output.append("positive")
        return "positive"

    model, feeds = net(opset, middle)
    monkeypatch.setenv(CUSTOM_OPS, library)
    # Only this test's own sessions get the library by another way than the variable.
    own = SimpleNamespace(SessionOptions=Options, InferenceSession=ort.InferenceSession)
    monkeypatch.setattr(helpers, "ort", own)
    assert op_types(optimized(model, feeds, passes))["NegPos"] == 1
