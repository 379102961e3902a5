"""Axis routes, against onnxruntime: reordering an axis that passes commutes with the node."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxshrink.graph.axes import axis_routes
from onnxshrink.graph.edit import assign, ints
from tests.helpers import run

X = (3, 4, 5, 6)
#: A tuple among the inputs is the shape of a random tensor, and an array is a constant.
CASES = [
    ("Add", [X, (5, 6)], {}, 17),
    ("LayerNormalization", [X, (5, 6)], {"axis": -2}, 17),
    ("Softmax", [X], {"axis": 1}, 17),
    ("LogSoftmax", [X], {"axis": 2}, 11),
    ("MaxPool", [X], {"kernel_shape": [2, 2]}, 17),
    ("Transpose", [X], {"perm": [2, 0, 3, 1]}, 17),
    ("Transpose", [X], {}, 17),
    ("Unsqueeze", [X, ints(1, -1)], {}, 17),
    ("ReduceSum", [X, ints(1)], {"keepdims": 0}, 17),
    ("ReduceMax", [X], {"axes": [-2]}, 11),
    ("Concat", [X, X], {"axis": -3}, 17),
    ("Slice", [X, ints(1), ints(3), ints(-2)], {}, 17),
    ("Slice", [X], {"starts": [1, 0], "ends": [3, 2]}, 9),
    ("Gather", [X, np.array([[0, 1], [2, 1]])], {"axis": 1}, 17),
    ("Gather", [X, np.array(0)], {"axis": -2}, 17),
    ("MatMul", [X, (4, 6, 7)], {}, 17),
    ("Gemm", [(3, 4), (5, 3), (5,)], {"transA": 1, "transB": 1}, 17),
]


def single_node(op_type, inputs, attributes, opset):
    kind = ir.TensorType(ir.DataType.FLOAT)
    values = [ir.Value(name=f"x{slot}", type=kind) for slot in range(len(inputs))]
    for value, given in zip(values, inputs, strict=True):
        if isinstance(given, np.ndarray):
            assign(value, given)
        else:
            value.shape = ir.Shape(given)
    node = ir.node(op_type, values, attributes, outputs=[ir.Value(name="y", type=kind)])
    fed = [value for value in values if value.const_value is None]
    stored = [value for value in values if value not in fed]
    graph = ir.Graph(
        fed, node.outputs, nodes=[node], initializers=stored, opset_imports={"": opset}, name="g"
    )
    return node, ir.to_proto(ir.Model(graph, ir_version=8))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_rolling_an_axis_that_passes_rolls_the_output(case):
    (node, model), rng = single_node(*case), np.random.default_rng(0)
    feed = {x.name: rng.random(x.shape.numpy(), np.float32) for x in node.graph.inputs}
    (y,) = run(model, feed)
    routes = axis_routes(node, lambda value: y.shape if value.producer() else value.shape)
    for target in {target for route in routes.values() for target in route.values()}:
        rolled = dict(feed)
        for slot, route in routes.items():
            for axis in (axis for axis in route if route[axis] == target):
                rolled[f"x{slot}"] = np.roll(feed[f"x{slot}"], 1, axis)
        np.testing.assert_allclose(run(model, rolled)[0], np.roll(y, 1, target), atol=1e-5)
    assert routes[0]


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("CumSum", [X, np.array(1)]),
        ("Squeeze", [X]),
        ("ReduceSum", [X, (1,)]),
        ("MatMul", [X, (6,)]),
    ],
)
def test_what_is_unknown_or_computed_has_no_routes(op_type, inputs):
    node, _ = single_node(op_type, inputs, {}, 17)
    assert axis_routes(node, lambda value: value.shape or X) is None
