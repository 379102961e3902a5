"""Small files that declare too much are refused, within a memory cap."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxshrink.io.limits import MAX_DEPTH
from tests.helpers import ROOT, error, shrink
from tests.stacks import parsed, samples, stack

SIGNATURE = "(float[n,32] x) => (float[n,32] y)"


def nested(depth):
    model = parsed(SIGNATURE, "top = ReduceMax<keepdims=0>(x)  c = Cast<to=9>(top)", {})
    graph, result = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[result])
        other, graph = (
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("else_branch", "then_branch")
        )
        for branch, result in ((other, f"else{level}"), (graph, f"then{level}")):
            branch.name = result
            branch.output.add(name=result).type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        other.node.add(op_type="Neg", input=["x"], output=[other.name])
    graph.node.add(op_type="Tanh", input=["x"], output=[result])
    return model


def calls(levels, times, last="Tanh"):
    """Each function calls the next one so many times."""
    model = parsed(SIGNATURE, "y = local.f0(x)", {})
    model.opset_import.add(domain="local", version=1)
    for level in range(levels):
        op_type = f"f{level + 1}" if level + 1 < levels else last
        domain = "" if op_type == "Tanh" else "local"
        body = [
            helper.make_node(op_type, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(times)
        ]
        function = "local", f"f{level}", ["v0"], [f"v{times}"], body, model.opset_import
        model.functions.append(helper.make_function(*function))
    return model


def with_dims(*dims, raw=True):
    model = stack()
    model.graph.initializer[0].dims[:] = dims
    if not raw:
        model.graph.initializer[0].ClearField("raw_data")
    return model


def filled(size):
    body = "ones = ConstantOfShape(size)  sum = ReduceSum<keepdims=0>(ones)  y = Add(x, sum)"
    return parsed(SIGNATURE, body, {"size": np.array([size, size])})


def sparse(size):
    model = parsed(SIGNATURE, "sum = ReduceSum<keepdims=0>(s)  y = Add(x, sum)", {})
    parts = numpy_helper.from_array(np.ones(1, "f"), "s"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size, size]))
    return model


def wide(size):
    return parsed(f"(float[1,{size}] x) => (float[1,{size}] y)", "y = Tanh(x)", {})


REFUSED = {
    "nested": (nested(MAX_DEPTH + 1), "levels deep"),
    "nested past protobuf's limit": (nested(200), "levels deep"),
    "chain of calls": (calls(2000, 1), "levels deep"),
    "recursion": (calls(2, 1, last="f0"), "levels deep"),
    "calls that multiply": (calls(12, 10), "nodes once its functions"),
    "weight": (with_dims(10**6, 10**6), "not what it stores"),
    "weight without content": (with_dims(10**6, 10**6, raw=False), "not what it stores"),
    "negative size": (with_dims(-32, -64), "not what it stores"),
    "constant": (filled(10**5), "the limit is"),
    "sparse": (sparse(10**5), "sparse tensors"),
    "input": (wide(10**12), "the limit is"),
    "made-up input": (wide(10**9), "the limit for a made-up input"),
}
CAPPED = """if True:
    import json, resource, sys
    import onnxshrink.api
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**31, -1))
    for path in sys.argv[1:]:
        try:
            onnxshrink.optimize(path, "quant")
        except onnxshrink.InputError as error:
            print(json.dumps(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced cap")
def test_each_is_refused_by_name_under_a_memory_cap(tmp_path):
    paths = [tmp_path / f"{number}.onnx" for number in range(len(REFUSED))]
    for path, (model, _) in zip(paths, REFUSED.values(), strict=True):
        path.write_bytes(model.SerializeToString())
    command = [sys.executable, "-c", CAPPED, *paths]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr
    for (name, (_, words)), line in zip(REFUSED.items(), done.stdout.splitlines(), strict=True):
        assert words in json.loads(line), name


@pytest.mark.parametrize("model", [nested(MAX_DEPTH), calls(MAX_DEPTH, 1), filled(9), sparse(9)])
def test_up_to_the_limits_a_model_is_taken(model):
    assert error(model, shrink(model, "quant", samples()).model, samples()) < 1e-6
