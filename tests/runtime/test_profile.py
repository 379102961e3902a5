import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxshrink.io.models import load_model
from onnxshrink.runtime import profile, session
from tests.helpers import kernels

FEED = {"x": np.ones((4, 256), np.float32)}


def parsed(body, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[4,256] x) => (float[4,256] y) {{{body}}}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


@pytest.mark.parametrize("name", ["plain", 'a "quoted" \\ name\n\x1b', ""])
def test_the_nodes_are_those_that_onnxruntime_runs(name):
    model = parsed("a = Gemm(x, w) b = Relu(a) y = Softmax(b)", w=np.eye(256, dtype=np.float32))
    model.graph.node[2].name = name
    found = profile.profile(load_model(model), FEED, 1, 0.01)
    assert [node.operator for node in found.nodes] == list(kernels(model))
    assert found.nodes[0].outputs == ("b",) and found.nodes[0].seconds > 0
    assert not name or found.nodes[1].name == name


def test_a_loop_does_not_count_the_nodes_in_it_again(tmp_path, monkeypatch):
    def node(name, operator, start, length):
        args = {"op_name": operator, "node_index": "0"}
        return {
            "cat": "Node",
            "name": f"{name}_kernel_time",
            "ts": start,
            "dur": length,
            "args": args,
        }

    events = [node("a", "Relu", 0, 5), node("b", "Mul", 12, 20), node("b", "Mul", 40, 30)]
    events += [node("c", "Loop", 10, 70), {"cat": "Session", "name": "model_run"}]
    (trace := tmp_path / "trace.json").write_text(json.dumps(events))
    monkeypatch.setattr("onnxruntime.InferenceSession.end_profiling", lambda _: str(trace))
    found = profile.profile(load_model(parsed("y = Relu(x)")), FEED, 1, 0.01)
    assert {x.name: round(1e6 * x.seconds) for x in found.nodes} == {"a": 5, "b": 50, "c": 20}


def test_memory_counts_weights_as_they_are_after_folding():
    codes = np.ones((256, 256), np.int8)
    model = parsed("f = Cast<to=1>(w) y = MatMul(x, f)", w=codes)
    assert session.loaded(load_model(model)).weight_bytes == 4 * codes.size
